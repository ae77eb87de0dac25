"""One rank for each GPU of this machine, with one progress display."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from shardencode.cluster.attempt import lead
from shardencode.cluster.conclusion import conclude
from shardencode.cluster.roles import local_roles
from shardencode.cluster.split import even_part
from shardencode.job import Job
from shardencode.ledger.plan import Range
from shardencode.pipeline.progress import Display, Snapshot, terminal_or_log
from shardencode.pipeline.runtime.queues import no_more_processes
from shardencode.planning.setup import Setup
from shardencode.wording import ending_text

log = logging.getLogger(__name__)

_STOP_SECONDS = 10


def local_devices(job: Job) -> list[str]:
    device = job.run.device if job.needs_gpu or "," in job.run.device else "cpu"
    if device not in ("auto", "cuda"):
        return device.split(",")
    from shardencode.pipeline.runtime.device import gpu_count

    return [f"cuda:{index}" for index in range(gpu_count())] or [device]


def run_ranks(job: Job, asked: Range, devices: list[str], task: Callable[..., None]) -> Setup:
    """Each process calls `task(job file, asked, role, display)`, which exits. This raises unless all is done."""
    context, roles = multiprocessing.get_context("spawn"), local_roles(len(devices))
    setup, published = lead(job, asked, roles[0])
    pending, processes, latest = published["pending"], [], {}
    try:
        for rank, (device, role) in enumerate(zip(devices, roles, strict=True)):
            if numbers := even_part(pending, rank, len(devices)):
                file = job.file
                file.set(["run", "device"], device)
                ours, theirs = context.Pipe(duplex=False)
                arguments = (file, asked, role, _Reporter(theirs))
                process = context.Process(target=task, args=arguments, name=f"rank {rank} on {device}")
                try:
                    process.start()
                except OSError as error:
                    raise no_more_processes(process.name, error) from None
                processes.append(process)
                theirs.close()
                latest[ours] = Snapshot(len(numbers))
        _show_progress(latest, processes, len(pending), terminal_or_log(job.run.log_seconds))
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(_STOP_SECONDS)
            process.kill()
    conclude(setup.ledger, roles[0].place.attempt, pending, "See the errors above; launching again resumes.")
    return setup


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
