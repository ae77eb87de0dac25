"""An encoder that takes a fixed time for a sample, as a GPU does, and no processor."""

import multiprocessing
import os
import signal
import time
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from shardencode import Encoder


class Sleeper(Encoder):
    ranks: int
    seconds: float  # For one sample.
    slowness: float = 1.0  # Of the last rank.
    lifetime: float = 1e9  # Seconds, after which the last rank is killed.

    outputs: ClassVar = ("length",)

    def load(self, device: torch.device) -> None:
        """All ranks start together, and the folder `loaded` tells when."""
        Path(f"loaded/{os.getpid()}").touch()
        while len(os.listdir("loaded")) < self.ranks:
            time.sleep(0.01)
        self._started = time.monotonic()

    def prepare(self, sample: Any) -> Any:
        return np.array(len(sample.text))

    def encode(self, batch: torch.Tensor) -> torch.Tensor:
        is_last = multiprocessing.current_process().name.startswith(f"rank {self.ranks - 1} ")
        if is_last and time.monotonic() - self._started > self.lifetime:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(len(batch) * self.seconds * (self.slowness if is_last else 1))
        return batch
