"""Which part of a transformers checkpoint reads text, and what the library says about it."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from shardencode.encoders.contract import Facts
from shardencode.encoders.offload import Offload, onto_device
from shardencode.encoders.pretrained import (
    from_pretrained,
    load_checkpoint,
    loading,
    quiet_transformers,
    refuse_missing,
    weights_dtype,
)
from shardencode.encoders.t5 import tune_t5
from shardencode.errors import UsageError

if TYPE_CHECKING:
    import torch

Family = Literal["clip", "siglip", "t5", "other"]

# Those that are run in a way of their own. For all others, the library is asked once the model is loaded.
_FAMILIES: dict[str, Family] = {"clip": "clip", "siglip": "siglip", "siglip2": "siglip"}
_FAMILIES |= {"t5": "t5", "mt5": "t5", "umt5": "t5"}
_TOWERS = {"clip": "CLIPTextModel", "siglip": "SiglipTextModel", "siglip2": "Siglip2TextModel"}
LENGTH_WITHOUT_LIMIT = 512  # In tokens, for a model that states none.
_OVERFLOW_IN_FP16 = ("gemma3", "gemma4")
_FINAL_NORMS = ("final_layer_norm", "norm", "ln_f")


def family_of(facts: Facts) -> Family:
    kind = str(facts.files["model"].config().get("model_type"))
    return _FAMILIES.get(kind.removesuffix("_text_model"), "other")


def has_language_head(facts: Facts) -> bool:
    names = facts.files["model"].config().get("architectures") or ()
    return family_of(facts) == "other" and any(name.endswith(("CausalLM", "LMHeadModel")) for name in names)


def gpu_precision(facts: Facts) -> Literal["tf32", "fp16", "bf16"]:
    config = facts.files["model"].config()
    if "transformer" in facts.files["model"].pipeline_index():  # Those pipelines run in bf16, and the UNets' do not.
        return "bf16"
    if not has_language_head(facts):
        return "bf16" if family_of(facts) == "other" and "vision_config" in config else "tf32"
    return "bf16" if str(config.get("model_type")).startswith(_OVERFLOW_IN_FP16) else "fp16"


def load_text_model(facts: Facts, device: "torch.device", offload: Offload) -> Any:
    dtype, projects = weights_dtype(facts, device), family_of(facts) == "clip" and "projected" in facts.stored
    where = facts.settings.where
    return facts.shared(
        (dtype, projects), device, lambda: onto_device(_load(facts, dtype, projects), device, offload, where)
    )


def _load(facts: Facts, dtype: "torch.dtype", projects: bool) -> Any:
    transformers, files, where = quiet_transformers(), facts.files["model"], facts.settings.where
    with loading(files, where):
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        if family_of(facts) in ("clip", "siglip"):
            tower, text_config = _TOWERS[config.model_type.removesuffix("_text_model")], config.get_text_config()
            if projects:
                tower, text_config.projection_dim = "CLIPTextModelWithProjection", config.projection_dim
            return from_pretrained(getattr(transformers, tower), files, where, dtype=dtype, config=text_config)
        settings: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
        if family_of(facts) == "t5":
            return tune_t5(from_pretrained(transformers.AutoModelForTextEncoding, files, where, **settings))
        # Gemma 2 caps its attention scores, which only the eager implementation does.
        parts = (config, *(getattr(config, name, None) for name in config.sub_configs))
        if any(getattr(part, "attn_logit_softcapping", None) for part in parts):
            settings["attn_implementation"] = "eager"
        whole, missing = load_checkpoint(transformers.AutoModel, files, **settings)
        half = _text_half(whole, facts)
    start = next(f"{name}." if name else "" for name, module in whole.named_modules() if module is half)
    refuse_missing(
        [name for name in missing if name.startswith(start) and not name.startswith("pooler.")], files, where
    )
    return half


def _text_half(whole: Any, facts: Facts) -> Any:
    config, half = whole.config, whole
    if config.is_encoder_decoder:
        half = whole.get_encoder()
    elif config.get_text_config() is not config:
        # A model that matches texts to pictures pools and projects them in a way of its own.
        half = None if hasattr(whole, "get_text_features") else whole.get_decoder()
        half = None if half is whole else half
    reads_ids = getattr(half, "main_input_name", "input_ids") == "input_ids"
    if half is None or "input_ids" not in inspect.signature(half.forward).parameters or not reads_ids:
        raise UsageError(
            f"{facts.settings.where}.model is a {config.model_type} model, whose text states are not known. "
            "Use another type, or your own encoder class."
        )
    return half


def is_causal(network: Any) -> bool | None:
    """Whether a token sees only those before it, or None if the library does not say."""
    import transformers

    config = network.config
    if not getattr(config, "is_causal", True):
        return False
    stated = {module.is_causal for module in network.modules() if isinstance(getattr(module, "is_causal", None), bool)}
    if len(stated) == 1:
        return bool(stated.pop())
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return bool(getattr(config, "is_decoder", False))
    return True if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def may_exceed_positions(network: Any, facts: Facts) -> bool:
    """Whether the model takes more tokens than its config says. A learned table of positions has no more rows."""
    has_table = any(name.endswith(("wpe.weight", "embed_positions.weight")) for name, _ in network.named_parameters())
    return not has_table and (has_language_head(facts) or bool(getattr(network.config, "rope_parameters", None)))


def final_norm_of(network: Any) -> Any:
    """The module, or None for a model that has a norm at the end of each layer instead."""
    outer = {name: module for name, module in network.named_modules() if name.count(".") < 2 and "emb" not in name}
    if "norm_f" in outer:
        return outer["norm_f"]
    return next((module for name, module in reversed(outer.items()) if name.endswith(_FINAL_NORMS)), None)


@functools.cache
def build_masks_without_waiting() -> None:
    """transformers leaves a mask out if nothing is padded. To know that, the host must wait for all queued work."""
    from transformers.masking_utils import AttentionMaskInterface, eager_mask, sdpa_mask

    for name, build in (("sdpa", sdpa_mask), ("eager", eager_mask)):
        AttentionMaskInterface.register(name, functools.partial(_without_looking, build))


def _without_looking(build: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    padding = settings.get("attention_mask")
    if padding is not None and not padding.is_cpu:
        settings |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return build(*arguments, **settings)
