"""Giving a shard's rows to its sink's writer, in the input's order."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np

from shardencode.errors import ShardFailed
from shardencode.media import q8
from shardencode.pipeline.events import Encoded
from shardencode.pipeline.reuse import OldFiles
from shardencode.pipeline.stages.rows import Rows
from shardencode.planning.setup import Setup
from shardencode.sample import weigh
from shardencode.shard import Shard
from shardencode.sinks.base import Columns, Forms, Writer, kind_of
from shardencode.sinks.fields import is_output
from shardencode.sinks.packing import packed_columns, packed_fields

ColumnTypes = dict[str, Any]

_SAMPLES_MEASURED = 32


@dataclass
class Written:
    """What a shard's writer was given."""

    count: int = 0  # Samples.
    batches: int = 0  # How many they were encoded in.
    forms: Forms = field(default_factory=dict)  # Each field's kind, dtype and shape.
    other_kinds: dict[str, dict[str, str]] = field(default_factory=dict)  # By field and key, the exceptions.
    field_bytes: Counter[str] = field(default_factory=Counter)  # By field.
    q8_errors: dict[str, list[np.ndarray]] = field(default_factory=dict)  # By field, of its first samples' vectors.
    row_totals: Counter[str] = field(default_factory=Counter)  # The sum of each output that a `Saving` counts rows by.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # Of encoding and of writing.
    encoder_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # On the device.
    device_wait: float = 0.0  # The seconds for which it waited for the device.

    def add(self, keys: Sequence[str], columns: Columns, stored: Columns, outputs: Collection[str]) -> None:
        """`stored` are the columns as the sink got them, and `outputs` the fields that encoders gave."""
        for name in packed_fields(self.forms):
            for value in columns[name][: max(_SAMPLES_MEASURED - self.count, 0)]:
                self.q8_errors.setdefault(name, []).append(q8.errors(value))
        self.count += len(keys)
        for name, values in columns.items():
            self.field_bytes[name] += sum(map(weigh, stored[name]))
            for key, kind in zip(keys, map(kind_of, values), strict=True):
                if kind != self.forms[name]["kind"]:
                    self.other_kinds.setdefault(name, {})[key] = kind
            if "shape" in self.forms[name] and name in outputs:
                self.forms[name]["shape"] = _common_shape(name, self.forms[name]["shape"], keys, values)


def write_batches(
    setup: Setup,
    batches: Iterable[Encoded],
    old: OldFiles | None,
    writer: Writer,
    on_written: Callable[[int, float], None],
) -> Written:
    """`on_written` is told how many more samples are written, and the position in the shard."""
    written, rows = Written(), Rows(setup.job, setup.manifest)
    # By number, the key and the values of each sample that has overtaken one in another bucket.
    early: dict[int, tuple[Any, ...]] = {}
    outputs = {field.name for field in setup.job.fields if is_output(field.value)}
    row_counts = {
        f"{name}.{saving.row_count}"
        for name, facts in setup.encoders.items()
        for saving in facts.savings.values()
        if saving.row_count
    }
    for batch in batches:
        began, before = time.perf_counter(), written.count
        written.seconds["encode"] += batch.wait()
        written.device_wait += (arrived := time.perf_counter()) - began
        for name, spent in batch.laps().items():
            written.encoder_seconds[name] += spent
        written.batches += 1
        columns = rows(batch, old.read(batch.old_rows) if old and batch.old_rows else None)
        early.update(zip(batch.numbers, zip(batch.keys, *columns.values(), strict=True), strict=True))
        if due := [early.pop(number) for number in takewhile(early.__contains__, count(written.count))]:
            keys, *values = zip(*due, strict=True)
            in_order = dict(zip(columns, values, strict=True))
            written.forms = written.forms or rows.forms(in_order)
            writer.write(keys, stored := packed_columns(in_order, written.forms))
            written.add(keys, in_order, stored, outputs)
        for reference in row_counts & batch.outputs.keys():
            written.row_totals[reference] += int(batch.outputs[reference].numpy().sum())
        written.seconds["write"] += time.perf_counter() - arrived
        on_written(written.count - before, batch.position)
    return written


def _common_shape(name: str, so_far: list[int], keys: Sequence[str], arrays: Sequence[Any]) -> list[int]:
    """With -1 for an axis whose length differs between samples, as an own encoder's may."""
    shapes = [array.shape for array in arrays]
    for shape in dict.fromkeys(shapes):
        if len(shape) != len(so_far):
            raise ShardFailed(
                f"{name} has the shape {shape} for {keys[shapes.index(shape)]}, and {len(so_far)} axes before it.\n"
                "Make the encoder return the same number of axes for every batch."
            )
        so_far = [old if old == new else -1 for old, new in zip(so_far, shape, strict=True)]
    return so_far


def column_types(setup: Setup) -> ColumnTypes:
    """From the first readable shard of the plan, so that all ranks agree, or as finished shards have them."""
    stated = _from_first_readable(setup.input.column_types, [shard for shard in setup.plan if not shard.absent], {})
    if not stated:
        return {}
    finished = [shard for shard in setup.plan if (receipt := setup.receipts.current(shard)) and receipt.written]
    return _from_first_readable(partial(setup.job.sink.column_types, stated), finished, stated)


def _from_first_readable(
    read: Callable[[Shard], ColumnTypes], shards: list[Shard], otherwise: ColumnTypes
) -> ColumnTypes:
    for shard in shards[:8]:
        with contextlib.suppress(ShardFailed):
            return read(shard)
    return otherwise
