"""The main job's encoders without their models: the same pixels go in, and tensors of the same size come out."""

import functools
import time
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from shardencode.encoders.contract import EncoderSettings, Facts, LoadedEncoder
from shardencode.media.pixels import Pixels
from shardencode.media.reads import Read
from shardencode.pipeline.runtime.device import Device

PIXELS = Pixels(256, 256, "crop", "float_bilinear")
STATES = torch.randn(77, 768, generator=torch.Generator().manual_seed(0))


def codes(images: torch.Tensor, step: int) -> torch.Tensor:
    """Some of the green values of N x H x W x 3 images, in thousandths of a level, so that pixels can be compared."""
    return (images[:, ::step, ::step, 1] * (255_000.0 if images.is_floating_point() else 1000.0)).flatten(1).long()


@functools.cache
def _states(count: int) -> torch.Tensor:
    return STATES.repeat(count, 1, 1)


def simulate_accelerator(rate: float) -> None:
    """As a GPU does, it takes a batch at once and works through them in order, and results must be waited for."""
    busy_until = 0.0

    def copy_out(device: Device, tensors: dict[str, torch.Tensor]) -> tuple[Any, Any]:
        nonlocal busy_until
        seconds = len(next(iter(tensors.values()))) / rate
        done = busy_until = max(busy_until, time.monotonic()) + seconds
        return tensors, lambda: time.sleep(max(done - time.monotonic(), 0)) or seconds

    Device.copy_out = copy_out


class _StandIn(EncoderSettings, LoadedEncoder):
    """It has no weights, so it is its own loaded encoder."""

    is_opaque: ClassVar = True  # Results are then copied, as those of a user's encoder are.

    def load(self, facts: Facts, device: torch.device) -> LoadedEncoder:
        return self


class F16(_StandIn):
    outputs: ClassVar = ("codes",)
    step: ClassVar = 16

    def prepare(self, sample: Any) -> Any:
        return sample.pixels(PIXELS)

    def encode(self, batch: torch.Tensor) -> torch.Tensor:
        return codes(batch, self.step)

    def examine(self, facts: Facts) -> Facts:
        return replace(facts, pixels=PIXELS)


class F8(F16):
    step: ClassVar = 8


class States(_StandIn):
    outputs: ClassVar = ("states", "length")

    def prepare(self, sample: Any) -> Any:
        return np.array(len(sample.text))

    def encode(self, batch: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"states": _states(len(batch)), "length": batch}

    def reads(self) -> tuple[Read, ...]:
        return (Read("text"),)
