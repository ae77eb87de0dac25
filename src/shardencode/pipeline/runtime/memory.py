"""Reusing and filling memory. A page fault for every 4 kB of a batch costs as much as serialising does."""

import ctypes
import functools
import itertools
import math
import os
import sys
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_REUSES = 32 << 20  # The most that glibc can be asked to.
_COPY_SHARES = 3
_SHARED_COPY = 4 << 20  # Fewer bytes are copied in less time than it takes to wake those threads.


def keep_freed_memory() -> None:
    """Ask glibc to hold on to freed blocks, in one heap, because one thread frees what another made."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _MALLOC_REUSES)
        mallopt(_M_TRIM_THRESHOLD, 8 * _MALLOC_REUSES)
        mallopt(_M_ARENA_MAX, 1)
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # What loading has freed would be shared with the workers, and copied at its next use.


class Recycler:
    """Arrays whose memory is used again once no view of them is left."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _MALLOC_REUSES:
            return np.empty(shape, dtype)
        room = 1 << (size - 1).bit_length()  # So that batches of many shapes share few blocks.
        free = self._free[room]
        memory = free.pop() if free else np.empty(room, np.uint8)
        # Through a memoryview, so that views refer to this array and not to the memory behind it.
        array = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(array, free.append, memory)
        return array.reshape(shape)


def concatenate(arrays: list[np.ndarray], out: np.ndarray) -> None:
    """Each array is one row. Several threads share a large copy, since one core's bandwidth would limit the rank."""
    if out.nbytes < _SHARED_COPY:
        np.concatenate(arrays, out=out)
        return
    shares = min(_COPY_SHARES, len(arrays))
    own, *others = itertools.starmap(slice, itertools.pairwise(len(arrays) * at // shares for at in range(shares + 1)))
    copies = [_copiers(os.getpid()).submit(np.concatenate, arrays[rows], out=out[rows]) for rows in others]
    np.concatenate(arrays[own], out=out[own])
    for copy in copies:
        copy.result()


@functools.cache
def _copiers(_process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads."""
    return ThreadPoolExecutor(_COPY_SHARES - 1, "copy")
