"""What a worker does with a chunk: decode each sample once, for the encoders whose values cannot be copied."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from shardencode.encoders.contract import LoadedEncoder
from shardencode.errors import BadSample, Error, Filtered, MissingField, ShardFailed, Unused, encoder_bug
from shardencode.media.kinds import KINDS
from shardencode.pipeline.origins import Origins, Producers
from shardencode.pipeline.stages.filtering import FieldsSeen, apply_filters
from shardencode.planning.setup import Setup
from shardencode.reasons import Obstacle
from shardencode.sample import Record, Sample, passed_through, weigh
from shardencode.sources.join.tables import NO_ROW, JoinedRecord

Column = tuple[str, str | None]  # An encoder, and the name that its `prepare` gave.
Layout = str  # Samples may share a batch if theirs are equal. Text is the cheapest to send and to look up.

_LAYOUTS_KEPT = 1000


class SameAs(msgspec.Struct):
    """In place of pixels that an earlier encoder was given too. They are stored, and copied to the device, once."""

    column: Column  # The earlier encoder's.


class Bucketed(NamedTuple):
    """Where a sample's view went."""

    encoder: str  # Its name.
    shape: tuple[int, ...]  # The bucket.
    cropped: float  # The share of the original that is cut away.


class Ready(msgspec.Struct):
    """A sample that every encoder has prepared. The rank unpickles a Struct much faster than a dataclass."""

    key: str  # The record's.
    position: float  # The record's.
    inputs: dict[Column, Any]  # What `prepare` returned.
    values: dict[str, Any]  # The input's fields that are to be stored.
    notes: Counter[str] | None  # What was odd about it.
    nbytes: int  # Of `values`. It is counted here, where there is a process for each core.
    buckets: tuple[Bucketed, ...] = ()  # For each encoder that has buckets.
    layout: Layout = ""  # The shapes and types of `inputs`.
    amounts: dict[str, float] | None = None  # As `Fields.amounts`.
    origins: bytes = b""  # Its line in the index.
    old_rows: dict[str, int] | None = None  # For each producer that is not to run, the row to copy from.


@dataclass(slots=True)
class Skipped:
    """A bad sample, or one that is left out on purpose."""

    key: str  # The record's.
    reason: str  # Skips are counted by the part before its colon.
    is_filtered: bool = False  # It is not bad.
    obstacle: Obstacle | None = None  # The cause, if that lies outside the data.
    amounts: dict[str, float] | None = None  # As `Fields.amounts`.


@dataclass(slots=True)
class PreparedChunk:
    """What a worker returns."""

    samples: list[Ready | Skipped]  # One for each record.
    seconds: float  # That it took.
    failure: ShardFailed | None = None  # In place of the samples, if the fault is not theirs.
    seen: FieldsSeen = field(default_factory=FieldsSeen)  # By the filters.


class Preparer:
    """Made in the rank, and called in its workers."""

    def __init__(self, setup: Setup, encoders: Mapping[str, LoadedEncoder]) -> None:
        self._encoders, job = encoders, setup.job
        self._filters = setup.input.filters
        views = {name: facts.pixels for name, facts in setup.encoders.items() if facts.pixels}
        self._decoding = replace(job.source.decoding(job.run, _largest_view(setup)), views=tuple(views.values()))
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self._bucketed = {name: view for name, view in views.items() if view.buckets or KINDS[view.kind].has_frames}
        self._producers = Producers(job)
        passed = {f.name: (f.value, f.dtype, f.default) for f in job.fields if f.value.startswith("input.")}
        passed |= {f"+{r}": (r, None, None) for f in job.fields for r in f.add.values() if r.startswith("input.")}
        self._passed: dict[str | None, dict[str, Any]] = {None: {}}  # By producer, of which most have none.
        for stored, how in passed.items():
            self._passed.setdefault(how[0] if how[0] in self._producers.names else None, {})[stored] = how

    def chunk(self, records: list[Record]) -> PreparedChunk:
        try:
            return PreparedChunk(*self(records, seen := FieldsSeen()), seen=seen)
        except ShardFailed as failure:
            return PreparedChunk([], 0.0, failure)

    def __call__(self, records: list[Record], seen: FieldsSeen | None = None) -> tuple[list[Ready | Skipped], float]:
        start, seen = time.perf_counter(), seen or FieldsSeen()
        with torch.inference_mode():
            return [self._prepare(record, seen) for record in records], time.perf_counter() - start

    def _prepare(self, record: Record, seen: FieldsSeen) -> Ready | Skipped:
        sample, name, copies = Sample(record, self._decoding), None, record.copies or {}
        try:
            apply_filters(self._filters, record, sample, seen)
            values, origins = self._values(sample, None), Origins(sample.shared)
            inputs: dict[Column, Any] = {}
            holders: dict[int, Column] = {}
            for producer, checksum in self._producers.checksums(record).items():
                if producer in copies:
                    continue
                if producer in self._encoders:
                    _add_inputs(name := producer, self._encoders[producer].prepare(sample), sample, inputs, holders)
                else:
                    values |= self._values(sample, producer)
                placed = sample.placement(self._bucketed[producer]) if producer in self._bucketed else None
                origins.add(producer, checksum, placed)
        except Filtered as why:
            amounts = why.amounts if isinstance(why, Unused) else None
            return Skipped(record.key, str(why)[:500] or f"encoders.{name}", is_filtered=True, amounts=amounts)
        except BadSample as bad:
            reason = str(bad) or "rejected by an encoder"
            if isinstance(record, JoinedRecord) and record.row is None and isinstance(bad, MissingField):
                reason = NO_ROW
            if record.place:
                reason += f" ({record.place})" if ":" in reason else f": {record.place}"
            return Skipped(record.key, reason[:500], obstacle=bad.reason.obstacle)
        except MemoryError:
            raise out_of_memory(f"there was too little memory for the sample {record.key}") from None
        except Error:
            raise
        except Exception as error:
            who = f"encoders.{name}" if name else "reading"
            way_out = "To skip such a sample, raise BadSample in prepare"
            raise encoder_bug(who, f"the sample {record.key}", error, way_out) from None
        origins.take_over(copies)
        buckets = tuple(Bucketed(name, *each.bucket) for name, each in origins.by_producer.items() if each.bucket)
        layout = self._layout(inputs, buckets, copies)
        notes, amounts = sample.notes or None, sample.shared.amounts or None
        ready = Ready(record.key, record.position, inputs, values, notes, weigh(values), buckets, layout, amounts)
        ready.origins, ready.old_rows = origins.line(), {name: copy.row for name, copy in copies.items()} or None
        return ready

    def _values(self, sample: Sample, producer: str | None) -> dict[str, Any]:
        return {stored: passed_through(sample, *how) for stored, how in self._passed[producer].items()}

    def _layout(self, inputs: dict[Column, Any], buckets: tuple[Bucketed, ...], copied: Collection[str]) -> Layout:
        """The buckets count too, because a resize may be left to the device."""
        parts = (
            *inputs,
            *[(v.shape, v.dtype) if is_stackable(v) else isinstance(v, SameAs) and v.column for v in inputs.values()],
            *[bucket.shape for bucket in buckets if bucket.encoder not in copied],
            *copied,
        )
        if (layout := self._layouts.get(parts)) is None:
            if len(self._layouts) > _LAYOUTS_KEPT:
                self._layouts.clear()
            layout = self._layouts[parts] = repr(parts)
        return layout


def _add_inputs(name: str, given: Any, sample: Sample, inputs: dict[Column, Any], holders: dict[int, Column]) -> None:
    """`holders` has the first column that was given each view."""
    for part, value in given.items() if isinstance(given, dict) else [(None, given)]:
        if isinstance(value, torch.Tensor):
            value = value.numpy(force=True)
        elif any(value is view for view in sample.shared.views.values()):
            holder = holders.setdefault(id(value), (name, part))
            value = value if holder == (name, part) else SameAs(holder)
        inputs[name, part] = value


def is_stackable(value: Any) -> bool:
    """Anything else reaches the encoder as a list."""
    return isinstance(value, (np.ndarray, np.number)) and value.dtype.kind in "biuf"


def _largest_view(setup: Setup) -> int | None:
    """Its short side, which is all that a decoder must keep. None if something needs the full size."""
    if any(f"input.{name}" in setup.job.references for kind in KINDS.values() for name in kind.at_full_size):
        return None
    sides = [0]
    for facts in setup.encoders.values():
        if facts.pixels:
            sides.append(facts.pixels.short_side)
        elif any(read.may_have_views for read in facts.settings.reads()):
            return None
    return max(sides)


def out_of_memory(cause: str) -> ShardFailed:
    """Not a bad sample, which no later run would try again."""
    return ShardFailed(f"{cause}.\nGive the job more memory, or lower run.workers or run.max_pixels, and run again.")
