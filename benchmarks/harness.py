"""Running each side in a process of its own, alternating them, and judging the ratio."""

import math
import multiprocessing
import os
import platform
import re
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from shardencode.cli.arguments import job_of, range_of
from shardencode.cli.parser import parse
from shardencode.cli.process import share_cores
from shardencode.cluster.roles import alone
from shardencode.pipeline.outcome import Outcome
from shardencode.pipeline.rank import run_rank
from shardencode.pipeline.work import Work
from shardencode.planning.setup import set_up

T = TypeVar("T")

ROUNDS = int(os.environ.get("ROUNDS", 3))

share_cores()  # As the command does.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "webdataset", "benchmarks.harness", "transformers.models.clip.modeling_clip"])


def hardware() -> str:
    import torch

    about = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    cpu = found[1] if (found := re.search(r"model name\s*: (.*)", about)) else platform.processor()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{os.cpu_count()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()}), {gpu}, torch {torch.__version__}"
    )


def in_child(function: Callable[..., T], *arguments: Any, seconds: float | None = None) -> T:
    with ProcessPoolExecutor(1, _context) as pool:
        try:
            return pool.submit(function, *arguments).result(seconds)
        except TimeoutError:
            for process in pool._processes.values():
                process.kill()
            raise


def as_written(function: Callable[..., T], *arguments: Any) -> T:
    """In a process whose idle threads spin for as long as they do by default, as those of a user's script do."""
    with (
        mock.patch.dict(os.environ, GOMP_SPINCOUNT="300000"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load_openmp) as pool,
    ):
        return pool.submit(function, *arguments).result()


def _load_openmp() -> None:
    import torch  # noqa: F401

    del os.environ["GOMP_SPINCOUNT"]  # It has been read, and is not for this process's children.


def run_job(arguments: Sequence[Any], before: Callable[[], None] | None = None) -> Outcome:
    """`shardencode run` into an empty output. `Outcome.seconds` starts when the models are loaded."""
    job = job_of(parsed := parse(["run", *map(str, arguments)]))
    if "://" not in job.sink.path:
        shutil.rmtree(job.sink.path, ignore_errors=True)
    setup = set_up(job, range_of(parsed))
    if before:
        before()
    outcome = run_rank(Work(setup, setup.pending, alone().place), lambda *_: None)
    assert outcome.written and not outcome.failed and not outcome.skipped, outcome
    return outcome


def our_rate(arguments: Sequence[Any]) -> float:
    outcome = in_child(run_job, arguments)
    return outcome.written / outcome.seconds


def alternate(*sides: Callable[[], float], rounds: int = ROUNDS) -> list[list[float]]:
    """Each side's results. The order turns round each time, and no side inherits another's unwritten pages."""
    results: list[list[float]] = [[] for _ in sides]
    for turn in range(rounds):
        for side, values in list(zip(sides, results, strict=True))[:: -1 if turn % 2 else 1]:
            os.sync()
            values.append(side())
    return results


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def judge(label: str, values: Sequence[float], *, least: float = -math.inf, most: float = math.inf) -> bool:
    holds = least <= statistics.median(values) <= most
    target = f"at least {least:g}" if least > 0 else f"at most {most:g}" if most < math.inf else ""
    verdict = f"; must be {target}: {'ok' if holds else 'MISSED'}" if target else ""
    print(f"  {label}: {spread(values) if len(values) > 1 else f'{values[0]:.4g}'}{verdict}", flush=True)
    return holds


def compare(label: str, ours: Sequence[float], theirs: Sequence[float], least: float, unit: str = "samples/s") -> bool:
    print(f"  {label}: ours {spread(ours)}, theirs {spread(theirs)} {unit}")
    return judge("  ratio", [a / b for a, b in zip(ours, theirs, strict=True)], least=least)


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def peak_memory(function: Callable[..., Any], *arguments: Any) -> float:
    """In MB: the resident memory of the process that calls `function`, and what its workers hold for themselves."""
    import psutil

    peak, has_ended = 0, threading.Event()
    with ProcessPoolExecutor(1, _context) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(function, *arguments)
        future.add_done_callback(lambda _: has_ended.set())
        while not has_ended.wait(0.05):
            try:
                workers = sum(child.memory_full_info().uss for child in process.children())
                peak = max(peak, process.memory_info().rss + workers)
            except psutil.NoSuchProcess:
                continue
        future.result()
    return peak / 1e6
