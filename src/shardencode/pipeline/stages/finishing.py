"""A thread for each open shard. It owns the shard from its first encoded batch on, and decides how it ends."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from shardencode.errors import ShardFailed
from shardencode.ledger.commit import record_failure
from shardencode.ledger.draft import Draft, DraftFiles, Overtaken
from shardencode.ledger.records import Details
from shardencode.ledger.state import failure_path
from shardencode.pipeline.events import Begin, EncodeAgain, Encoded, End, Repeats
from shardencode.pipeline.outcome import Committed, Totals
from shardencode.pipeline.progress import Progress
from shardencode.pipeline.reuse import NotCopied, log_whole
from shardencode.pipeline.runtime.queues import POLL_SECONDS, Budget, Halt, Queue, Stopped, Waits, start, wait_for_all
from shardencode.pipeline.stages.committing import commit_shard
from shardencode.pipeline.stages.rows import NotFinite
from shardencode.pipeline.stages.writing import ColumnTypes, column_types, write_batches
from shardencode.pipeline.work import Work
from shardencode.shard import Shard
from shardencode.storage import WritingPool

if TYPE_CHECKING:
    from shardencode.pipeline.fused.spot_checks import ShardKernels

log = logging.getLogger(__name__)

_QUEUED_BATCHES = 16
_COMMIT_SECONDS, _ABORT_SECONDS = 2.0, 5.0
_LOOK_SECONDS = 0.25, 30.0  # The least and the most between two looks at whether another rank has won.


class _Inbox:
    """One pass's events: its batches, and then its End."""

    def __init__(self, queue: Queue[Encoded | End]) -> None:
        self._queue = queue
        self._end: End | None = None

    def put(self, event: Encoded | End) -> None:
        self._queue.put(event, getattr(event, "nbytes", 0))

    def batches(self) -> Iterator[Encoded]:
        while self._end is None:
            if isinstance(event := self._queue.get(), End):
                self._end = event
            else:
                yield event

    def end(self) -> End:
        """Batches that are left are passed over. They hold room that other shards need."""
        for _ in self.batches():
            pass
        assert self._end
        return self._end


class Finishers:
    """A bounded set of such threads, and the pool that sends their files' parts."""

    def __init__(
        self, work: Work, halt: Halt, progress: Progress, waits: Waits, repeats: Repeats, totals: Totals, about: Details
    ) -> None:
        """`about` goes into each receipt."""
        self._work, self._setup, self._halt, self._about = work, work.setup, halt, about
        self._progress, self._repeats, self._totals = progress, repeats, totals
        job = work.setup.job
        self._pool = WritingPool(job.run.writing_threads, job.sink.part_mb << 20, progress.beat)
        self._threads = Budget(halt, job.run.open_writers, on_wait=waits.counter("write"))
        self._room = Budget(halt, _QUEUED_BATCHES, job.run.queue_mb << 20, waits.counter("write"))
        self._open: dict[int, tuple[threading.Event, DraftFiles]] = {}  # By shard: its thread's end, and its files.
        self._failed_before = work.setup.ledger.failed()

    def begin(self, begin: Begin, kernels: "ShardKernels | None") -> Callable[[Encoded | End], None]:
        """Blocks while the set is full. The result takes the pass's events."""
        shard = begin.shard
        if earlier := self._open.get(shard.number):  # The passes of a shard have one draft.
            self._wait_for(earlier[0])
        self._threads.take()
        inbox, files = _Inbox(Queue(self._halt, self._room)), DraftFiles(self._setup.ledger, self._pool)
        own = partial(self._own, begin, self._work.draft(shard), files, kernels, inbox)
        self._open = self._unfinished() | {shard.number: (start(f"write {shard.name}", own), files)}
        return inbox.put

    def wait(self) -> None:
        for has_ended, _ in self._open.values():
            self._wait_for(has_ended)
        self._halt.check()

    def close(self) -> None:
        """After a halt, a shard that is fully encoded gets a moment to commit. Other uploads are aborted."""
        wait_for_all([has_ended for has_ended, _ in self._open.values()], _COMMIT_SECONDS)
        with contextlib.suppress(RuntimeError):  # No thread can be started, and the rank is about to say so.
            wait_for_all([start("abort", files.abort) for _, files in self._unfinished().values()], _ABORT_SECONDS)
        self._pool.close()

    def _wait_for(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(POLL_SECONDS):
            self._halt.check()

    def _unfinished(self) -> dict[int, tuple[threading.Event, DraftFiles]]:
        return {number: each for number, each in self._open.items() if not each[0].is_set()}

    def _own(
        self, begin: Begin, draft: Draft, files: DraftFiles, kernels: "ShardKernels | None", inbox: _Inbox
    ) -> None:
        try:
            try:
                committed = self._commit(begin, draft, files, kernels, inbox)
            except (EncodeAgain, Overtaken, ShardFailed) as cause:
                begin.dropped.set()
                truth, failure = _truth_about(cause, draft), inbox.end().failure
                self._halt.check()
                files.start_over()
                # What went wrong with records that were then taken back does not count.
                self._give_up(begin, failure if isinstance(failure, EncodeAgain) else truth)
            else:
                self._work.end(begin.shard, is_done=True)
                self._progress.end(begin, has_failed=False)
                self._totals.add(committed)
        except BaseException as error:
            self._halt.set(None if isinstance(error, Stopped) else error)
            files.abort()
        finally:
            self._threads.give()

    def _commit(
        self, begin: Begin, draft: Draft, files: DraftFiles, kernels: "ShardKernels | None", inbox: _Inbox
    ) -> Committed:
        setup, shard, began = self._setup, begin.shard, time.time()
        least, most = _LOOK_SECONDS
        looked, looked_at = time.monotonic(), 0.0

        def on_written(count: int, position: float) -> None:
            nonlocal looked, looked_at
            self._progress.advance(begin, count, position)
            # Three requests a shard, and more for one that another rank has too.
            seconds, step = time.monotonic() - looked, 0.25 if draft.turn == 1 else 0.05
            if seconds > most or (seconds > least and position - looked_at > step):
                looked, looked_at = time.monotonic(), position
                draft.check()

        draft.begin()
        writer = setup.job.sink.open(shard, files, self._column_types)
        try:
            written = write_batches(setup, inbox.batches(), begin.old, writer, on_written)
        except NotCopied as cause:
            draft.check()  # The likelier cause is that another rank has won.
            log_whole(shard, str(cause))
            raise EncodeAgain from None
        except NotFinite as failure:
            assert kernels
            kernels.doubt(failure.encoder, f"encoders.{failure.encoder} was not finite in shard {shard.name}")
            raise
        if (end := inbox.end()).failure:
            raise end.failure
        about = self._about | cast(Details, (kernels.confirm(shard.name) if kernels else {}) | {"started": began})
        if begin.old and end.tally.copied and "q8_errors" in begin.old.receipt:  # What is packed again loses nothing.
            about["q8_errors"] = begin.old.receipt["q8_errors"]
        closing = time.perf_counter()
        writer.close(end.tally.origins)
        written.seconds["write"] += time.perf_counter() - closing
        receipt = commit_shard(setup, draft, files, end, written, about)
        if shard.number in self._failed_before:
            with contextlib.suppress(ShardFailed):  # The receipt outranks it.
                setup.ledger.delete(failure_path(shard.number))
        return Committed(shard, receipt, end.read.position, written.row_totals)

    def _give_up(self, begin: Begin, cause: Exception) -> None:
        shard = begin.shard
        if isinstance(cause, EncodeAgain):
            self._progress.withdraw(begin)
            self._repeats.add(begin)
        elif isinstance(cause, Overtaken):
            self._work.end(shard)
            self._progress.withdraw(begin)
            self._progress.add(shard, -1)
            log.info("another rank has finished shard %d", shard.number)
        else:
            message = self._failure_text(shard, cause)
            with contextlib.suppress(ShardFailed):  # The storage may be the cause.
                record_failure(self._setup.ledger, shard, message, rank=self._about["rank"])
            self._work.end(shard)
            self._progress.end(begin, has_failed=True)
            self._totals.add_failure(shard, message)

    def _failure_text(self, shard: Shard, cause: Exception) -> str:
        url = self._setup.job.source.url(shard)
        return f"shard {shard.number}{'' if url in str(cause) else f' ({url})'} failed: {cause}"

    @cached_property
    def _column_types(self) -> ColumnTypes:
        return column_types(self._setup)


def _truth_about(cause: Exception, draft: Draft) -> Exception:
    """A winner removes the losers' temporary files, so a failure may only mean that this rank has lost."""
    try:
        if isinstance(cause, ShardFailed):
            draft.check()
    except (Overtaken, ShardFailed) as truth:
        return truth
    return cause
