"""A bound on the pixels that all workers of a rank hold at once."""

import ctypes
import fcntl
import math
import os
import tempfile
import time

_SHARES = 32
_TURNSTILE = _SHARES  # The byte after the shares.
_SHARES_WORTH_A_TRIM = 4


class PixelBudget:
    """Made before the workers are forked. Each share is a lock on one byte of a file.

    The kernel frees such locks when a worker is killed, which it does not do for a semaphore.
    """

    current: "PixelBudget | None" = None  # That of this process, if it is a worker.

    def __init__(self, pixels: int) -> None:
        self._pixels_a_share = pixels / _SHARES
        # In memory where that is possible, because some cluster file systems have no locks.
        in_memory = getattr(os, "memfd_create", None)
        self._file = open(in_memory("pixels"), "wb") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self._held: set[int] = set()

    def make_room(self, pixels: int) -> None:
        """Wait until an image of this size may be decoded. The room is kept until `release`, or the next call."""
        self.release()
        if pixels < self._pixels_a_share:  # Nearly all images. They never wait.
            return
        wanted = min(math.ceil(pixels / self._pixels_a_share), _SHARES)
        # One worker gathers shares at a time, so that no two wait for each other's.
        while not self._lock(_TURNSTILE):
            time.sleep(0.005)
        while True:
            for share in range(_SHARES):
                if len(self._held) < wanted and self._lock(share):
                    self._held.add(share)
            if len(self._held) == wanted:
                break
            time.sleep(0.005)
        self._unlock(_TURNSTILE, 1)

    def release(self) -> None:
        if len(self._held) >= _SHARES_WORTH_A_TRIM and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # Or each worker would keep the memory of its largest image.
        if self._held:
            self._unlock(0, _SHARES)
            self._held.clear()

    def close(self) -> None:
        self._file.close()

    def _lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, first: int, count: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, count, first)
