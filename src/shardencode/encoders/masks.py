"""Attention masks that are built without a wait for the GPU."""

import functools
from collections.abc import Callable
from typing import Any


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
