"""The self-check of one encoder. It runs as a process of its own, so that a crash cannot end the rank.

It reads a pickled `Trial` from its standard input, and writes a `Verdict` to the file that its argument names.
"""

import json
import pickle
import signal
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from shardencode.encoders.contract import Facts, FusableEncoder, Results
from shardencode.errors import first_line
from shardencode.pipeline.runner import Runner, load
from shardencode.pipeline.runtime.device import open_device

MAX_SECONDS = 600
_GPU_BATCHES = 4
_FP32_PIECE = 8  # The reference needs the most memory, and its speed does not count.


@dataclass(frozen=True)
class Trial:
    """What to check."""

    facts: Facts  # Of the encoder.
    device: torch.device  # The rank's.
    size: int  # Of the batches that the encoder will get.


@dataclass(frozen=True)
class Verdict:
    """What was measured, or why nothing was."""

    failure: str | None = None  # In one line.
    plain_distance: float = 0.0  # From fp32, for the worst sample.
    fused_distance: float = 0.0  # Likewise.
    plain_seconds: float = 0.0  # For a batch, from host pixels to host results.
    fused_seconds: float = 0.0  # Likewise.


@torch.inference_mode()
def check(trial: Trial) -> Verdict:
    facts, device = trial.facts, open_device(trial.device, copy_stream=False)
    encoder = load(facts, device)
    assert isinstance(encoder, FusableEncoder) and facts.pixels
    plain = Runner(
        facts=facts,
        encoder=encoder,
        encode=encoder.encode,
        wanted=encoder.compared,
        size=trial.size,
        precision=facts.precision_on(trial.device.type),
        device=device,
    )
    fused = replace(fused_runner(plain), device=open_device(trial.device, copy_stream=True))
    pixels = pictures(trial.size, facts.pixels.resolution, trial.device)
    exact = replace(plain, precision="fp32", size=min(trial.size, _FP32_PIECE))
    reference = exact(encoder.inputs_of(pixels), _keys(pixels))
    plain_distance, plain_seconds = _measure(plain, encoder, pixels, reference)
    device.free_memory()
    fused_distance, fused_seconds = _measure(fused, encoder, pixels, reference)
    return Verdict(None, plain_distance, fused_distance, plain_seconds, fused_seconds)


def fused_runner(plain: Runner) -> Runner:
    encoder = plain.encoder
    assert isinstance(encoder, FusableEncoder)
    encoder.fuse(plain.precision)
    wanted = {*plain.wanted, *encoder.compared}
    return replace(plain, encode=encoder.encode_fused, wanted=wanted, has_one_shape=True, is_fused=True)


def pictures(count: int, side: int, device: torch.device) -> torch.Tensor:
    """N x H x W x 3 in [0, 1]. As in photographs, coarse detail is stronger than fine, and some areas are flat."""
    generator = torch.Generator(device).manual_seed(0)
    total = torch.full((count, 3, side, side), 0.5, device=device)
    for octave in range(1, side.bit_length()):
        noise = torch.randn((count, 3, 1 << octave, 1 << octave), generator=generator, device=device)
        total += F.interpolate(noise, (side, side), mode="bilinear") * 0.4 / octave
    return total.clamp(0, 1).permute(0, 2, 3, 1).contiguous()


def _measure(runner: Runner, encoder: FusableEncoder, pixels: torch.Tensor, reference: Results) -> tuple[float, float]:
    """The worst distance, and the seconds a batch. Batches follow each other as in a run, so that a race can show."""
    device, is_gpu, batches = runner.device, pixels.is_cuda, []
    for turn in range(_GPU_BATCHES if is_gpu else 1):  # In another order each, or stale memory would pass.
        batches.append(device.host_buffer(pixels.shape, np.dtype(np.float32)).copy_(pixels.roll(turn, 0)))

    def encode(batches: list[torch.Tensor]) -> list[Results]:
        pending = []
        for batch in batches:
            device.begin_batch()
            pending.append(device.copy_out(runner(encoder.inputs_of(device.copy_in(batch)), _keys(batch))))
        for _, wait in pending:
            wait()
        return [results for results, _ in pending]

    if is_gpu:  # Compiles the kernels, lets cuDNN choose its own, and fills the allocators.
        encode(batches[::-1])
    start = time.perf_counter()
    encoded = encode(batches)
    seconds = (time.perf_counter() - start) / len(batches)
    distances = [
        encoder.distance({out: value.to(pixels.device).roll(-turn, 0) for out, value in results.items()}, reference)
        for turn, results in enumerate(encoded)
    ]
    return torch.cat(distances).max().item(), seconds


def _keys(batch: torch.Tensor) -> list[str]:
    return ["the self-check"] * len(batch)


if __name__ == "__main__":
    signal.alarm(MAX_SECONDS)  # Ends a kernel that hangs, even when the rank is gone.
    try:
        verdict = check(pickle.load(sys.stdin.buffer))
    except Exception as error:
        verdict = Verdict(failure=f"its self-check failed ({first_line(error.__cause__ or error)})")
    Path(sys.argv[1]).write_text(json.dumps(asdict(verdict)))
