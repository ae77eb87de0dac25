"""One rank's run over its shards."""

import logging
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from shardencode.errors import Error, Interrupted
from shardencode.ledger.heartbeats import write_heartbeat
from shardencode.ledger.records import Details
from shardencode.pipeline.events import Batch, Begin, End, ShardRun
from shardencode.pipeline.progress import Display, Progress, terminal_or_log
from shardencode.pipeline.runtime.memory import keep_freed_memory
from shardencode.pipeline.runtime.queues import Halt, Stopped, Waits, ahead, no_more_processes
from shardencode.pipeline.stages.filtering import Lookout
from shardencode.pipeline.stages.reading import read_shards
from shardencode.pipeline.stages.uploader import Uploader
from shardencode.pipeline.watch import Watch
from shardencode.pipeline.work import Work
from shardencode.sample import reasons
from shardencode.shard import Shard
from shardencode.wording import count_text

if TYPE_CHECKING:
    from shardencode.pipeline.runtime.workers import Workers
    from shardencode.pipeline.stages.encoding import Encoding

log = logging.getLogger(__name__)

_MAX_WORKERS = 16
_QUEUED_CHUNKS = 256
_QUEUED_BATCHES = 8
_NEARLY_DONE = 0.9


@dataclass
class Outcome:
    """Totals over the shards that this rank has finished."""

    done: int = 0  # Shards.
    taken_over: int = 0  # Of those, the ones from other ranks' parts.
    failed: list[str] = field(default_factory=list)  # The names of the shards that it could not finish.
    written: int = 0  # Samples.
    skipped: Counter[str] = field(default_factory=Counter)  # Samples, by reason.
    filtered: Counter[str] = field(default_factory=Counter)  # Samples, by filter.
    example_skip: tuple[str, str] | None = None  # The first one's key and full reason.
    notes: Counter[str] = field(default_factory=Counter)  # What was odd, and kept.
    stored_bytes: int = 0  # Of the shards' files.
    seconds: float = 0.0  # From the first read to the last commit.
    steady_rate: float | None = None  # Samples a second after the first batch.
    device: str = ""  # Its name.
    workers: int = 0  # How many processes prepared samples.


def run_rank(
    work: Work, display: Display | None = None, on_done: Callable[[ShardRun], None] = lambda _: None
) -> Outcome:
    """`on_done` is called for each shard that the rank commits."""
    try:
        return _Rank(work, on_done).run(display or terminal_or_log(work.setup.job.run.log_seconds))
    except RuntimeError as error:
        if "can't start new thread" not in str(error):  # Python has no class for it.
            raise
        raise no_more_processes("a thread", error) from None


class _Rank:
    """Sets up the stages, feeds them shards, and counts what comes out."""

    def __init__(self, work: Work, on_done: Callable[[ShardRun], None]) -> None:
        self._on_done, self._waits = on_done, Waits()
        self._work, setup, shards = work, work.setup, work.shards
        self._setup, self._job, self._place = setup, setup.job, work.place
        self._unbegun = {shard.number: shard for shard in shards}
        self._halt, self._outcome = Halt(), Outcome()
        self._progress, self._lookout = Progress(shards), Lookout(setup)
        self._order = {shard.number: at for at, shard in enumerate(shards)}
        self._failed_at: set[int] = set()
        self._lock = threading.Lock()

    def run(self, display: Display) -> Outcome:
        ledger, place, outcome = self._setup.ledger, self._place, self._outcome
        report = partial(write_heartbeat, ledger, place.attempt, place.rank)
        watch = Watch(self._progress, self._job.run.stall_seconds, display, report)
        try:
            self._encode_all()
        except Interrupted:
            watch.end("interrupted")
            raise
        except BaseException as error:
            watch.end("failed", str(error) or type(error).__name__)
            raise
        all_bad = outcome.skipped and not (outcome.written or outcome.filtered)
        watch.end("failed" if outcome.failed or all_bad else "done", patience=10)
        return outcome

    def _encode_all(self) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        import torch

        from shardencode.pipeline.runtime.workers import Workers
        from shardencode.pipeline.stages.empty_prompt import store_empty_prompt
        from shardencode.pipeline.stages.encoding import open_encoding
        from shardencode.pipeline.stages.preparing import Preparer

        job, halt, progress, place, outcome = self._job, self._halt, self._progress, self._place, self._outcome
        if job.run.threads:
            torch.set_num_threads(job.run.threads)
        encode = open_encoding(self._setup, place.local_rank, place.was_given_gpu, progress.beat)
        device = encode.device
        outcome.device, outcome.workers = device.name, self._worker_count(device.torch.type)
        log.info("encoding %s on %s", count_text(len(self._work.shards), "shard"), device.name)

        about: Details = {"rank": f"{place.attempt}.{place.rank}", "device": device.name, "workers": outcome.workers}
        about["precision"] = {
            name: facts.precision_on(device.torch.type) for name, facts in self._setup.encoders.items()
        }
        uploader = Uploader(self._work, halt, progress, self._waits, about, self._on_end)
        keep_freed_memory()
        workers = Workers(Preparer(self._setup, encode.encoders).chunk, outcome.workers, halt)
        try:
            store_empty_prompt(self._setup, encode)
            progress.started = started = time.monotonic()
            self._encode_work(workers, encode, uploader)
        except Stopped:
            assert halt.cause
            raise halt.cause from None
        finally:
            halt.set()
            workers.close()
            uploader.close()
        outcome.seconds = time.monotonic() - started
        if progress.first_batch and outcome.written > progress.first_batch[1]:
            first, count = progress.first_batch
            outcome.steady_rate = (outcome.written - count) / (progress.last_batch - first)

    def _encode_work(self, workers: "Workers", encode: "Encoding", uploader: Uploader) -> None:
        work, progress = self._work, self._progress

        def feed(shards: Iterable[Shard]) -> None:
            self._encode_shards(shards, workers, encode, uploader)

        def finish() -> None:
            uploader.finish()
            # The rank is on the plain path by now, so these cannot come into doubt again.
            again, uploader.in_doubt = uploader.in_doubt, []
            if again:
                feed(again)
                uploader.finish()

        feed(work.own())
        for shard in self._unbegun.values():
            progress.add(shard, -1)
        while taken := work.take_unstarted():
            progress.add(taken)
            feed([taken])
        finish()
        # One at a time, so that a shard that crashes the rank is not charged to another.
        while taken := work.take_overdue(progress.beat):
            progress.add(taken)
            feed([taken])
            finish()

    def _encode_shards(
        self, shards: Iterable[Shard], workers: "Workers", encode: "Encoding", uploader: Uploader
    ) -> None:
        from shardencode.pipeline.runtime.workers import SLOTS_A_WORKER
        from shardencode.pipeline.stages.batching import collect_batches, submit_chunks

        job, halt, waits, room = self._job, self._halt, self._waits, self._job.run.queue_mb << 20
        is_filling = True
        chunks = ahead(
            "read", read_shards(job, self._setup.input, shards), halt, _QUEUED_CHUNKS, room, waits.counter("read")
        )
        tickets = ahead("submit", submit_chunks(chunks, workers), halt, self._outcome.workers * SLOTS_A_WORKER + 2)
        batches = collect_batches(tickets, job.run, encode.device, self._lookout, self._progress.beat)
        for event in ahead("batch", batches, halt, _QUEUED_BATCHES, room, waits.counter("prepare")):
            if is_filling and isinstance(event, Batch):  # The wait for the first batch says nothing about the limit.
                is_filling = False
                waits.take()
            if isinstance(event, Begin):
                run = event.run
                if is_ours := self._work.may_begin(run.shard):
                    self._unbegun.pop(run.shard.number, None)
                    uploader.begin(run, encode.begin_shard())
                else:
                    run.is_overtaken = True
            elif not is_ours:
                continue
            elif isinstance(event, End):
                encode.end_shard()
                run.waits.update(waits.take())
                uploader.put(event)
            elif not run.is_void:
                encoded, position = encode(event), event.position
                del event
                while encoded:
                    uploader.put(encoded.pop(0))
                if position > _NEARLY_DONE:
                    self._work.nearly_done()

    def _worker_count(self, device_type: str) -> int:
        if self._job.run.workers is not None:
            return self._job.run.workers
        if sys.platform != "linux":  # Elsewhere a fork is not safe.
            return 0
        cpus = len(os.sched_getaffinity(0))
        cpus = min(cpus, self._place.cpus or cpus)
        return max(min(cpus if device_type == "cpu" else cpus - 2, _MAX_WORKERS), 1)

    def _note_failure(self, shard: Shard) -> int:
        """How many neighbours have now failed in a row. Shards may end out of order."""
        first = last = self._order.get(shard.number, len(self._order) + self._outcome.done + len(self._outcome.failed))
        self._failed_at.add(first)
        while first - 1 in self._failed_at:
            first -= 1
        while last + 1 in self._failed_at:
            last += 1
        return last - first + 1

    def _on_end(self, run: ShardRun) -> None:
        self._progress.end(run)
        if run.is_overtaken:
            self._progress.add(run.shard, -1)
            log.info("another rank has finished shard %d", run.shard.number)
            return
        outcome, limit = self._outcome, self._job.run.max_failed_in_row
        with self._lock:
            if run.failure:
                log.error("%s", run.failure)
                outcome.failed.append(run.shard.name)
                if self._note_failure(run.shard) >= limit:
                    raise Error(
                        f"{limit} shards in a row failed, so this rank stops. The limit is run.max_failed_in_row."
                    )
                return
            outcome.done += 1
            outcome.taken_over += run.shard.number not in self._order
            outcome.written += run.written
            outcome.skipped += reasons(run.skipped)
            outcome.filtered += reasons(run.filtered)
            outcome.example_skip = outcome.example_skip or next(iter(run.skipped), None)
            outcome.notes += run.notes
            outcome.stored_bytes += run.stored_bytes
            self._on_done(run)
