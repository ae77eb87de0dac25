"""The self-check of one encoder. It runs as a process of its own, so that a crash cannot end the rank.

It reads a pickled `Candidate` from its standard input, and writes a `Verdict` to the file that its argument names.
"""

import json
import pickle
import signal
import subprocess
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
_GPU_BATCHES = 4  # At least.
_FP32_PIECE = 8  # The reference needs the most memory, and its speed does not count.


@dataclass(frozen=True)
class Candidate:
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
    plain_seconds: float = 0.0  # For all the batches, from host pixels to host results.
    fused_seconds: float = 0.0  # Likewise.


@torch.inference_mode()
def check(trial: Candidate) -> Verdict:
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
    batches = [pictures(*shape, trial.device) for shape in batch_shapes(facts, trial.size)]
    exact = replace(plain, precision="fp32", size=min(trial.size, _FP32_PIECE))
    cases = [(pixels, exact(encoder.inputs_of(pixels), _keys(pixels))) for pixels in batches]
    plain_distance, plain_seconds = _measure(plain, encoder, cases)
    device.free_memory()
    fused_distance, fused_seconds = _measure(fused, encoder, cases)
    return Verdict(None, plain_distance, fused_distance, plain_seconds, fused_seconds)


def batch_shapes(facts: Facts, size: int) -> list[tuple[int, int, int]]:
    """Samples, height and width. The buckets near the square fill their batches, and those at the two ends do not."""
    assert facts.pixels
    square = (facts.pixels.resolution, facts.pixels.resolution)
    buckets = sorted(facts.pixels.buckets or [square], key=lambda shape: shape[1] / shape[0])
    counts = {buckets[0]: 1, buckets[-1]: (size + 1) // 2, buckets[len(buckets) // 2]: size}
    return [(count, height, width) for (height, width), count in counts.items()]


def fused_runner(plain: Runner) -> Runner:
    encoder = plain.encoder
    assert isinstance(encoder, FusableEncoder)
    encoder.fuse(plain.precision)
    wanted = {*plain.wanted, *encoder.compared}
    return replace(plain, encode=encoder.encode_fused, wanted=wanted, is_padded=False, is_fused=True)


def pictures(count: int, height: int, width: int, device: torch.device) -> torch.Tensor:
    """N x H x W x 3 in [0, 1]. As in photographs, coarse detail is stronger than fine, and some areas are flat."""
    generator = torch.Generator(device).manual_seed(0)
    total = torch.full((count, 3, height, width), 0.5, device=device)
    for octave in range(1, min(height, width).bit_length()):
        noise = torch.randn((count, 3, 1 << octave, 1 << octave), generator=generator, device=device)
        total += F.interpolate(noise, (height, width), mode="bilinear") * 0.4 / octave
    return total.clamp(0, 1).permute(0, 2, 3, 1).contiguous()


def _measure(runner: Runner, encoder: FusableEncoder, cases: list[tuple[torch.Tensor, Results]]) -> tuple[float, float]:
    """The worst distance, and the seconds. Batches follow each other as in a run, so that a race can show."""
    device, is_gpu = runner.device, runner.device.torch.type == "cuda"
    batches, references = [], []
    for turn in range(-(-_GPU_BATCHES // len(cases)) if is_gpu else 1):
        for pixels, reference in cases:  # In another order each time, or stale memory would pass.
            batches.append(device.host_buffer(pixels.shape, np.dtype(np.float32)).copy_(pixels.roll(turn, 0)))
            references.append({out: value.roll(turn, 0) for out, value in reference.items()})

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
    seconds = time.perf_counter() - start
    distances = [
        encoder.distance({out: value.to(device.torch) for out, value in results.items()}, reference)
        for results, reference in zip(encoded, references, strict=True)
    ]
    return torch.cat(distances).max().item(), seconds


def _root_cause(error: BaseException) -> str:
    """Triton's compiler begins its messages with the source, and has the reason at the end of a chain."""
    if error.__cause__:
        return _root_cause(error.__cause__)
    if isinstance(error, subprocess.CalledProcessError):
        return f"{Path(error.cmd[0]).name} ended with exit code {error.returncode}"
    return " ".join((getattr(error, "error_message", None) or first_line(error)).split())[:400]


def _keys(batch: torch.Tensor) -> list[str]:
    return ["the self-check"] * len(batch)


if __name__ == "__main__":
    signal.alarm(MAX_SECONDS)  # Ends a kernel that hangs, even when the rank is gone.
    try:
        verdict = check(pickle.load(sys.stdin.buffer))
    except Exception as error:
        verdict = Verdict(failure=f"its self-check failed ({_root_cause(error)})")
    Path(sys.argv[1]).write_text(json.dumps(asdict(verdict)))
