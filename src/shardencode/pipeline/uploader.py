"""The last stage: a bounded set of open writers, each owned by one thread, and a pool that sends their parts."""

import contextlib
import importlib.metadata
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import shardencode
from shardencode.errors import Error, ShardFailed, UsageError
from shardencode.ledger.commit import ShardFiles, record_failure, write_receipt
from shardencode.ledger.state import failure_path
from shardencode.pipeline.events import EncodeAgain, Encoded, End, ShardRun, StartOver
from shardencode.pipeline.progress import Progress
from shardencode.pipeline.queues import POLL_SECONDS, Budget, Halt, Queue, Stopped, start, wait_for_all
from shardencode.pipeline.rows import NotFinite, Rows
from shardencode.preparation import Prepared
from shardencode.sample import weigh
from shardencode.shard import Shard
from shardencode.sinks.base import form_of, kind_of
from shardencode.storage import WritingPool

if TYPE_CHECKING:
    from shardencode.pipeline.kernels.fused_path import ShardKernels

_Types = dict[str, Any]

_QUEUED_BATCHES = 16
_COMMIT_SECONDS, _ABORT_SECONDS = 2.0, 5.0


class Uploader:
    def __init__(
        self,
        prepared: Prepared,
        halt: Halt,
        progress: Progress,
        about: dict[str, Any],
        on_end: Callable[[ShardRun], None],
    ) -> None:
        """`about` goes into each receipt. `on_end` is called from a writer's thread, for a failed shard too."""
        self._prepared, self._halt, self._progress, self._about, self._on_end = prepared, halt, progress, about, on_end
        job = prepared.job
        self._rows = Rows(job, prepared.manifest)
        self._pool = WritingPool(job.run.writing_threads, job.sink.part_mb << 20, progress.beat)
        self._writers = Budget(halt, job.run.open_writers)
        self._room = Budget(halt, _QUEUED_BATCHES, job.run.queue_mb << 20)
        self._open: dict[threading.Event, ShardFiles] = {}  # By the end of the thread that owns them.
        self.in_doubt: list[Shard] = []  # Encoded, not committed, and to be encoded again.
        self._failed_before = prepared.ledger.numbers("failed") if prepared.ledger else set()

    def begin(self, run: ShardRun, kernels: "ShardKernels") -> None:
        """Blocks while the set of open writers is full."""
        self._writers.take()
        self._queue: Queue[Encoded | StartOver | End] = Queue(self._halt, self._room)
        files = ShardFiles(self._prepared.ledger, run.shard, self._pool, self._about["rank"])
        events = _until_end(self._queue)
        self._open = self._unfinished()
        self._open[start(f"write {run.shard.name}", lambda: self._own(run, files, kernels, events))] = files

    def put(self, event: Encoded | StartOver | End) -> None:
        self._queue.put(event, getattr(event, "nbytes", 0))

    def finish(self) -> None:
        for has_ended in self._open:
            while not has_ended.wait(POLL_SECONDS):
                self._halt.check()
        self._halt.check()

    def close(self) -> None:
        """After a halt, a shard that is fully encoded gets a moment to commit. Other uploads are aborted."""
        wait_for_all(self._open, _COMMIT_SECONDS)
        wait_for_all([start("abort", files.abort_uploads) for files in self._unfinished().values()], _ABORT_SECONDS)
        self._pool.close()

    def _unfinished(self) -> dict[threading.Event, ShardFiles]:
        return {has_ended: files for has_ended, files in self._open.items() if not has_ended.is_set()}

    def _own(
        self, run: ShardRun, files: ShardFiles, kernels: "ShardKernels", events: Iterator[Encoded | StartOver | End]
    ) -> None:
        ledger = self._prepared.ledger
        try:
            try:
                self._write(run, files, kernels, events)
            except EncodeAgain:
                for _ in events:
                    pass
                files.discard()
                self._progress.advance(run, -run.written, 0)
                self.in_doubt.append(run.shard)
                return
            except ShardFailed as failure:
                url = self._prepared.job.source.url(run.shard)
                where = "" if url in str(failure) else f" ({url})"
                run.failure = ShardFailed(f"shard {run.shard.number}{where} failed: {failure}")
                for _ in events:  # They hold room that the other writers need.
                    pass
                self._halt.check()
                with contextlib.suppress(ShardFailed):  # The storage may be the cause.
                    files.give_up()
                    if ledger:
                        record_failure(ledger, run.shard, str(run.failure), **self._about)
            except UsageError:  # Such as a foreign file in the way. What was written up to it goes too.
                files.give_up()
                raise
            self._on_end(run)
        except BaseException as error:
            self._halt.set(None if isinstance(error, Stopped) else error)
            with contextlib.suppress(Error):
                files.stop()
        finally:
            self._writers.give()

    def _write(
        self, run: ShardRun, files: ShardFiles, kernels: "ShardKernels", events: Iterator[Encoded | StartOver | End]
    ) -> None:
        sink, ledger, shard = self._prepared.job.sink, self._prepared.ledger, run.shard
        began = time.time()
        files.start(sink.names_of(shard), self._prepared.receipts.of(shard))
        writer = sink.open(shard, files, self._column_types)
        for event in events:
            if isinstance(event, End) and event.failure:
                raise event.failure
            if isinstance(event, StartOver):
                files.discard()
                writer = sink.open(shard, files, self._column_types)
                self._progress.advance(run, -run.written, 0)
                run.written = 0
                run.field_bytes.clear()
                run.tokens.clear()
                run.other_kinds.clear()
            elif isinstance(event, Encoded):
                run.seconds["encode"] += event.wait()
                try:
                    with run.timing("write"):
                        self._write_batch(run, writer, event)
                except NotFinite as failure:
                    kernels.doubt(failure.encoder, f"encoders.{failure.encoder} was not finite in shard {shard.name}")
                    raise
                self._progress.advance(run, len(event.keys), event.position)
        if run.read != run.written + len(run.skipped):
            raise Error(f"shard {shard.name}: {run.read} samples were read, and not all were written or skipped.")
        run.kernels = kernels.confirm(shard.name)
        with run.timing("write"):
            writer.close()
        with run.timing("commit"):
            stored = files.commit()
        run.stored_bytes = sum(file["size"] for file in stored)
        if not ledger:
            return
        receipt = {"read": run.read, "written": run.written, "skipped": run.skipped, "notes": run.notes}
        receipt |= {"files": stored, "fields": run.forms, "other_kinds": run.other_kinds}
        receipt |= {"field_bytes": run.field_bytes, "started": began, **run.kernels}
        receipt |= {"seconds": {stage: round(seconds, 4) for stage, seconds in dict(run.seconds).items()}}
        write_receipt(
            ledger, shard, receipt | self._about | {"manifest": self._prepared.manifest["created"], **_versions()}
        )
        if shard.number in self._failed_before:
            with contextlib.suppress(ShardFailed):  # The receipt outranks it.
                ledger.delete(failure_path(shard.number))

    def _write_batch(self, run: ShardRun, writer: Any, batch: Encoded) -> None:
        fields = self._prepared.job.fields
        for key, row in self._rows(batch):
            if not run.written:
                run.forms = {field.name: form_of(row[field.name]) for field in fields}
                for field in fields:
                    if field.value in self._rows.lengths:
                        run.forms[field.name]["shape"][0] = -1
            writer.write(key, row)
            run.written += 1
            for name, value in row.items():
                run.field_bytes[name] += weigh(value)
                if (kind := kind_of(value)) != run.forms[name]["kind"]:
                    run.other_kinds.setdefault(name, {})[key] = kind
        for name in self._prepared.job.encoders:
            if f"{name}.states" in batch.outputs and f"{name}.length" in batch.outputs:
                run.tokens[name] += int(batch.outputs[f"{name}.length"].numpy().sum())

    @cached_property
    def _column_types(self) -> _Types:
        """From the first readable shard of the plan, so that all ranks agree, or as finished shards have them."""
        job, plan, receipts = self._prepared.job, self._prepared.plan, self._prepared.receipts
        stated = _from_first_readable(job.source.column_types, [shard for shard in plan if not shard.absent], {})
        if not stated:
            return {}
        finished = [shard for shard in plan if (receipt := receipts.current(shard)) and receipt.written]
        return _from_first_readable(partial(job.sink.column_types, stated), finished, stated)


def _from_first_readable(read: Callable[[Shard], _Types], shards: list[Shard], otherwise: _Types) -> _Types:
    for shard in shards[:8]:
        with contextlib.suppress(ShardFailed):
            return read(shard)
    return otherwise


def _until_end(queue: Queue[Encoded | StartOver | End]) -> Iterator[Encoded | StartOver | End]:
    while not isinstance(event := queue.get(), End):
        yield event
    yield event


@cache
def _versions() -> dict[str, dict[str, str]]:
    packages = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "pillow", "numpy")}
    return {"versions": {"shardencode": shardencode.__version__, **packages}}
