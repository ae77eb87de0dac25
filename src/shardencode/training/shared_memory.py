"""Getting by when /dev/shm is full, as a container's default of 64 MB soon is."""

import functools
import logging
import mmap
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

log = logging.getLogger(__name__)


def shared_number() -> torch.Tensor:
    """A zero whose changes a DataLoader's persistent workers see."""
    try:
        return torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
    except RuntimeError:
        return torch.frombuffer(mmap.mmap(-1, 8), dtype=torch.int64)[0]  # Forked workers share this one too.


def fall_back_to_pipes() -> None:
    """In a DataLoader's worker: send a tensor as bytes, if there is no room to share it."""
    ForkingPickler.register(torch.Tensor, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    try:
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
            tensor.share_memory_()
    except RuntimeError:
        _warn_once()
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return _rebuild, (data, tensor.dtype, tensor.shape)
    return reduce_tensor(tensor)


def _rebuild(data: Any, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)


@functools.cache
def _warn_once() -> None:
    log.warning(
        "/dev/shm is full, so this worker sends its batches through a pipe, which is slower. Enlarge it, as with "
        "`docker run --shm-size`, or use shardencode.Loader, which needs none"
    )
