"""Working through a batch in pieces, which shrink when the device runs out of memory."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from shardencode.errors import Error
from shardencode.pipeline.runtime.device import Device

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Halving:
    """It remembers the size that fits."""

    who: str  # What to name in a message.
    device: Device  # Whose memory it is.
    size: int  # Of a piece.
    is_padded: bool = False  # A short piece takes as much memory as a full one.
    advice: str = ""  # A further way out.

    def map(self, step: Callable[[slice], T], count: int) -> list[T]:
        """The result of `step` for each run of the `count` samples."""
        results, done = [], 0
        while done < count:
            end = min(done + self.size, count)
            with contextlib.suppress(torch.OutOfMemoryError):  # Here its traceback would hold the attempt's tensors.
                results.append(step(slice(done, end)))
                done = end
                continue
            self._halve(self.size if self.is_padded else end - done)
        return results

    def _halve(self, failed: int) -> None:
        if failed == 1:
            raise Error(
                f"{self.who} runs out of memory on {self.device.name} with a single sample.\n"
                f"Lower the resolution or the precision, or run.batch_size. {self.advice}".strip()
            )
        self.device.free_memory()
        self.size = failed // 2
        log.warning("%s ran out of memory, and goes on %d samples at a time", self.who, self.size)
