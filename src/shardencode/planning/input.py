"""All that a job's samples come from: its source, the joined table, and the output that it extends."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from shardencode.job import Job
from shardencode.media.fields import Decoding
from shardencode.media.kinds import KINDS
from shardencode.media.reads import Read
from shardencode.options import RunOptions
from shardencode.output import Chain
from shardencode.planning.extending import listing_beside, open_base, records_beside, require_extensible
from shardencode.sample import Record, in_parts
from shardencode.shard import Shard
from shardencode.sources.base import Listing, Restart, Sieve, Source
from shardencode.sources.join.tables import Join, JoinOptions


class Input:
    """It plans and reads as a source does."""

    def __init__(self, source: Source, join: JoinOptions, base: Chain | None) -> None:
        self.source, self.base = source, base
        self.join = Join(join, source) if join.join else None

    @classmethod
    def of(cls, job: Job) -> "Input":
        return cls(job.source, job.join, open_base(job))

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        if self.base:
            listing = listing_beside(self.base, self.source, without_outputs)
        else:
            listing = self.source.plan(planned, without_outputs)
        if self.join:
            self.join.stamp(listing)
        return listing

    def check(self, pending: list[Shard]) -> None:
        """Raise now what would stop every rank later."""
        if self.base:
            require_extensible(self.base, pending)
        if self.join and pending:
            self.join.check(pending[0])

    def column_types(self, shard: Shard) -> dict[str, Any]:
        stated = self.source.column_types(shard)
        replaced = self.join.replaced(shard) if self.join and stated else ()
        return {name: kind for name, kind in stated.items() if name.lower() not in replaced}

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record | Restart]:
        records = _with_storable_keys(self.source.read(shard, run, notes))
        if read := next((r for r in self.source.reads if r.kind and KINDS[r.kind].splits(self.source)), None):
            records = _in_parts(records, read, self.source.decoding(run))
        if self.base:
            records = records_beside(self.base, self.source, shard, records)
        return self.join.joined(shard, records, notes) if self.join else records


def _in_parts(records: Iterable[Record | Restart], read: Read, decoding: Decoding) -> Iterator[Record | Restart]:
    for record in records:
        yield from in_parts(record, read, decoding) if isinstance(record, Record) else [record]


def _with_storable_keys(records: Iterable[Record | Restart]) -> Iterator[Record | Restart]:
    for record in records:
        if isinstance(record, Record) and not record.key.isascii():  # File names need not be valid UTF-8.
            record.key = record.key.encode("utf-8", "backslashreplace").decode()
        yield record
