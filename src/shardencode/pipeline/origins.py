"""What each stored value was computed from. A worker notes it, and the shard's index keeps it.

A producer is an encoder, or an `input.` reference that takes decoding, such as `input.image_sha256`.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from shardencode.job import Job
from shardencode.media.decoder import Placement
from shardencode.media.fields import Fields
from shardencode.media.kinds import KINDS
from shardencode.media.reads import Read
from shardencode.planning.checksums import checksum
from shardencode.sample import Record


class Origin(msgspec.Struct, array_like=True, omit_defaults=True):
    """Of one producer's values for one sample. All but the checksum is what a receipt would otherwise decode for."""

    checksum: int  # Of all that the producer read.
    notes: dict[str, int] = {}  # Those that it was the first to make.
    bucket: tuple[tuple[int, ...], float] | None = None  # Its view's shape, and the share that is cropped away.
    amounts: dict[str, float] = {}  # As `notes`.


class Copy(NamedTuple):
    """A producer's values that the shard's old files hold."""

    row: int  # Where.
    origin: Origin  # As their index has it.


_encode_line = msgspec.json.Encoder().encode
decode_lines = msgspec.json.Decoder(dict[str, Origin]).decode_lines


def producer_of(reference: str) -> str:
    return reference if reference.startswith("input.") else reference.partition(".")[0]


class Producers:
    """A job's."""

    def __init__(self, job: Job) -> None:
        decoding = job.source.decoding(job.run)
        self._reads: dict[str, tuple[Read, ...]] = {
            reference: (Read(kind).resolved(decoding),)
            for kind, decoder in KINDS.items()
            for name in decoder.at_full_size
            if (reference := f"input.{name}") in job.references
        }
        self._reads |= {name: job.reads_of(name) for name in job.encoders}
        self._keyed = {name for name, encoder in job.encoders.items() if encoder.is_opaque}
        self._readers = lru_cache(1024)(self._readers_of)
        self.names = list(self._reads)

    def checksums(self, record: Record) -> dict[str, int]:
        """By producer. The key counts only for a user's code and where no field does, so a renumbered row is found."""
        read: dict[str, list[object]] = {name: [record.key] if name in self._keyed else [] for name in self.names}
        for field in sorted(record.fields):
            if readers := self._readers(field):
                value = record.fields[field]
                mark = field, type(value).__name__, getattr(value, "shape", 0), checksum(value)
                for name in readers:
                    read[name].append(mark)
        return {
            name: xxh3_64_intdigest(ascii(marks or record.key).encode(), record.part) for name, marks in read.items()
        }

    def _readers_of(self, field: str) -> list[str]:
        return [name for name, reads in self._reads.items() if any(read.covers(field) for read in reads)]


class Origins:
    """One sample's, while its producers prepare it one after the other."""

    def __init__(self, fields: Fields) -> None:
        self._fields, self._counts = fields, (len(fields.notes), len(fields.amounts))
        self.by_producer: dict[str, Origin] = {}

    def add(self, producer: str, checksum: int, placed: Placement | None) -> None:
        """Call it once that one has prepared the sample."""
        notes, amounts = self._fields.notes, self._fields.amounts
        origin = self.by_producer[producer] = Origin(checksum, bucket=placed and (placed.shape, placed.cropped))
        if (counts := (len(notes), len(amounts))) != self._counts:
            origin.notes = dict(islice(notes.items(), self._counts[0], None))
            origin.amounts = dict(islice(amounts.items(), self._counts[1], None))
            self._counts = counts

    def take_over(self, copies: Mapping[str, Copy]) -> None:
        """The sample gets the notes and amounts that those producers would have given it."""
        for producer, (_, origin) in copies.items():
            self.by_producer[producer] = origin
            for note, count in origin.notes.items():
                self._fields.notes[note] = count
            self._fields.amounts |= origin.amounts

    def line(self) -> bytes:
        return _encode_line(self.by_producer) + b"\n" if self.by_producer else b""
