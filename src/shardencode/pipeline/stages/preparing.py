"""What a worker does with a chunk: decode each sample once, and let every encoder prepare it."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardencode.encoders.contract import LoadedEncoder
from shardencode.errors import BadSample, Error, Filtered, MissingField, ShardFailed, encoder_bug
from shardencode.media.buckets import Shape
from shardencode.pipeline.stages.filtering import FieldsSeen, apply_filters
from shardencode.planning.setup import Setup
from shardencode.reasons import Obstacle
from shardencode.sample import Record, Sample, passed_through, weigh
from shardencode.sources.join.tables import NO_ROW, JoinedRecord

Column = tuple[str, str | None]


@dataclass(slots=True)
class SameAs:
    """In place of pixels that an earlier encoder was given too. They are stored, and copied to the device, once."""

    column: Column  # The earlier encoder's.


class Bucketed(NamedTuple):
    """Where a sample's image went."""

    encoder: str  # Its name.
    shape: Shape  # The bucket.
    cropped: float  # The share of the image that is cut away.


@dataclass(slots=True)
class Ready:
    """A sample that every encoder has prepared."""

    key: str  # The record's.
    position: float  # The record's.
    inputs: dict[Column, Any]  # What `prepare` returned.
    values: dict[str, Any]  # The input's fields that are to be stored.
    notes: Counter[str] | None  # What was odd about it.
    nbytes: int  # Of `values`. It is counted here, where there is a process for each core.
    buckets: tuple[Bucketed, ...] = ()  # For each encoder that has buckets.


@dataclass(slots=True)
class Skipped:
    """A bad sample, or one that is left out on purpose."""

    key: str  # The record's.
    reason: str  # Skips are counted by the part before its colon.
    is_filtered: bool = False  # It is not bad.
    obstacle: Obstacle | None = None  # The cause, if that lies outside the data.


@dataclass(slots=True)
class PreparedChunk:
    """What a worker returns."""

    samples: list[Ready | Skipped]  # One for each record.
    seconds: float  # That it took.
    checksums: bytes  # Those of the records, end to end.
    failure: ShardFailed | None = None  # In place of the samples, if the fault is not theirs.
    seen: FieldsSeen = field(default_factory=FieldsSeen)  # By the filters.


class Preparer:
    """Made in the rank, and called in its workers."""

    def __init__(self, setup: Setup, encoders: Mapping[str, LoadedEncoder]) -> None:
        self._encoders, job = encoders, setup.job
        self._filters = job.filters
        sides = [
            facts.pixels.short_side if facts.pixels else 0 for facts in setup.encoders.values() if facts.reads_image
        ]
        needs_full_size = 0 in sides or "input.image_sha256" in job.references
        self._decoding = job.source.decoding(job.run, None if needs_full_size else max(sides, default=0))
        self._bucketed = {
            n: facts.pixels for n, facts in setup.encoders.items() if facts.pixels and facts.pixels.buckets
        }
        self._passed = {f.name: (f.value, f.dtype, f.default) for f in job.fields if f.value.startswith("input.")}
        self._passed |= {f"+{r}": (r, None, None) for f in job.fields for r in f.add.values() if r.startswith("input.")}

    def chunk(self, records: list[Record]) -> PreparedChunk:
        checksums = b"".join(record.checksum() for record in records)  # First, since an encoder may change fields.
        try:
            return PreparedChunk(*self(records, seen := FieldsSeen()), checksums, seen=seen)
        except ShardFailed as failure:
            return PreparedChunk([], 0.0, checksums, failure)

    def __call__(self, records: list[Record], seen: FieldsSeen | None = None) -> tuple[list[Ready | Skipped], float]:
        start, seen = time.perf_counter(), seen or FieldsSeen()
        with torch.inference_mode():
            return [self._prepare(record, seen) for record in records], time.perf_counter() - start

    def _prepare(self, record: Record, seen: FieldsSeen) -> Ready | Skipped:
        sample, name = Sample(record, self._decoding), None
        try:
            apply_filters(self._filters, record, sample, seen)
            values = {stored: passed_through(sample, *how) for stored, how in self._passed.items()}
            inputs: dict[Column, Any] = {}
            holders: dict[int, Column] = {}
            for name, encoder in self._encoders.items():
                given = encoder.prepare(sample)
                for part, value in given.items() if isinstance(given, dict) else [(None, given)]:
                    if any(value is pixels for pixels in sample.resized.values()):
                        holder = holders.setdefault(id(value), (name, part))
                        value = value if holder == (name, part) else SameAs(holder)
                    inputs[name, part] = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        except Filtered as why:
            return Skipped(record.key, str(why)[:500] or f"encoders.{name}", is_filtered=True)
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
        buckets = tuple(
            Bucketed(name, pixels.shape(sample.decoded.size), pixels.cropped_share(sample.decoded.size))
            for name, pixels in self._bucketed.items()
        )
        return Ready(record.key, record.position, inputs, values, sample.notes or None, weigh(values), buckets)


def out_of_memory(cause: str) -> ShardFailed:
    """Not a bad sample, which no later run would try again."""
    return ShardFailed(f"{cause}.\nGive the job more memory, or lower run.workers or run.max_pixels, and run again.")
