"""Text states through transformers: CLIP, SigLIP, T5, and decoder-only models."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardencode.encoders.base import Precision
from shardencode.encoders.masks import build_masks_without_waiting
from shardencode.encoders.models import TOKENIZER_FILES, Model, ModelRequest
from shardencode.encoders.pretrained import PretrainedEncoder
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


class TextEncoder(PretrainedEncoder):
    tokenizer: str | None = option(default=None, recipe=False)
    tokenizer_subfolder: str | None = option(default=None, recipe=False)
    max_length: int | None = option(default=None, minimum=2)
    layer: int | None = None
    final_norm: bool = True
    attention_mask: bool | None = None
    normalize: bool = False
    prefix: str = ""
    drop_prefix: bool = False
    trim: bool = False

    outputs: ClassVar = ("states", "pooled", "projected", "mask", "length", "ids")

    def _model_requests(self) -> dict[str, ModelRequest]:
        subfolder = self.tokenizer_subfolder
        if subfolder is None and not self.tokenizer and self.subfolder:
            # A diffusers pipeline keeps text_encoder_2's tokenizer in tokenizer_2.
            subfolder = self.subfolder.replace("text_encoder", "tokenizer")
        revision = None if self.tokenizer else self.revision
        tokenizer = ModelRequest(self.tokenizer or self.model, subfolder, revision, TOKENIZER_FILES)
        return super()._model_requests() | {"tokenizer": tokenizer}

    def _configure(self, models: dict[str, Model], wanted: set[str]) -> dict[str, Any]:
        super()._configure(models, wanted)
        self._tokenizer_files, config = models["tokenizer"], self._files.config()
        is_decoder = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
        self._family = _FAMILIES.get(config.get("model_type", ""), "decoder" if is_decoder else "other")
        if self.attention_mask is None:
            self.attention_mask = self._family not in ("clip", "siglip")
        # Only where padding cannot reach the real tokens may it be left out of the computation.
        self._skips_padding = self.trim and self._family != "siglip" and (self.attention_mask or self._family == "clip")
        if "projected" in wanted and self._family != "clip":
            raise UsageError(f"only CLIP has a projected vector, and {self._where}.model is not CLIP. Store pooled.")
        return {}

    def _gpu_precision(self) -> Precision:
        return "fp16" if self._family == "decoder" else "tf32"

    def _image_side(self) -> int:
        return 0

    def _row_counts(self) -> dict[str, str]:
        return dict.fromkeys(("states", "mask", "ids"), "length") if self.trim else {}

    def load(self, device: "torch.device") -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        build_masks_without_waiting()
        # Large models fit only with half-size weights; autocast alone would keep them in fp32.
        halves = {"fp16": torch.float16, "bf16": torch.bfloat16} if self._family != "t5" else {}
        with self._loading():
            config = transformers.AutoConfig.from_pretrained(self._files.folder, trust_remote_code=False)
            model_class, settings = self._class_and_settings(config)
            dtype = halves.get(self._precision_on(device.type), torch.float32)
            self._network = self._from_pretrained(model_class, dtype=dtype, **settings).to(device)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._tokenizer_files.folder, padding_side="right", trust_remote_code=False
            )
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        self._set_lengths()
        outer = [(name, m) for name, m in self._network.named_modules() if name.count(".") < 2 and "emb" not in name]
        self._norm = next((module for name, module in reversed(outer) if name.endswith(_FINAL_NORMS)), None)
        layers = self._network.config.num_hidden_layers
        self._is_last_layer = self.layer in (None, -1, layers)
        if self.layer is not None and not -layers - 1 <= self.layer <= layers:
            raise UsageError(f"{self._where}.layer = {self.layer}, and the model has {layers} layers. Correct it.")
        if self._is_last_layer and not self.final_norm:
            if self._norm is None:
                raise UsageError(f"{self._where}.model has no final norm to leave out. Remove final_norm = false.")
            self._norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "_before_norm", inputs[0]))

    def prepare(self, sample: Sample) -> dict[str, Any]:
        text = self.prefix + sample.text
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
        if self._wanted & {"states", "pooled", "projected"}:
            results |= self._by_length(ids, mask, batch["host_length"]) if self._skips_padding else self._run(ids, mask)
        if self.drop_prefix:
            for name in results.keys() & {"states", "mask", "ids"}:
                results[name] = torch.cat([results[name][:, :1], results[name][:, 1 - self._length :]], 1)
        return results | {"length": results["mask"].sum(1)}

    def _run(self, ids: "torch.Tensor", mask: "torch.Tensor") -> dict[str, "torch.Tensor"]:
        import torch

        inputs: dict[str, Any] = {"attention_mask": mask} if self.attention_mask else {}
        inputs |= {"use_cache": False} if self._family == "decoder" else {}
        output = self._network(input_ids=ids, output_hidden_states=not self._is_last_layer, **inputs)
        if self._is_last_layer:
            states = output.last_hidden_state if self.final_norm else self._before_norm  # type: ignore[attr-defined]
        else:
            states = output.hidden_states[self.layer]
            states = self._norm(states) if self.final_norm and self._norm else states
        results = {"states": states}
        if "projected" in self._wanted:
            results["projected"] = output.text_embeds
        if "pooled" in self._wanted:
            results["pooled"] = self._pooled(output, mask)
        if self.normalize:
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

    def _class_and_settings(self, config: Any) -> tuple[Any, dict[str, Any]]:
        import transformers

        text_config = getattr(config, "text_config", config)
        if self._family == "clip" and "projected" in self._wanted:
            text_config.projection_dim = config.projection_dim
            return transformers.CLIPTextModelWithProjection, {"config": text_config}
        if self._family in ("clip", "siglip"):
            model_class = transformers.CLIPTextModel if self._family == "clip" else transformers.SiglipTextModel
            return model_class, {"config": text_config}
        # Gemma 2 caps its attention scores, which only the eager implementation does.
        eager = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        model_class = transformers.AutoModelForTextEncoding if self._family == "t5" else transformers.AutoModel
        return model_class, {"trust_remote_code": False, **eager}

    def _refuse_missing(self, names: list[str]) -> None:
        super()._refuse_missing([name for name in names if not name.startswith("pooler.")])

    def _set_lengths(self) -> None:
        limit = getattr(self._network.config, "max_position_embeddings", None)
        own = min(limit or _LENGTH_WITHOUT_LIMIT, self._tokenizer.model_max_length, _LENGTH_WITHOUT_LIMIT)
        self._length = self._padded_length = self.max_length or own
        if self.drop_prefix:
            self._padded_length += max(len(self._tokenizer(self.prefix, verbose=False)["input_ids"]) - 2, 0)
        if limit and self._padded_length > limit and self._family != "decoder":
            raise UsageError(f"{self._where}.max_length is over the model's {limit} positions. Lower it.")
