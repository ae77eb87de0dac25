"""One rank's run over its shards."""

import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from shardencode.errors import Interrupted
from shardencode.ledger.heartbeats import write_heartbeat
from shardencode.ledger.records import Details
from shardencode.media.kinds import KINDS
from shardencode.pipeline.events import Batch, Begin, End, Repeats
from shardencode.pipeline.outcome import Committed, Outcome, Totals
from shardencode.pipeline.progress import Display, Progress, terminal_or_log
from shardencode.pipeline.reuse import Reuse
from shardencode.pipeline.runtime.cpus import usable_cpus
from shardencode.pipeline.runtime.memory import keep_freed_memory
from shardencode.pipeline.runtime.queues import Halt, Stopped, Waits, ahead, no_more_processes
from shardencode.pipeline.stages.filtering import FilterCheck
from shardencode.pipeline.stages.finishing import Finishers
from shardencode.pipeline.stages.reading import read_shards
from shardencode.pipeline.stages.selecting import select_samples
from shardencode.pipeline.watch import Watch
from shardencode.pipeline.work import Work
from shardencode.shard import Shard
from shardencode.wording import count_text

if TYPE_CHECKING:
    from shardencode.pipeline.stages.encoding import Encoding

log = logging.getLogger(__name__)

_MAX_WORKERS = 16
_QUEUED_CHUNKS = 256
_QUEUED_BATCHES = 8
_NEARLY_DONE = 0.9


def run_rank(
    work: Work, display: Display | None = None, on_done: Callable[[Committed], None] = lambda _: None
) -> Outcome:
    """`on_done` is called for each shard that the rank commits."""
    run, progress = work.setup.job.run, Progress(work.shards)
    report = partial(write_heartbeat, work.setup.ledger, work.place.attempt, work.place.rank)
    try:
        watch = Watch(progress, run.stall_seconds, display or terminal_or_log(run.log_seconds), report)
        try:
            outcome = (_run if work.setup.job.fields else _select)(work, progress, on_done)
        except Interrupted:
            watch.end("interrupted")
            raise
        except BaseException as error:
            watch.end("failed", str(error) or type(error).__name__)
            raise
    except RuntimeError as error:
        if "can't start new thread" not in str(error):  # Python has no class for it.
            raise
        raise no_more_processes("a thread", error) from None
    all_bad = outcome.skipped and not (outcome.written or outcome.filtered)
    watch.end("failed" if outcome.failed or all_bad else "done", patience=10)
    return outcome


def _run(work: Work, progress: Progress, on_done: Callable[[Committed], None]) -> Outcome:
    """Load the encoders, and join the stages."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors get huge pages, and so far fewer page faults.
    import torch

    from shardencode.pipeline.runtime.workers import SLOTS_A_WORKER, Workers
    from shardencode.pipeline.stages.batching import collect_batches, submit_chunks
    from shardencode.pipeline.stages.empty_prompt import store_empty_prompt
    from shardencode.pipeline.stages.encoding import open_encoding
    from shardencode.pipeline.stages.preparing import Preparer

    setup, job, place = work.setup, work.setup.job, work.place
    torch.set_num_threads(job.run.threads or min(torch.get_num_threads(), usable_cpus()))
    encode = open_encoding(setup, place.local_rank, place.was_given_gpu, progress.beat)
    device, room = encode.device, job.run.queue_mb << 20
    outcome = Outcome(device=device.name, workers=_worker_count(work, device.torch.type))
    log.info("encoding %s on %s", count_text(len(work.shards), "shard"), device.name)
    about: Details = {"rank": f"{place.attempt}.{place.rank}", "device": device.name, "workers": outcome.workers}
    about["precision"] = {name: facts.precision_on(device.torch.type) for name, facts in setup.encoders.items()}
    halt, waits, repeats, filter_check = Halt(), Waits(), Repeats(), FilterCheck(setup)
    reuse = Reuse(setup, about["precision"])
    keep_freed_memory()

    def feed(shards: Iterable[Shard]) -> set[int]:
        read = read_shards(job, setup.input, shards, repeats, reuse)
        chunks = ahead("read", read, halt, _QUEUED_CHUNKS, room, waits.counter("read"))
        tickets = ahead("submit", submit_chunks(chunks, workers), halt, outcome.workers * SLOTS_A_WORKER + 2)
        collected = collect_batches(tickets, job.run, device, filter_check, progress.beat)
        batches = ahead("batch", collected, halt, _QUEUED_BATCHES, room, waits.counter("prepare"))
        return _encode_batches(batches, work, encode, finishers, waits)

    with ExitStack() as stack:
        if not gc.get_freeze_count():  # Or each full collection would walk through torch, with the GIL in hand.
            gc.freeze()
            stack.callback(gc.unfreeze)
        totals = Totals(work, outcome, on_done)
        finishers = stack.enter_context(closing(Finishers(work, halt, progress, waits, repeats, totals, about)))
        prepare, has_clips = Preparer(setup, encode.encoders).chunk, KINDS[job.source.kind].has_frames
        workers = stack.enter_context(closing(Workers(prepare, outcome.workers, halt, has_large_results=has_clips)))
        store_empty_prompt(setup, encode)
        outcome.seconds = _feed_all(feed, work, progress, finishers, repeats, halt)
    outcome.device_bytes = device.peak_bytes()
    if progress.first_batch and outcome.written > progress.first_batch[1]:
        first, count = progress.first_batch
        outcome.steady_rate = (outcome.written - count) / (progress.last_batch - first)
    return outcome


def _select(work: Work, progress: Progress, on_done: Callable[[Committed], None]) -> Outcome:
    setup, place, outcome, halt, repeats = work.setup, work.place, Outcome(device="cpu"), Halt(), Repeats()
    about: Details = {"rank": f"{place.attempt}.{place.rank}", "device": "cpu"}
    totals, filter_check = Totals(work, outcome, on_done), FilterCheck(setup)

    def feed(shards: Iterable[Shard]) -> set[int]:
        chunks = read_shards(setup.job, setup.input, shards, repeats)
        return select_samples(chunks, work, finishers, filter_check, progress.beat)

    with closing(Finishers(work, halt, progress, Waits(), repeats, totals, about)) as finishers:
        outcome.seconds = _feed_all(feed, work, progress, finishers, repeats, halt)
    return outcome


def _feed_all(
    feed: Callable[[Iterable[Shard]], set[int]],
    work: Work,
    progress: Progress,
    finishers: Finishers,
    repeats: Repeats,
    halt: Halt,
) -> float:
    """Every shard that the rank can get. `feed` tells which were its own. This returns the seconds that it took."""

    def finish() -> None:
        finishers.wait()
        while repeats:
            feed([])
            finishers.wait()

    progress.started = started = time.monotonic()
    try:
        begun = feed(work.own())
        for shard in work.shards:
            if shard.number not in begun:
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
    except Stopped:
        assert halt.cause
        raise halt.cause from None
    return time.monotonic() - started


def _encode_batches(
    events: Iterable[Begin | Batch | End], work: Work, encode: "Encoding", finishers: Finishers, waits: Waits
) -> set[int]:
    """The main thread's stage. It returns the numbers of the shards that turned out to be this rank's."""
    begun, is_filling = set[int](), True
    for event in events:
        if is_filling and isinstance(event, Batch):  # The wait for the first batch says nothing about the limit.
            is_filling = False
            waits.take()
        if isinstance(event, Begin):
            begin = event
            if is_ours := work.may_begin(begin.shard):
                begun.add(begin.shard.number)
                hand_on = finishers.begin(begin, encode.begin_shard())
            else:
                begin.dropped.set()
        elif not is_ours:
            continue
        elif isinstance(event, End):
            encode.end_shard()
            hand_on(replace(event, waits=waits.take()))
        elif not begin.dropped.is_set():
            encoded, position = encode(event), event.position
            del event
            while encoded:
                hand_on(encoded.pop(0))
            if position > _NEARLY_DONE:
                work.nearly_done()
    return begun


def _worker_count(work: Work, device_type: str) -> int:
    if (asked := work.setup.job.run.workers) is not None:
        return asked
    if sys.platform != "linux":  # Elsewhere a fork is not safe.
        return 0
    cpus = min(usable_cpus(), work.place.cpus or sys.maxsize)
    return max(min(cpus if device_type == "cpu" else cpus - 2, _MAX_WORKERS), 1)
