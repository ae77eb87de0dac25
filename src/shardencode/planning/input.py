"""All that a job's samples come from: its source, the joined table, and the output that it extends."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from shardencode.errors import ShardFailed, UsageError
from shardencode.job import Job
from shardencode.job.building import build_join, build_source, reading_named
from shardencode.job.file import JobFile
from shardencode.ledger.records import Manifest
from shardencode.media.fields import Decoding
from shardencode.media.kinds import KINDS
from shardencode.media.reads import ANYTHING, Read
from shardencode.options import RunOptions
from shardencode.output import Chain
from shardencode.planning.checksums import Checksums, Covers
from shardencode.planning.extending import listing_beside, open_base, records_beside, require_extensible
from shardencode.planning.inner_outputs import without_outputs
from shardencode.planning.pairing import require_same_samples
from shardencode.sample import Record, in_parts
from shardencode.shard import Shard
from shardencode.sources.base import Listing, Restart, Source
from shardencode.sources.join.tables import Join, JoinOptions


class Input:
    """It plans and reads as a source does."""

    def __init__(self, source: Source, join: JoinOptions, base: Chain | None, *, knows_reads: bool = True) -> None:
        self.source, self.base = source, base
        self.join = Join(join, source) if join.join else None
        self.covers: Covers | None = partial(_covers, source.reads) if knows_reads else None  # Whether a field is read.

    @classmethod
    def of(cls, job: Job) -> "Input":
        return cls(job.source, job.join, open_base(job))

    @classmethod
    def of_output(cls, manifest: Manifest, keys: dict[str, Any], base: Chain | None) -> "Input":
        """Where there is no job. `keys` replace those of its [input]. Formats 1 and 2 do not say what was read."""
        file = JobFile(manifest["job"], {"input": manifest["input"] | keys})
        source, join = build_source(file), build_join(file)
        if "reads" not in manifest:
            return cls(reading_named(source, manifest["recipe"]), join, base, knows_reads=False)
        reads = tuple(Read(kind, tuple(fields)) for kind, fields in manifest["reads"])
        return cls(replace(source, reads=reads, has_join=bool(join.join)), join, base)

    def whole(self) -> "Input":
        """It fetches the fields that nothing reads too."""
        whole = copy.copy(self)
        whole.source = replace(self.source, reads=(ANYTHING, *self.source.reads))
        return whole

    def plan(self, planned: list[Shard], output_root: str = "", *, adopting: bool = False) -> Listing:
        """This takes listings, and reads no sample. An output that is being adopted holds no input."""
        sieve = partial(without_outputs, self.source, output_root, adopting)
        listing = listing_beside(self.base, self.source, sieve) if self.base else self.source.plan(planned, sieve)
        if self.join:
            self.join.stamp(listing)
        return listing

    def look(self, planned: list[Shard]) -> Listing:
        """As `Source.look`."""
        listing, bases = self.source.look(planned), {shard.name: shard.fingerprint.base for shard in planned}
        if self.base:
            listing.shards = [shard.stamped(base=bases[shard.name]) for shard in listing.shards]
        if self.join:
            self.join.stamp(listing)
        return listing

    def check(self, pending: list[Shard]) -> None:
        """Raise now what would stop every rank later."""
        if self.base:
            require_extensible(self.base, pending)
            for shard in pending[:1]:
                try:
                    self._require_same_samples(self.base, shard, self.source.run)
                except ShardFailed as failure:
                    raise UsageError(str(failure)) from None
        if self.join and pending:
            self.join.check(pending[0])

    def column_types(self, shard: Shard) -> dict[str, Any]:
        stated = self.source.column_types(shard)
        replaced = self.join.replaced(shard) if self.join and stated else ()
        return {name: kind for name, kind in stated.items() if name.lower() not in replaced}

    def checksums(self, shard: Shard) -> Checksums:
        """Empty, for the shard's records to be added."""
        return Checksums(self.source, shard, partial(_covers, self.source.reads))

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record | Restart]:
        records = _with_storable_keys(self.source.read(shard, run, notes))
        if read := next((r for r in self.source.reads if r.kind and KINDS[r.kind].splits(self.source)), None):
            records = _in_parts(records, read, self.source.decoding(run))
        if self.base:
            records = records_beside(
                self.base, shard, records, partial(self._require_same_samples, self.base, shard, run)
            )
        return self.join.joined(shard, records, notes) if self.join else records

    def _require_same_samples(self, base: Chain, shard: Shard, run: RunOptions) -> None:
        def read(source: Source) -> Iterator[Record | Restart]:
            return _with_storable_keys(source.read(shard, run, Counter()))

        require_same_samples(base, self.source, shard, read)


def _covers(reads: Iterable[Read], field: str) -> bool:
    return any(read.covers(field) for read in reads)


def _in_parts(records: Iterable[Record | Restart], read: Read, decoding: Decoding) -> Iterator[Record | Restart]:
    for record in records:
        yield from in_parts(record, read, decoding) if isinstance(record, Record) else [record]


def _with_storable_keys(records: Iterable[Record | Restart]) -> Iterator[Record | Restart]:
    for record in records:
        if isinstance(record, Record) and not record.key.isascii():  # File names need not be valid UTF-8.
            record.key = record.key.encode("utf-8", "backslashreplace").decode()
        yield record
