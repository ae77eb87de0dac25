"""The last stage: a bounded set of open writers, each owned by one thread, and a pool that sends their parts."""

import contextlib
import importlib.metadata
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import shardencode
from shardencode.errors import Error, ShardFailed
from shardencode.ledger.commit import record_failure
from shardencode.ledger.draft import Draft, DraftFiles, Overtaken
from shardencode.ledger.records import Accounts, Details, Receipt, build_receipt
from shardencode.ledger.state import accounts_path, encoded, failure_path
from shardencode.pipeline.events import EncodeAgain, Encoded, End, ShardRun, StartOver
from shardencode.pipeline.progress import Progress
from shardencode.pipeline.runtime.queues import POLL_SECONDS, Budget, Halt, Queue, Stopped, Waits, start, wait_for_all
from shardencode.pipeline.stages.rows import NotFinite, Rows
from shardencode.pipeline.work import Work
from shardencode.sample import reasons, weigh
from shardencode.shard import Shard
from shardencode.sinks.base import Row, kind_of
from shardencode.sources.join.tables import NO_ROW
from shardencode.storage import StoredFile, WritingPool

if TYPE_CHECKING:
    from shardencode.pipeline.fused.spot_checks import ShardKernels

_Types = dict[str, Any]
_Events = Iterator[Encoded | End]

_QUEUED_BATCHES = 16
_COMMIT_SECONDS, _ABORT_SECONDS = 2.0, 5.0
_LOOK_SECONDS = 0.25, 30.0  # The least and the most between two looks at whether another rank has won.


class Uploader:
    """Takes each shard from its first encoded batch to its commit."""

    def __init__(
        self,
        work: Work,
        halt: Halt,
        progress: Progress,
        waits: Waits,
        about: Details,
        on_end: Callable[[ShardRun], None],
    ) -> None:
        """`about` goes into each receipt. `on_end` is called from a writer's thread, for a failed shard too."""
        self._work, setup = work, work.setup
        self._setup, self._halt, self._progress, self._about, self._on_end = setup, halt, progress, about, on_end
        job = setup.job
        self._rows = Rows(job, setup.manifest)
        self._row_counts = {
            f"{name}.{saving.row_count}"
            for name, facts in setup.encoders.items()
            for saving in facts.savings.values()
            if saving.row_count
        }
        self._pool = WritingPool(job.run.writing_threads, job.sink.part_mb << 20, progress.beat)
        self._writers = Budget(halt, job.run.open_writers, on_wait=waits.counter("write"))
        self._room = Budget(halt, _QUEUED_BATCHES, job.run.queue_mb << 20, waits.counter("write"))
        self._open: dict[threading.Event, DraftFiles] = {}  # By the end of the thread that owns them.
        self.in_doubt: list[Shard] = []  # Encoded, not committed, and to be encoded again.
        self._latest: ShardRun | None = None
        self._failed_before = setup.ledger.failed()

    def begin(self, run: ShardRun, kernels: "ShardKernels") -> None:
        """Blocks while the set of open writers is full."""
        if self._latest and self._latest.starts_over:  # Its draft is this run's too.
            self.finish()
        self._latest = run
        self._writers.take()
        self._queue: Queue[Encoded | End] = Queue(self._halt, self._room)
        files, draft = DraftFiles(self._setup.ledger, self._pool), self._work.draft(run.shard)
        events = _until_end(self._queue)
        self._open = self._unfinished()
        self._open[start(f"write {run.shard.name}", lambda: self._own(run, draft, files, kernels, events))] = files

    def put(self, event: Encoded | End) -> None:
        self._queue.put(event, getattr(event, "nbytes", 0))

    def finish(self) -> None:
        for has_ended in self._open:
            while not has_ended.wait(POLL_SECONDS):
                self._halt.check()
        self._halt.check()

    def close(self) -> None:
        """After a halt, a shard that is fully encoded gets a moment to commit. Other uploads are aborted."""
        wait_for_all(self._open, _COMMIT_SECONDS)
        with contextlib.suppress(RuntimeError):  # No thread can be started, and the rank is about to say so.
            wait_for_all([start("abort", files.abort) for files in self._unfinished().values()], _ABORT_SECONDS)
        self._pool.close()

    def _unfinished(self) -> dict[threading.Event, DraftFiles]:
        return {has_ended: files for has_ended, files in self._open.items() if not has_ended.is_set()}

    def _own(self, run: ShardRun, draft: Draft, files: DraftFiles, kernels: "ShardKernels", events: _Events) -> None:
        try:
            try:
                self._write(run, draft, files, kernels, events)
            except (EncodeAgain, Overtaken, ShardFailed, StartOver) as cause:
                self._note(run, draft, cause)
                for _ in events:  # They hold room that the other writers need.
                    pass
                self._halt.check()
                files.start_over()
                if run.starts_over or not run.is_void:
                    self._progress.withdraw(run)
                    self.in_doubt += [] if run.starts_over else [run.shard]
                    return
                if run.failure:
                    with contextlib.suppress(ShardFailed):  # The storage may be the cause.
                        record_failure(self._setup.ledger, run.shard, str(run.failure), rank=self._about["rank"])
            self._work.end(run.shard, is_done=not run.is_void)
            self._on_end(run)
        except BaseException as error:
            self._halt.set(None if isinstance(error, Stopped) else error)
            files.abort()
        finally:
            self._writers.give()

    def _note(self, run: ShardRun, draft: Draft, cause: Exception) -> None:
        """A winner removes the losers' temporary files, so a failure may only mean that this rank has lost."""
        try:
            if isinstance(cause, ShardFailed):
                draft.check()
        except (Overtaken, ShardFailed) as truth:
            cause = truth
        run.is_overtaken = isinstance(cause, Overtaken)
        if isinstance(cause, ShardFailed):
            url = self._setup.job.source.url(run.shard)
            where = "" if url in str(cause) else f" ({url})"
            run.failure = ShardFailed(f"shard {run.shard.number}{where} failed: {cause}")

    def _write(self, run: ShardRun, draft: Draft, files: DraftFiles, kernels: "ShardKernels", events: _Events) -> None:
        sink, shard = self._setup.job.sink, run.shard
        began = time.time()
        draft.begin()
        writer = sink.open(shard, files, self._column_types)
        early: dict[int, tuple[str, Row]] = {}
        looked, looked_at = time.monotonic(), 0.0
        for event in events:
            if isinstance(event, End) and event.failure:
                raise event.failure
            if isinstance(event, Encoded):
                before = run.written
                self._wait_for(event, run)
                try:
                    with run.timing("write"):
                        self._write_batch(run, writer, event, early)
                except NotFinite as failure:
                    kernels.doubt(failure.encoder, f"encoders.{failure.encoder} was not finite in shard {shard.name}")
                    raise
                self._progress.advance(run, run.written - before, event.position)
                if _is_time_to_look(time.monotonic() - looked, event.position - looked_at, draft.turn):
                    looked, looked_at = time.monotonic(), event.position
                    draft.check()
        if run.read != run.written + len(run.skipped) + len(run.filtered):
            raise Error(f"shard {shard.name}: {run.read} samples were read, and not all are accounted for.")
        run.kernels = kernels.confirm(shard.name)
        with run.timing("write"):
            writer.close()
        run.stored_bytes = sum(file["size"] for file in self._commit(run, draft, files, began)["files"])

    def _wait_for(self, batch: Encoded, run: ShardRun) -> None:
        began = time.perf_counter()
        seconds = batch.wait()
        run.waits["device"] += time.perf_counter() - began
        run.seconds["encode"] += seconds
        for name, spent in batch.laps().items():
            run.encoder_seconds[name] += spent

    def _commit(self, run: ShardRun, draft: Draft, files: DraftFiles, began: float) -> Receipt:
        setup, closed = self._setup, time.perf_counter()
        if (
            not run.written
            and not self._is_rejected(run)
            and any(old.written for old in draft.begin().receipts)
            and not setup.job.source.allow_missing
        ):
            raise ShardFailed(
                "none of its samples is left, and those that it had are stored.\n"
                "Restore its input or table or, to erase them, --set input.allow_missing=true."
            )

        def receipt_for(stored: list[StoredFile]) -> Receipt:
            run.seconds["commit"] += time.perf_counter() - closed
            details: Details = {
                "other_kinds": run.other_kinds,
                "field_bytes": run.field_bytes,
                "started": began,
                "seconds": _rounded(run.seconds),
                "encoder_seconds": _rounded(run.encoder_seconds),
                "waits": _rounded(run.waits),
                "versions": _versions(),
            }
            if run.buckets:
                details |= {"batches": run.batches, "buckets": dict(run.buckets), "cropped": _rounded(run.cropped)}
            return build_receipt(
                run.shard,
                setup.manifest,
                written=run.written,
                skipped=run.skipped,
                notes=run.notes,
                files=stored,
                fields=run.forms,
                checksum=run.checksum.hexdigest(),
                filtered=reasons(run.filtered),
                joined=run.joined.checksums(),
                details=details | cast(Details, run.kernels) | self._about,
            )

        if accounts := self._accounts(run):
            files.put(setup.ledger.file(accounts_path(run.shard.number)), partial(encoded, accounts))
        receipt = draft.commit(files, receipt_for)
        if run.shard.number in self._failed_before:
            with contextlib.suppress(ShardFailed):  # The receipt outranks it.
                setup.ledger.delete(failure_path(run.shard.number))
        return receipt

    def _is_rejected(self, run: ShardRun) -> bool:
        """All its samples are there, with their rows, and the job's own filters leave them out."""
        counts = reasons(run.filtered)
        return 0 < run.read == sum(counts[each.name] for each in self._setup.job.filters) and not run.notes[NO_ROW]

    def _accounts(self, run: ShardRun) -> Accounts:
        accounts = Accounts(filtered=run.filtered) if run.filtered else Accounts()
        if self._setup.input.base and run.lacking:
            accounts["lacking"] = run.lacking
        if self._setup.input.join:
            accounts["joined"] = run.joined.keys
        return accounts

    def _write_batch(self, run: ShardRun, writer: Any, batch: Encoded, early: dict[int, tuple[str, Row]]) -> None:
        """`early` holds the samples, by number, that have overtaken one in another bucket."""
        run.batches += 1
        early.update(zip(batch.numbers, self._rows(batch), strict=True))
        while run.written in early:
            key, row = early.pop(run.written)
            if not run.written:
                run.forms = self._rows.forms(row)
            writer.write(key, row)
            run.written += 1
            for name, value in row.items():
                run.field_bytes[name] += weigh(value)
                if (kind := kind_of(value)) != run.forms[name]["kind"]:
                    run.other_kinds.setdefault(name, {})[key] = kind
        for reference in self._row_counts & batch.outputs.keys():
            run.row_totals[reference] += int(batch.outputs[reference].numpy().sum())

    @cached_property
    def _column_types(self) -> _Types:
        """From the first readable shard of the plan, so that all ranks agree, or as finished shards have them."""
        job, plan, receipts = self._setup.job, self._setup.plan, self._setup.receipts
        stated = _from_first_readable(self._setup.input.column_types, [shard for shard in plan if not shard.absent], {})
        if not stated:
            return {}
        finished = [shard for shard in plan if (receipt := receipts.current(shard)) and receipt.written]
        return _from_first_readable(partial(job.sink.column_types, stated), finished, stated)


def _rounded(seconds: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in dict(seconds).items()}


def _is_time_to_look(seconds: float, progress: float, turn: int) -> bool:
    """Three requests a shard, and more for a repeat, which is likely to lose."""
    least, most = _LOOK_SECONDS
    return seconds > most or (seconds > least and progress > (0.25 if turn == 1 else 0.05))


def _from_first_readable(read: Callable[[Shard], _Types], shards: list[Shard], otherwise: _Types) -> _Types:
    for shard in shards[:8]:
        with contextlib.suppress(ShardFailed):
            return read(shard)
    return otherwise


def _until_end(queue: Queue[Encoded | End]) -> _Events:
    while not isinstance(event := queue.get(), End):
        yield event
    yield event


@cache
def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "pillow", "numpy")}
    return {"shardencode": shardencode.__version__, **packages}
