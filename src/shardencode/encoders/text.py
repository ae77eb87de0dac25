"""Text states through transformers: CLIP, SigLIP, encoders such as T5 and BERT, and language models."""

import inspect
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from shardencode.encoders.captions import CUT, LoadedCaptionEncoder
from shardencode.encoders.contract import Facts, Results, Saving
from shardencode.encoders.offload import Offload
from shardencode.encoders.pooling import Pooling, pool, stated_pooling, usual_pooling
from shardencode.encoders.prefix_cache import PrefixCache, takes_prefix_cache
from shardencode.encoders.text_model import (
    LENGTH_WITHOUT_LIMIT,
    build_masks_without_waiting,
    family_of,
    final_norm_of,
    gpu_precision,
    load_text_model,
    may_exceed_positions,
)
from shardencode.encoders.tokens import Tokenizer, TokenSettings
from shardencode.errors import UsageError
from shardencode.options import option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_BY_TOKEN = ("states", "mask", "ids")
_SHORTEST_RUN = 8


class TextSettings(TokenSettings):
    """`type = "text"`."""

    max_length: int | None = option(default=None, minimum=2)  # Captions are cut and padded to so many tokens.
    layer: int | list[int] | None = None  # An index into transformers' `hidden_states`, or several to join.
    final_norm: bool = True  # Whether the states go through the model's last norm.
    attention_mask: bool | None = None  # Whether the model is told where the padding is.
    pooling: Pooling | None = None  # How `pooled` is made, in place of the model's own way.
    drop_prefix: bool = False  # Leave the prefix's rows out, as Sana does.
    drop_tokens: int = option(default=0, minimum=0)  # Leave so many rows out at the start, as Qwen-Image does.
    trim: bool = False  # Leave the padding's rows out.
    # The empty prompt, unless the pipeline's model_index.json has force_zeros_for_empty_prompt.
    empty_prompt_fallback: Literal["encoded", "zeros"] = option(default="encoded", recipe=False)
    offload: Offload = option(default="auto", recipe=False)  # Whether layers wait in host memory.

    outputs: ClassVar = ("states", "pooled", "projected", "mask", "length", "ids", "count")
    integer_outputs: ClassVar = ("mask", "length", "ids", "count")

    def check(self) -> None:
        if self.layer == []:
            raise UsageError(f"{self.where}.layer is an empty list. Name at least one layer.")
        if self.drop_prefix and (self.drop_tokens or self.chat_template):
            raise UsageError(f"{self.where}.drop_prefix cannot go with drop_tokens or chat_template. Remove it.")
        if self.trim and self.all_captions:
            raise UsageError(
                f"{self.where} has both trim and all_captions, but a sample's captions must have one length. "
                "Set trim = false, and store the mask."
            )

    def row_counts(self) -> dict[str, str]:
        return dict.fromkeys(_BY_TOKEN, "length") if self.trim else super().row_counts()

    def examine(self, facts: Facts) -> Facts:
        self.check_stored(facts)
        family = family_of(facts)
        if "projected" in facts.stored and family != "clip":
            raise UsageError(f"only CLIP has a projected vector, and {self.where}.model is not CLIP. Store pooled.")
        is_masked = family not in ("clip", "siglip") if self.attention_mask is None else self.attention_mask
        has_no_pooler = "pooled" in facts.stored and not self.pooling and family not in ("clip", "siglip")
        stated = stated_pooling(facts) if has_no_pooler else None
        decided: dict[str, Any] = {"attention_mask": is_masked} | ({"stated_pooling": stated} if stated else {})
        pipeline = facts.files["model"].pipeline_index()
        if pipeline.get("force_zeros_for_empty_prompt", self.empty_prompt_fallback == "zeros"):
            decided["empty_prompt"] = "zeros"
        return replace(
            facts,
            decided=decided,
            has_empty_prompt=True,
            has_weights_in_precision=True,
            gpu_precision=gpu_precision(facts),
            savings=self._savings(is_masked),
        )

    def warn_of(self, facts: Facts, others: Collection[Facts]) -> None:
        if family_of(facts) != "clip" or facts.stored & {"pooled", "projected"} != {"pooled"}:
            return
        for other in others:
            if other.details.get("stores_projection") and other.files["model"].folder == facts.files["model"].folder:
                log.warning(
                    "%s.pooled and %s.pooled are in different spaces, and cannot be compared. "
                    "To search pictures by text, store %s.projected",
                    *(other.name, facts.name, facts.name),
                )

    def load_for_one(self, facts: Facts, device: "torch.device") -> "LoadedText":
        build_masks_without_waiting()
        return LoadedText(self, facts, Tokenizer(self, facts), load_text_model(facts, device, self.offload))

    def _savings(self, is_masked: bool) -> dict[str, Saving]:
        """Where the encoder gets no mask, the trainer attends to the padding rows too, and needs them."""
        settings = {"trim": "true"} if is_masked and not self.trim else {}
        settings |= {} if self.dtype in ("float16", "bfloat16") else {"dtype": "float16"}
        if not settings or self.all_captions:
            return {}
        return {"states": Saving(settings, 2, "length" if is_masked or self.trim else None)}


class LoadedText(LoadedCaptionEncoder):
    """A tokenizer and its model."""

    def __init__(self, settings: TextSettings, facts: Facts, tokenizer: Tokenizer, network: Any) -> None:
        super().__init__(settings)
        self._settings, self._network, self._tokenizer = settings, network, tokenizer
        self._stored, self._is_masked, family = facts.stored, facts.decided["attention_mask"], family_of(facts)
        # Only where padding cannot reach the real tokens may it be left out of the computation.
        self._skips_padding = settings.trim and family != "siglip" and (self._is_masked or family == "clip")
        self._inputs = {"use_cache": False} if "use_cache" in inspect.signature(network.forward).parameters else {}
        stated = facts.decided.get("stated_pooling", {})
        self._normalizes = settings.normalize or stated.get("normalize")
        self._pooling = settings.pooling or stated.get("pooling")
        if not self._pooling and "pooled" in facts.stored and family not in ("clip", "siglip"):
            self._pooling = usual_pooling(facts, network)
        self._set_lengths(stated.get("max_length"), may_exceed_positions(network, facts))
        self._set_layers()
        self._has_zeros_for_empty = "empty_prompt" in facts.decided
        can_share = (
            self._is_masked and "pooled" not in facts.stored and takes_prefix_cache(network, self._padded_length)
        )
        self._prefix_ids = self._dropped_prefix() if can_share else []
        self._prefix = PrefixCache(len(self._prefix_ids), network, self._run)

    def prepare_caption(self, caption: str, sample: Sample) -> dict[str, Any]:
        text = self._tokenizer.text(caption)
        tokens = self._tokenizer.ids(text, self._padded_length)
        if len(tokens) == self._padded_length and len(self._tokenizer.ids(text)) > len(tokens):
            sample.notes[CUT] = 1
        return self._padded(tokens, self._padded_length)

    def prepare_empty_prompt(self, sample: Sample) -> dict[str, Any]:
        """As the pipelines' negative branches: Sana's has no prefix, and SDXL's is zeros."""
        has_no_prefix = self._settings.drop_prefix
        prepared = self._padded(self._tokenizer.ids(""), self._length) if has_no_prefix else self.prepare(sample)
        return prepared | {"gives_zeros": True} if self._has_zeros_for_empty else prepared

    def encode(self, batch: dict[str, Any]) -> Results:
        import torch

        ids = batch["ids"]
        mask = (torch.arange(ids.shape[1], device=ids.device) < batch["length"][:, None]).long()
        results = {"ids": ids, "mask": mask}
        if self._stored & {"states", "pooled", "projected"}:
            shares = all(batch.get("has_prefix", [False]))
            run, start = (self._prefix, len(self._prefix_ids)) if shares else (self._run, 0)
            values = _by_length(run, ids, mask, batch["host_length"], start) if self._skips_padding else run(ids, mask)
            results |= {k: torch.zeros_like(v) for k, v in values.items()} if "gives_zeros" in batch else values
        if dropped := ids.shape[1] - self._length:
            first = int(self._settings.drop_prefix)  # That keeps the start token's row.
            for name in results.keys() & _BY_TOKEN:
                results[name] = torch.cat([results[name][:, :first], results[name][:, first + dropped :]], 1)
        return results | {"length": results["mask"].sum(1)}

    def _padded(self, tokens: list[int], length: int) -> dict[str, Any]:
        ids = np.full(length, self._tokenizer.pad, np.int64)
        ids[: len(tokens)] = tokens
        prepared: dict[str, Any] = {"ids": ids, "length": np.array(len(tokens), np.int64)}
        if count := len(self._prefix_ids):  # A caption's first letters may join the prefix's last token.
            prepared["has_prefix"] = len(tokens) > count and tokens[:count] == self._prefix_ids
        return prepared | {"host_length": len(tokens)} if self._skips_padding else prepared

    def _dropped_prefix(self) -> list[int]:
        """The tokens whose rows are dropped, and Sana's start token. They are the same for nearly every caption."""
        if not (dropped := self._padded_length - self._length):
            return []
        one, other = (self._tokenizer.ids(self._tokenizer.text(caption)) for caption in ("a", "the"))
        common = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        return one[: min(common, dropped + self._settings.drop_prefix)]

    def _run(self, ids: "torch.Tensor", mask: "torch.Tensor", **more: Any) -> Results:
        import torch

        inputs = self._inputs | more | ({"attention_mask": mask} if self._is_masked else {})
        output = self._network(input_ids=ids, output_hidden_states=self._layers != [-1], **inputs)
        states = [self._states(output, layer) for layer in self._layers]
        results = {"states": torch.cat(states, -1) if states[1:] else states[0]}
        if "projected" in self._stored:
            results["projected"] = output.text_embeds
        if "pooled" in self._stored and (self._pooling or output.get("pooler_output") is None):
            results["pooled"] = pool(output.last_hidden_state, mask, self._pooling or "last")
        elif "pooled" in self._stored:
            results["pooled"] = output.pooler_output
        if self._normalizes:
            for name in results.keys() - {"states"}:
                results[name] = torch.nn.functional.normalize(results[name].float(), dim=-1)
        return results

    def _states(self, output: Any, layer: int) -> "torch.Tensor":
        if layer == -1:
            return output.last_hidden_state if self._settings.final_norm else self._before_norm  # type: ignore[attr-defined]
        states = output.hidden_states[layer]
        return self._norm(states) if self._settings.final_norm and self._norm else states

    def _set_lengths(self, stated: int | None, may_exceed: bool) -> None:
        settings, limit = self._settings, getattr(self._network.config, "max_position_embeddings", None)
        limit = limit if limit and limit > 0 else None
        own = min(limit or LENGTH_WITHOUT_LIMIT, stated or self._tokenizer.limit, LENGTH_WITHOUT_LIMIT)
        self._length = settings.max_length or own
        self._padded_length = self._length + settings.drop_tokens
        if settings.drop_prefix:
            self._padded_length += max(len(self._tokenizer.ids(settings.prefix)) - 2, 0)
        if limit and self._padded_length > limit and not may_exceed:
            raise UsageError(f"{settings.where}.max_length is over the model's {limit} positions. Lower it.")

    def _set_layers(self) -> None:
        settings, count = self._settings, getattr(self._network.config, "num_hidden_layers", 0)
        asked = (
            settings.layer if isinstance(settings.layer, list) else [-1 if settings.layer is None else settings.layer]
        )
        for layer in asked:
            if not -count - 1 <= layer <= count:
                raise UsageError(f"{settings.where}.layer has {layer}, and the model has {count} layers. Correct it.")
        self._layers = [-1 if layer == count else layer for layer in asked]
        leaves_norm_out = -1 in self._layers and not settings.final_norm
        needs_norm = leaves_norm_out or (settings.final_norm and self._layers != [-1])
        self._norm = final_norm_of(self._network) if needs_norm else None
        if leaves_norm_out:
            if self._norm is None:
                raise UsageError(f"{settings.where}.model has no final norm to leave out. Remove final_norm = false.")
            self._norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "_before_norm", inputs[0]))


def _by_length(
    run: Callable[..., Results], ids: "torch.Tensor", mask: "torch.Tensor", lengths: list[int], start: int
) -> Results:
    """Run captions of like length after `start` together. The host knows the lengths, so it need not wait."""
    import torch

    order = mask.sum(1).argsort(stable=True)
    rounded = (max(_SHORTEST_RUN, 1 << (length - start - 1).bit_length()) for length in sorted(lengths))
    widths, pieces = [min(start + width, ids.shape[1]) for width in rounded], []
    for width in dict.fromkeys(widths):
        rows = order[widths.index(width) :][: widths.count(width)]
        piece = run(ids[rows, :width], mask[rows, :width])
        piece["states"] = torch.nn.functional.pad(piece["states"], (0, 0, 0, widths[-1] - width))
        pieces.append(piece)
    back = order.argsort()
    return {name: torch.cat([piece[name] for piece in pieces])[back] for name in pieces[0]}
