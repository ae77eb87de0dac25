"""How a caption's states become one vector."""

from typing import TYPE_CHECKING, Any, Literal

from shardencode.encoders.contract import Facts
from shardencode.encoders.file_choice import MODULES, modules_in
from shardencode.encoders.text_model import family_of, is_causal
from shardencode.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

Pooling = Literal["mean", "first", "last"]

# By the names that sentence-transformers has had for them.
_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first", "lasttoken": "last"}


def stated_pooling(facts: Facts) -> dict[str, Any] | None:
    """That of a sentence-transformers checkpoint, as `pooling`, `normalize` and `max_length`."""
    files, where = facts.files["model"], facts.settings.where
    listed = files.beside(MODULES)
    if not listed:
        return None
    modules = modules_in(listed)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    pooling = files.config_beside(f"{modules[1]['path']}/config.json") if kinds[1:2] == ["Pooling"] else {}
    modes = pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, is_on in pooling.items() if key.startswith("pooling_mode_") and is_on
    ]
    mode = _MODES.get(modes if isinstance(modes, str) else "+".join(modes))
    module, model = (
        files.config_beside("sentence_bert_config.json"),
        files.config_beside("config_sentence_transformers.json"),
    )
    does_more = module.get("do_lower_case") or model.get("default_prompt_name") or model.get("truncate_dim")
    is_plain = mode and kinds[2:] in ([], ["Normalize"]) and pooling.get("include_prompt", True) and not does_more
    if not is_plain:
        raise UsageError(
            f"{where}.model is a sentence-transformers checkpoint that does more than pool and normalise. "
            f'Set {where}.type = "sentence", or choose a {where}.pooling of your own.'
        )
    return {"pooling": mode, "normalize": "Normalize" in kinds, "max_length": module.get("max_seq_length")}


def usual_pooling(facts: Facts, network: Any) -> Pooling:
    """For a model without a pooler. Only the last token has seen all of a caption, if the model is causal."""
    causal = False if family_of(facts) == "t5" else is_causal(network)
    if causal is None:
        raise UsageError(
            f"transformers does not say how a {network.config.model_type} model is pooled. "
            f'Set {facts.settings.where}.pooling to "mean", "first" or "last".'
        )
    return "last" if causal else "mean"


def pool(states: "Tensor", mask: "Tensor", pooling: Pooling) -> "Tensor":
    if pooling == "first":
        return states[:, 0]
    if pooling == "last":
        return states.take_along_dim((mask.sum(1) - 1).clamp(min=0)[:, None, None], 1)[:, 0]
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
