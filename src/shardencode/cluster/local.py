"""One rank for each GPU of this machine, with one progress display."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from shardencode.cluster.ranks import even_part, new_attempt, slurm_gave_a_gpu
from shardencode.pipeline.progress import Display, Snapshot, terminal_or_log
from shardencode.pipeline.rank import Place
from shardencode.preparation import Prepared

_STOP_SECONDS = 10


def local_devices(device: str) -> list[str]:
    if device not in ("auto", "cuda"):
        return device.split(",")
    from shardencode.pipeline.device import gpu_count

    return [f"cuda:{index}" for index in range(gpu_count())] or [device]


def run_ranks(prepared: Prepared, devices: list[str], task: Callable[..., None]) -> bool:
    """Whether all ranks succeeded. Each calls `task(job file, shard numbers, place, display)`, which exits."""
    context, attempt = multiprocessing.get_context("spawn"), new_attempt()
    pending, count = [shard.number for shard in prepared.pending], len(devices)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes, latest = [], {}
    try:
        for rank, device in enumerate(devices):
            if numbers := even_part(pending, rank, count):
                table = prepared.job.file.table
                file = replace(prepared.job.file, table=table | {"run": table.get("run", {}) | {"device": device}})
                place = Place(attempt, rank, count, rank, max(cpus // count, 1), slurm_gave_a_gpu())
                ours, theirs = context.Pipe(duplex=False)
                processes.append(context.Process(target=task, args=(file, numbers, place, _Reporter(theirs))))
                processes[-1].start()
                theirs.close()
                latest[ours] = Snapshot(len(numbers))
        _show_progress(latest, processes, terminal_or_log(prepared.job.run.log_seconds))
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(_STOP_SECONDS)
            process.kill()
    return all(process.exitcode == 0 for process in processes)


class _Reporter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __call__(self, now: Snapshot, is_last: bool) -> None:
        try:
            self._connection.send(now)
        except OSError:  # The launcher was killed.
            os.kill(os.getpid(), signal.SIGTERM)


def _show_progress(latest: dict[Any, Snapshot], processes: list[Any], display: Display) -> None:
    reporting = set(latest)
    try:
        while running := [process.sentinel for process in processes if process.is_alive()]:
            for ready in reporting.intersection(wait([*reporting, *running], timeout=1)):
                try:
                    latest[ready] = ready.recv()
                except EOFError:
                    reporting.discard(ready)
            display(_combined(list(latest.values())), False)
    finally:
        display(_combined(list(latest.values())), True)


def _combined(ranks: list[Snapshot]) -> Snapshot:
    total = Snapshot(sum(rank.shards for rank in ranks))
    for rank in ranks:
        total.done, total.failed = total.done + rank.done, total.failed + rank.failed
        total.samples += rank.samples
        total.rate += rank.rate if rank.fraction < 1 else 0
        total.fraction += rank.fraction * rank.shards / total.shards
    total.seconds_left = max((rank.seconds_left for rank in ranks if rank.seconds_left is not None), default=None)
    return total
