"""Giving a sample the empty prompt, or one of its several captions, in every field that tells of its caption."""

from collections.abc import Callable
from typing import Any

import torch

from shardencode.errors import UsageError
from shardencode.media.captions import lines_of, written_list
from shardencode.media.kinds.text import TextDecoder
from shardencode.sinks.base import is_trimmed
from shardencode.training.contents import Contents, Item, no_empty_prompt

_TEXT_ENCODERS = ("text", "sentence", "prompt")


class Captions:
    """For the chosen `fields` of one output."""

    def __init__(self, contents: Contents, fields: list[str]) -> None:
        self._contents, self._fields = contents, [contents.fields[name] for name in fields]
        recipe = contents.recipe
        own = [name for name, published in contents.encoders.items() if published.get("reads_only_text")]
        self._encoders = [name for name in contents.encoders if recipe.get(f"encoders.{name}.type") in _TEXT_ENCODERS]
        self._own_fields = [field.name for field in self._fields if field.value.partition(".")[0] in own]
        self._encoded = [field for field in self._fields if self._is_of_text(field.value)]
        with_rows = (f for f in self._encoded if recipe.get(f"encoders.{f.value.partition('.')[0]}.all_captions"))
        self.with_rows = [field.name for field in with_rows if is_trimmed(contents.forms[field.name])]  # One a caption.
        sources = [recipe.get("input.text"), *(recipe.get(f"encoders.{name}.caption") for name in self._encoders)]
        named = [name for each in sources if each for name in ([each] if isinstance(each, str) else each)]
        # The input's fields that hold a caption, as paths: `json.caption` is inside `json`, and `txt.0` in `txt`.
        self._paths = [name.lower().split(".") for name in (*named, *TextDecoder.usual_names)]
        self._paths += [["meta", path[-1]] for path in self._paths]
        self._paths += [["json", name] for name in TextDecoder.usual_names]
        self.negatives: dict[str, str] = {}  # For a field whose empty prompt is each sample's own, where that is.
        self._empty: Item = {}
        self._added: dict[str, dict[str, Any]] = {}

    def load_empty_prompt(self) -> None:
        """Every chosen field of a text encoder must have one, or the caption would show through."""
        for name in self._own_fields:
            raise UsageError(
                f"{name} is your own encoder's, and has no empty prompt, so a dropped caption would show in it.\n"
                "Leave it out of `fields`, or set caption_dropout = 0."
            )
        outputs = self._contents.outputs_by_encoder()
        for field in self._encoded:
            encoder, _, output = field.value.partition(".")
            if twin := outputs[encoder].get(f"negative_{output.removeprefix('negative_')}"):
                self.negatives[field.name] = twin
        shared = [field for field in self._encoded if field.name not in self.negatives]
        stored = self._contents.stored_empty_prompt if shared or not self.negatives else {}
        for field in shared:
            if field.name not in stored:
                raise no_empty_prompt(self._contents.open().fields[field.name].root)
        if not self._encoded:
            raise UsageError("caption_dropout needs a text encoder's field, and `fields` has none. Add one, or set 0.")
        self._empty = {field.name: stored[field.name] for field in shared}
        for field in self._fields:
            if added := {key: self._empty_value(each) for key, each in field.add.items() if self._is_of_text(each)}:
                self._added[field.name] = added

    @property
    def emptied(self) -> list[str]:
        """The fields that get the one stored empty prompt."""
        return list(self._empty)

    def dropped(self, item: Item) -> Item:
        item = (
            self._with_captions(item, _emptied)
            | self._empty
            | {name: item[twin] for name, twin in self.negatives.items()}
        )
        return item | {name: item[name] | added for name, added in self._added.items()}

    def drawn(self, item: Item, draw: float) -> Item:
        """The same `draw` from [0, 1) picks the same caption for all encoders."""
        if not self.with_rows:
            return item
        count = len(item[self.with_rows[0]])
        item = self._with_captions(item, lambda value: _one_of(value, int(draw * count), count))
        return item | {name: item[name][int(draw * len(item[name]))] for name in self.with_rows}

    def _is_of_text(self, reference: str) -> bool:
        encoder, _, output = reference.partition(".")
        return encoder in self._encoders and output != "model"

    def _with_captions(self, item: Item, change: Callable[[Any], Any]) -> Item:
        item = dict(item)
        for field in self._fields:
            owner, *own = field.value.lower().split(".")
            if owner == "input":
                inside = {tuple(path[len(own) :]) for path in self._paths if path[: len(own)] == own[: len(path)]}
                for path in inside:
                    item[field.name] = _changed(item[field.name], path, change)
        return item

    def _empty_value(self, reference: str) -> Any:
        """None if it is not stored, and no stored field tells."""
        stored, (encoder, _, output) = self._contents.stored_empty_prompt, reference.partition(".")
        fields = self._contents.outputs_by_encoder().get(encoder, {})
        if (value := stored.get(f"+{reference}", stored.get(fields.get(output, "")))) is not None:
            return value.tolist()
        if output == "length" and "mask" in fields:
            return torch.sum(stored[fields["mask"]], -1).tolist()
        is_cut = output == "length" and "states" in fields and self._contents.recipe.get(f"encoders.{encoder}.trim")
        return len(stored[fields["states"]]) if is_cut else None


def _changed(value: Any, path: tuple[str, ...], change: Callable[[Any], Any]) -> Any:
    """With what is at that path inside it changed."""
    if isinstance(value, dict):
        return {k: _changed(v, path[1:], change) if path and k.lower() == path[0] else v for k, v in value.items()}
    return change(value) if isinstance(value, str | bytes | list) and all(map(str.isdigit, path)) else value


def _emptied(value: str | bytes | list[Any]) -> Any:
    return [""] if isinstance(value, list) else value[:0]


def _one_of(value: str | bytes | list[Any], at: int, count: int) -> Any:
    """It stays as it is unless it has as many captions as the encoder saw."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    captions = text if isinstance(text, list) else written_list(text) or lines_of(text)
    present = [caption for caption in captions if caption is not None]
    if len(present) != count:
        return value
    return str(present[at]).encode() if isinstance(value, bytes) else present[at]
