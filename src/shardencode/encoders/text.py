"""Text states through transformers: CLIP, SigLIP, T5, and decoder-only models."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardencode.encoders.contract import Facts, LoadedEncoder, Saving
from shardencode.encoders.masks import build_masks_without_waiting
from shardencode.encoders.model_files import TOKENIZER_FILES, ModelRequest
from shardencode.encoders.pretrained import PretrainedSettings, from_pretrained, loading, quiet_transformers
from shardencode.errors import UsageError
from shardencode.options import option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

_FAMILIES = {"clip": "clip", "clip_text_model": "clip", "siglip": "siglip", "siglip_text_model": "siglip"}
_FAMILIES |= dict.fromkeys(("t5", "mt5", "umt5"), "t5")
_FINAL_NORMS = ("final_layer_norm", "norm", "ln_f")
_LENGTH_WITHOUT_LIMIT = 512
_SHORTEST_RUN = 8


class TextSettings(PretrainedSettings):
    """`type = "text"`."""

    tokenizer: str | None = option(default=None, recipe=False)  # Where it is, if not with the model.
    tokenizer_subfolder: str | None = option(default=None, recipe=False)  # Within that.
    max_length: int | None = option(default=None, minimum=2)  # Captions are cut and padded to so many tokens.
    layer: int | None = None  # An index into transformers' `hidden_states`.
    final_norm: bool = True  # Whether the states go through the model's last norm.
    attention_mask: bool | None = None  # Whether the model is told where the padding is.
    normalize: bool = False  # Scale `pooled` and `projected` to length 1.
    prefix: str = ""  # Put before each caption.
    drop_prefix: bool = False  # Leave the prefix's rows out, as Sana does.
    trim: bool = False  # Leave the padding's rows out.

    outputs: ClassVar = ("states", "pooled", "projected", "mask", "length", "ids")
    integer_outputs: ClassVar = ("mask", "length", "ids")

    def row_counts(self) -> dict[str, str]:
        return dict.fromkeys(("states", "mask", "ids"), "length") if self.trim else {}

    def model_requests(self) -> dict[str, ModelRequest]:
        subfolder = self.tokenizer_subfolder
        if subfolder is None and not self.tokenizer and self.subfolder:
            # A diffusers pipeline keeps text_encoder_2's tokenizer in tokenizer_2.
            subfolder = self.subfolder.replace("text_encoder", "tokenizer")
        revision = None if self.tokenizer else self.revision
        tokenizer = ModelRequest(self.tokenizer or self.model, subfolder, revision, TOKENIZER_FILES)
        return super().model_requests() | {"tokenizer": tokenizer}

    def examine(self, facts: Facts) -> Facts:
        family = _family(facts)
        if "projected" in facts.stored and family != "clip":
            raise UsageError(f"only CLIP has a projected vector, and {self.where}.model is not CLIP. Store pooled.")
        is_masked = family not in ("clip", "siglip") if self.attention_mask is None else self.attention_mask
        return replace(
            facts,
            decided={"attention_mask": is_masked},
            reads_image=False,
            has_empty_prompt=True,
            gpu_precision="fp16" if family == "decoder" else "tf32",
            savings={} if self.trim else {"states": Saving({"trim": "true", "dtype": "float16"}, 2, "length")},
        )

    def load(self, facts: Facts, device: "torch.device") -> "LoadedText":
        import torch

        transformers, files = quiet_transformers(), facts.files["model"]
        build_masks_without_waiting()
        # Large models fit only with half-size weights; autocast alone would keep them in fp32.
        halves = {"fp16": torch.float16, "bf16": torch.bfloat16} if _family(facts) != "t5" else {}
        with loading(files, self.where):
            config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
            model_class, settings = _class_and_settings(config, facts)
            dtype = halves.get(facts.precision_on(device.type), torch.float32)
            network = from_pretrained(model_class, files, self.where, ("pooler.",), dtype=dtype, **settings).to(device)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                facts.files["tokenizer"].folder, padding_side="right", trust_remote_code=False
            )
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return LoadedText(self, facts, network, tokenizer)


class LoadedText(LoadedEncoder):
    """A tokenizer and its model."""

    def __init__(self, settings: TextSettings, facts: Facts, network: Any, tokenizer: Any) -> None:
        self._settings, self._network, self._tokenizer = settings, network, tokenizer
        self._stored, self._family, self._is_masked = facts.stored, _family(facts), facts.decided["attention_mask"]
        # Only where padding cannot reach the real tokens may it be left out of the computation.
        self._skips_padding = settings.trim and self._family != "siglip" and (self._is_masked or self._family == "clip")
        self._set_lengths()
        self._set_layer()

    def prepare(self, sample: Sample) -> dict[str, Any]:
        text = self._settings.prefix + sample.text
        tokens = self._tokenizer(text, truncation=True, max_length=self._padded_length)["input_ids"]
        if len(tokens) == self._padded_length and len(self._tokenizer(text, verbose=False)["input_ids"]) > len(tokens):
            sample.notes["caption cut to the model's length"] = 1
        ids = np.full(self._padded_length, self._tokenizer.pad_token_id, np.int64)
        ids[: len(tokens)] = tokens
        prepared = {"ids": ids, "length": np.array(len(tokens), np.int64)}
        return prepared | {"host_length": len(tokens)} if self._skips_padding else prepared

    def encode(self, batch: dict[str, Any]) -> dict[str, "torch.Tensor"]:
        import torch

        ids = batch["ids"]
        mask = (torch.arange(ids.shape[1], device=ids.device) < batch["length"][:, None]).long()
        results = {"ids": ids, "mask": mask}
        if self._stored & {"states", "pooled", "projected"}:
            results |= self._by_length(ids, mask, batch["host_length"]) if self._skips_padding else self._run(ids, mask)
        if self._settings.drop_prefix:
            for name in results.keys() & {"states", "mask", "ids"}:
                results[name] = torch.cat([results[name][:, :1], results[name][:, 1 - self._length :]], 1)
        return results | {"length": results["mask"].sum(1)}

    def _run(self, ids: "torch.Tensor", mask: "torch.Tensor") -> dict[str, "torch.Tensor"]:
        import torch

        inputs: dict[str, Any] = {"attention_mask": mask} if self._is_masked else {}
        inputs |= {"use_cache": False} if self._family == "decoder" else {}
        output = self._network(input_ids=ids, output_hidden_states=not self._is_last_layer, **inputs)
        if self._is_last_layer:
            states = output.last_hidden_state if self._settings.final_norm else self._before_norm  # type: ignore[attr-defined]
        else:
            states = output.hidden_states[self._settings.layer]
            states = self._norm(states) if self._settings.final_norm and self._norm else states
        results = {"states": states}
        if "projected" in self._stored:
            results["projected"] = output.text_embeds
        if "pooled" in self._stored:
            results["pooled"] = self._pooled(output, mask)
        if self._settings.normalize:
            for name in results.keys() - {"states"}:
                results[name] = torch.nn.functional.normalize(results[name].float(), dim=-1)
        return results

    def _pooled(self, output: Any, mask: "torch.Tensor") -> "torch.Tensor":
        states = output.last_hidden_state
        if self._family in ("clip", "siglip") and output.get("pooler_output") is not None:
            return output.pooler_output
        if self._family in ("clip", "decoder"):
            last = (mask.sum(1) - 1).clamp(min=0)
            return states.take_along_dim(last[:, None, None], 1)[:, 0]
        return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    def _by_length(self, ids: "torch.Tensor", mask: "torch.Tensor", lengths: list[int]) -> dict[str, "torch.Tensor"]:
        """Run captions of like length together. The lengths are known on the host, so nothing waits for the device."""
        import torch

        order = mask.sum(1).argsort(stable=True)
        widths = [min(max(_SHORTEST_RUN, 1 << (length - 1).bit_length()), ids.shape[1]) for length in sorted(lengths)]
        pieces = []
        for width in dict.fromkeys(widths):
            rows = order[widths.index(width) :][: widths.count(width)]
            piece = self._run(ids[rows, :width], mask[rows, :width])
            piece["states"] = torch.nn.functional.pad(piece["states"], (0, 0, 0, ids.shape[1] - width))
            pieces.append(piece)
        back = order.argsort()
        return {name: torch.cat([piece[name] for piece in pieces])[back] for name in pieces[0]}

    def _set_lengths(self) -> None:
        limit = getattr(self._network.config, "max_position_embeddings", None)
        own = min(limit or _LENGTH_WITHOUT_LIMIT, self._tokenizer.model_max_length, _LENGTH_WITHOUT_LIMIT)
        self._length = self._padded_length = self._settings.max_length or own
        if self._settings.drop_prefix:
            self._padded_length += max(len(self._tokenizer(self._settings.prefix, verbose=False)["input_ids"]) - 2, 0)
        if limit and self._padded_length > limit and self._family != "decoder":
            raise UsageError(f"{self._settings.where}.max_length is over the model's {limit} positions. Lower it.")

    def _set_layer(self) -> None:
        outer = [(name, m) for name, m in self._network.named_modules() if name.count(".") < 2 and "emb" not in name]
        self._norm = next((module for name, module in reversed(outer) if name.endswith(_FINAL_NORMS)), None)
        layers = self._network.config.num_hidden_layers
        self._is_last_layer = self._settings.layer in (None, -1, layers)
        if self._settings.layer is not None and not -layers - 1 <= self._settings.layer <= layers:
            raise UsageError(
                f"{self._settings.where}.layer = {self._settings.layer}, and the model has {layers} layers. Correct it."
            )
        if self._is_last_layer and not self._settings.final_norm:
            if self._norm is None:
                raise UsageError(
                    f"{self._settings.where}.model has no final norm to leave out. Remove final_norm = false."
                )
            self._norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "_before_norm", inputs[0]))


def _family(facts: Facts) -> str:
    config = facts.files["model"].config()
    is_decoder = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    return _FAMILIES.get(config.get("model_type", ""), "decoder" if is_decoder else "other")


def _class_and_settings(config: Any, facts: Facts) -> tuple[Any, dict[str, Any]]:
    import transformers

    family, text_config = _family(facts), getattr(config, "text_config", config)
    if family == "clip" and "projected" in facts.stored:
        text_config.projection_dim = config.projection_dim
        return transformers.CLIPTextModelWithProjection, {"config": text_config}
    if family in ("clip", "siglip"):
        model_class = transformers.CLIPTextModel if family == "clip" else transformers.SiglipTextModel
        return model_class, {"config": text_config}
    # Gemma 2 caps its attention scores, which only the eager implementation does.
    eager = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    model_class = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    return model_class, {"trust_remote_code": False, **eager}
