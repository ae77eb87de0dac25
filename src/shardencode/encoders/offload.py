"""Weights that do not fit on the card stay in host memory, and pass through it a layer at a time."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from shardencode.wording import size_text

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

Offload: TypeAlias = Literal["auto"] | bool

BATCH_BYTES = 6 * 10**9  # What `auto` leaves free for the activations of any of the job's encoders.


def onto_device(network: Any, device: "torch.device", offload: Offload, where: str) -> Any:
    """Moves a module from the host to the device. Its own `forward` must be what calls its layers."""
    import torch

    layers = list(layers_of(network).items()) if offload else []
    if offload == "auto":
        card, sizes = _card(device), [_bytes(layer) for _, layer in layers]
        layers = layers[layers_that_fit(sizes, _bytes(network), *card) :] if card else []
    if not layers:
        return network.to(device)

    from accelerate import cpu_offload

    left = sum(_bytes(layer) for _, layer in layers)
    log.info("%s keeps %s of its %s in host memory", where, size_text(left), size_text(_bytes(network)))
    for name, _ in layers:
        network.set_submodule(name, torch.nn.Identity())
    network.to(device)
    for name, layer in layers:
        # Whole layers, because some read their parts' weights without calling them.
        network.set_submodule(name, cpu_offload(layer, device, preload_module_classes=[type(layer).__name__]))
    return network


def layers_that_fit(layer_bytes: Sequence[int], model_bytes: int, free: int, capacity: int) -> int:
    """How many of a model's layers stay on the card. Encoders load in turn, so `free` is what the earlier ones left."""
    excess = model_bytes + min(BATCH_BYTES, capacity // 2) - free
    if excess > 0:
        excess += max(layer_bytes, default=0)  # The one that is passing through.
    count = len(layer_bytes)
    while count and excess > 0:
        count -= 1
        excess -= layer_bytes[count]
    return count


def layers_of(module: Any, start: str = "") -> dict[str, Any]:
    """By name, the members of the outermost lists of like modules."""
    from torch import nn

    members = {f"{start}{name}": member for name, member in module.named_children()}
    kinds = set(map(type, members.values()))
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential) and len(members) > 1 and len(kinds) == 1
    if is_stack and not kinds & {nn.ModuleList, nn.ModuleDict}:  # Those are never called.
        return members
    return {name: layer for own, member in members.items() for name, layer in layers_of(member, f"{own}.").items()}


def _bytes(module: Any) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _card(device: "torch.device") -> tuple[int, int] | None:
    """The bytes that this process may still take, and may take in all."""
    from torch import cuda

    if device.type != "cuda":
        return None
    unused, total = cuda.mem_get_info(device)
    capacity = int(total * cuda.get_per_process_memory_fraction(device))
    return min(unused + cuda.memory_reserved(device), capacity) - cuda.memory_allocated(device), capacity
