"""The main job's three models on one batch: rates, values, and where the time goes. Each call wants a fresh process."""

import io
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import inputs, plain
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import Range
from shardencode.pipeline.stages.encoding import open_encoding
from shardencode.pipeline.stages.filling import OpenBatches
from shardencode.pipeline.stages.preparing import Preparer
from shardencode.planning.setup import set_up_dry_run
from shardencode.sample import Record

Values = tuple[np.ndarray, np.ndarray, np.ndarray]  # f16 codes, f8 codes and text states, of the first samples.

COMPARED = 24  # There are so many photographs.


@dataclass
class Measured:
    """One way to run the models."""

    rates: list[float]  # Samples a second, in each round.
    values: Values
    kernels: dict[str, str] = field(default_factory=dict)  # What ran, by encoder.
    start_seconds: float = 0.0  # Until the first batch is done.
    spot_check_share: float = 0.0  # Of the time for a shard of 10,000 samples.
    costliest: list[tuple[str, float]] = field(default_factory=list)  # GPU kernels, with their shares of the time.


def samples(count: int) -> list[tuple[bytes, str]]:
    """Those that `inputs.write_shards` begins with."""
    return list(zip(itertools.islice(itertools.cycle(inputs.photographs()), count), inputs.captions(), strict=False))


def script_batch(count: int, device: str) -> tuple[torch.Tensor, list[str]]:
    transformers.logging.disable_progress_bar()
    photos, captions = zip(*samples(count), strict=True)
    return torch.stack([plain.preprocess(Image.open(io.BytesIO(p)), 256, device) for p in photos]), list(captions)


@torch.no_grad()
def in_fp32(models: dict[str, Path], batch: int, device: str) -> Values:
    return first_values(plain.real_models(models, device, in_fp32=True)(*script_batch(min(batch, COMPARED), device)))


@torch.no_grad()
def script(models: dict[str, Path], batch: int, device: str, seconds: float) -> Measured:
    """Its pixels are on the device already, and its results stay there."""
    arguments, encode = script_batch(batch, device), plain.real_models(models, device)
    values = first_values(encode(*arguments))
    return Measured(_rates(lambda: encode(*arguments), batch, seconds), values)


def ours(arguments: list[Any], seconds: float) -> Measured:
    """From host pixels to host results, with the spot checks."""
    job = job_of(parse(["run", *map(str, arguments)]))
    setup = set_up_dry_run(job, Range())
    start, size = time.perf_counter(), job.run.batch_size
    encode = open_encoding(setup, 0, False, lambda: None)
    batches = OpenBatches(size, encode.device)
    records = [Record("key", {"jpg": photo, "txt": text}) for photo, text in samples(size)]
    (batch,) = (batch for sample in Preparer(setup, encode.encoders)(records)[0] for batch in batches.add(sample))
    shard = encode.begin_shard()
    (first,) = encode(batch)
    encode.end_shard()
    first.wait()
    start_seconds = time.perf_counter() - start
    values = first_values([first.outputs[name] for name in ("f16.codes", "f8.codes", "clip.states")])
    measured = Measured(_rates(lambda: encode(batch), size, seconds), values, start_seconds=start_seconds)
    encode.end_shard()
    measured.kernels = shard.confirm("of this benchmark")["kernels"]
    if encode.device.torch.type == "cuda":
        encode.begin_shard()
        times = _kernel_seconds(lambda: encode(batch))
        total = sum(times.values())
        measured.costliest = [(name, times[name] / total) for name in sorted(times, key=times.get, reverse=True)[:10]]
        measured.spot_check_share = 5 * sum(_kernel_seconds(encode.end_shard).values()) / (total * 10_000 / size)
    return measured


def first_values(results: Any) -> Values:
    f16, f8, states = (tensor[:COMPARED].cpu().numpy() for tensor in results[:3])
    return f16, f8, states


def matrix_tflops() -> float:
    """The card's ceiling: a large product of random fp16 matrices, kept up for as long as a round is."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    return float(np.median(_rates(lambda: matrix @ matrix, 2 * 8192**3, 1))) / 1e12


def _rates(step: Callable[[], Any], amount: int, seconds: float) -> list[float]:
    """Three rounds of about that long, after one step that is not counted."""

    def timed(steps: int) -> float:
        _wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        _wait()
        return time.perf_counter() - start

    step()
    steps = max(round(seconds / timed(1)), 1)
    return [steps * amount / timed(steps) for _ in range(3)]


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _kernel_seconds(step: Callable[[], Any]) -> dict[str, float]:
    _wait()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        _wait()
    events = (event for event in profile.key_averages() if not event.key.startswith("Memcpy"))
    return {event.key: event.self_device_time_total / 1e6 for event in events if event.self_device_time_total}
