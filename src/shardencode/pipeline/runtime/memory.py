"""Reusing memory. A page fault for every 4 kB of every image and batch costs as much as serialising does."""

import ctypes
import math
import sys
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_REUSES = 32 << 20  # The most that glibc can be asked to.


def keep_freed_memory() -> None:
    """Ask glibc to hold on to freed blocks, in one heap, because one thread frees what another made."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _MALLOC_REUSES)
        mallopt(_M_TRIM_THRESHOLD, 8 * _MALLOC_REUSES)
        mallopt(_M_ARENA_MAX, 1)


class Recycler:
    """Arrays whose memory is used again once no view of them is left. For the few sizes that batches have."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _MALLOC_REUSES:
            return np.empty(shape, dtype)
        free = self._free[size]
        memory = free.pop() if free else np.empty(size, np.uint8)
        # Through a memoryview, so that views refer to this array and not to the memory behind it.
        array = np.frombuffer(memory.data, dtype)
        weakref.finalize(array, free.append, memory)
        return array.reshape(shape)
