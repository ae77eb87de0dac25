"""Giving a shard's rows to its sink's writer, in the input's order."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardencode.errors import ShardFailed
from shardencode.pipeline.events import Encoded
from shardencode.pipeline.stages.rows import Rows
from shardencode.planning.setup import Setup
from shardencode.sample import weigh
from shardencode.shard import Shard
from shardencode.sinks.base import Forms, Row, Writer, kind_of

ColumnTypes = dict[str, Any]


@dataclass
class Written:
    """What a shard's writer was given."""

    count: int = 0  # Samples.
    batches: int = 0  # How many they were encoded in.
    forms: Forms = field(default_factory=dict)  # Each field's kind, dtype and shape.
    other_kinds: dict[str, dict[str, str]] = field(default_factory=dict)  # By field and key, the exceptions.
    field_bytes: Counter[str] = field(default_factory=Counter)  # By field.
    row_totals: Counter[str] = field(default_factory=Counter)  # The sum of each output that a `Saving` counts rows by.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # Of encoding and of writing.
    encoder_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # On the device.
    device_wait: float = 0.0  # The seconds for which it waited for the device.


def write_batches(
    setup: Setup, batches: Iterable[Encoded], writer: Writer, on_written: Callable[[int, float], None]
) -> Written:
    """`on_written` is told how many more samples are written, and the position in the shard."""
    written, rows = Written(), Rows(setup.job, setup.manifest)
    early: dict[int, tuple[str, Row]] = {}  # By number, the samples that have overtaken one in another bucket.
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
        early.update(zip(batch.numbers, rows(batch), strict=True))
        while written.count in early:
            key, row = early.pop(written.count)
            written.forms = written.forms or rows.forms(row)
            writer.write(key, row)
            written.count += 1
            for name, value in row.items():
                written.field_bytes[name] += weigh(value)
                if (kind := kind_of(value)) != written.forms[name]["kind"]:
                    written.other_kinds.setdefault(name, {})[key] = kind
        for reference in row_counts & batch.outputs.keys():
            written.row_totals[reference] += int(batch.outputs[reference].numpy().sum())
        written.seconds["write"] += time.perf_counter() - arrived
        on_written(written.count - before, batch.position)
    return written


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
