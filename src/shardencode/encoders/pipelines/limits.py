"""Where a pipeline cuts a caption, so that a worker can count the cut ones without calling it."""

from typing import Any, NamedTuple
from unittest.mock import patch

from transformers import PreTrainedTokenizerBase

from shardencode.encoders.pipelines.calls import CAPTION, watch
from shardencode.encoders.pipelines.conditioning import LONG_CAPTION, Conditioning


class TokenLimit(NamedTuple):
    """One use of a tokenizer that truncates."""

    tokenizer: Any  # The pipeline's.
    before: str  # What the pipeline puts before the caption,
    after: str  # and after it.
    adds_special_tokens: bool  # They count too.
    length: int  # In tokens.

    def cuts(self, caption: str) -> bool:
        return self.count(caption) > self.length

    def count(self, caption: str) -> int:
        text = self.before + caption + self.after
        return len(self.tokenizer(text, add_special_tokens=self.adds_special_tokens, verbose=False)["input_ids"])


def find_limits(pipeline: Any, conditioning: Conditioning) -> tuple[TokenLimit, ...]:
    limits, tokenize = list[TokenLimit](), PreTrainedTokenizerBase.__call__

    def watched(tokenizer: Any, text: Any = None, *arguments: Any, **named: Any) -> Any:
        for each in (text if isinstance(text, list) else [text]) if named.get("truncation") else ():
            before, found, after = str(each).partition(CAPTION)
            length = named.get("max_length") or tokenizer.model_max_length
            limit = TokenLimit(tokenizer, before, after, named.get("add_special_tokens", True), length)
            if found and limit not in limits:
                limits.append(limit)
        return tokenize(tokenizer, text, *arguments, **named)

    with patch.object(PreTrainedTokenizerBase, "__call__", watched):
        short = watch(pipeline, conditioning.call)
    name, main = next(iter(conditioning.outputs.items()))
    if len(limits) == 1 and main.shape[:1] == (-1,) and main.takes_padding:
        long = watch(pipeline, conditioning.call, LONG_CAPTION)
        least, most = (len(conditioning.values(seen.results)[name]) for seen in (short, long))
        # Qwen-Image's cuts the states to fewer rows than its tokenizer gives.
        if limits[0].count(LONG_CAPTION) > (length := limits[0].count(CAPTION) + most - least):
            return (limits[0]._replace(length=length),)
    return tuple(limits)
