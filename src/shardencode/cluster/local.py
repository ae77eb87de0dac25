"""One rank for each GPU of this machine, with one progress display."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from shardencode.cluster.ranks import slurm_gave_a_gpu
from shardencode.cluster.split import even_part, working_order
from shardencode.pipeline.progress import Display, Snapshot, terminal_or_log
from shardencode.pipeline.runtime.queues import no_more_processes
from shardencode.pipeline.work import Place
from shardencode.planning.setup import Setup
from shardencode.wording import ending_text

log = logging.getLogger(__name__)

_STOP_SECONDS = 10


def local_devices(device: str) -> list[str]:
    if device not in ("auto", "cuda"):
        return device.split(",")
    from shardencode.pipeline.runtime.device import gpu_count

    return [f"cuda:{index}" for index in range(gpu_count())] or [device]


def run_ranks(setup: Setup, attempt: str, devices: list[str], task: Callable[..., None]) -> None:
    """Each calls `task(job file, shard numbers, whether they are shared, place, display)`, which exits."""
    context, is_shared = multiprocessing.get_context("spawn"), setup.is_exclusive
    pending, count = working_order(setup.pending, len(devices)), len(devices)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes, latest = [], {}
    try:
        for rank, device in enumerate(devices):
            if numbers := even_part(pending, rank, count):
                file = setup.job.file
                file.set(["run", "device"], device)
                place = Place(attempt, rank, count, rank, max(cpus // count, 1), slurm_gave_a_gpu())
                ours, theirs = context.Pipe(duplex=False)
                arguments = (file, pending if is_shared else numbers, is_shared, place, _Reporter(theirs))
                process = context.Process(target=task, args=arguments, name=f"rank {rank} on {device}")
                try:
                    process.start()
                except OSError as error:
                    raise no_more_processes(process.name, error) from None
                processes.append(process)
                theirs.close()
                latest[ours] = Snapshot(len(numbers))
        _show_progress(latest, processes, len(pending), terminal_or_log(setup.job.run.log_seconds))
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(_STOP_SECONDS)
            process.kill()


class _Reporter:
    """A rank's display, which sends its progress to the launcher."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __call__(self, now: Snapshot, is_last: bool) -> None:
        try:
            self._connection.send(now)
        except OSError:  # The launcher was killed.
            os.kill(os.getpid(), signal.SIGTERM)


def _show_progress(latest: dict[Any, Snapshot], processes: list[Any], shards: int, display: Display) -> None:
    reporting, running = set(latest), list(processes)
    try:
        while running:
            for ready in reporting.intersection(wait([*reporting, *(p.sentinel for p in running)], timeout=1)):
                try:
                    latest[ready] = ready.recv()
                except (EOFError, OSError):
                    reporting.discard(ready)
                    last = latest[ready]  # What it has left undone is for the others.
                    latest[ready] = replace(last, shards=last.done + last.failed, fraction=1, seconds_left=None)
            for process in [process for process in running if not process.is_alive()]:
                running.remove(process)
                if process.exitcode:
                    log.warning(
                        "%s %s with %s",
                        process.name,
                        "died" if process.exitcode < 0 else "ended",
                        ending_text(process.exitcode),
                    )
            display(_combined(list(latest.values()), shards), False)
    finally:
        display(_combined(list(latest.values()), shards), True)


def _combined(ranks: list[Snapshot], shards: int) -> Snapshot:
    total = Snapshot(shards)
    for rank in ranks:
        total.done, total.failed = total.done + rank.done, total.failed + rank.failed
        total.samples += rank.samples
        total.rate += rank.rate if rank.fraction < 1 else 0
        total.fraction = min(total.fraction + rank.fraction * rank.shards / shards, 1)
    total.seconds_left = max((rank.seconds_left for rank in ranks if rank.seconds_left is not None), default=None)
    return total
