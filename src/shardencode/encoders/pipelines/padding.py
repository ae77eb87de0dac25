"""Whether a denoiser can do without the rows that its mask covers. It is run on the meta device to see."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from shardencode.encoders.pipelines.calls import Call, Seen, Slot, watch
from shardencode.encoders.pipelines.stand_ins import Unknown

_HIDING = -1000  # What is added to a score must be at most this.


class _MaskWatcher(TorchFunctionMode):
    """Attention adds a mask of floats to its scores. One of zeros and ones, as Chroma's is, hides nothing."""

    adds_mask = has_hiding_number = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            mask = named.get("attn_mask", next(iter(args[3:]), None))
            self.adds_mask |= mask is not None and mask.is_floating_point()
        self.has_hiding_number |= any(
            type(each) in (int, float) and each <= _HIDING for each in (*args, *named.values())
        )
        return function(*args, **named)


def needs_all_rows(pipeline: Any, call: Call, axes: Mapping[Slot | None, int], whole: Seen) -> bool:
    """`axes` has the rows' axis of each masked result. HunyuanDiT, for one, takes only its own length."""

    def shorten(slot: Slot, value: Any) -> Any:
        is_cut = slot in axes and isinstance(value, torch.Tensor)
        return value.narrow(axes[slot], 0, value.shape[axes[slot]] - 1) if is_cut else value

    try:
        shorter = watch(pipeline, call, edit=shorten)
    except Unknown:
        return True
    attention = _MaskWatcher()
    with attention:
        fault = _fault_in(shorter)
    if attention.adds_mask and not attention.has_hiding_number:
        return True
    return bool(fault) and fault != _fault_in(whole)  # Some cannot run without values, whatever the length.


def _fault_in(seen: Seen) -> str:
    model, arguments = seen.denoising[0]
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    tensors, arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (tensors, arguments))
    try:
        with torch.no_grad():
            torch.func.functional_call(model, tensors, kwargs=arguments, tie_weights=False)
    except Exception as error:
        return repr(error)
    return ""
