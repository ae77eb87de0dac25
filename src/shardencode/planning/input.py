"""All that a job's samples come from: its source, the joined table, and the output that it extends."""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shardencode.errors import ShardFailed, UsageError
from shardencode.job import Job
from shardencode.job.building import build_join, build_source
from shardencode.job.file import JobFile
from shardencode.job.filters import Filter, filters_in
from shardencode.ledger.records import Manifest
from shardencode.media.fields import Decoding
from shardencode.media.kinds import KINDS
from shardencode.media.reads import ANYTHING, MEASURES, Read
from shardencode.options import RunOptions
from shardencode.output import Chain
from shardencode.planning.checksums import Checksums, Covers
from shardencode.planning.extending import (
    listing_beside,
    listing_without_input,
    open_base,
    records_beside,
    require_extensible,
    require_its_captions,
)
from shardencode.planning.inner_outputs import without_outputs
from shardencode.planning.older.inputs import reading_named
from shardencode.planning.pairing import require_same_samples
from shardencode.planning.stored_filters import StoredFilters
from shardencode.sample import Record, in_parts
from shardencode.shard import Shard
from shardencode.sources.base import Listing, Restart, Source
from shardencode.sources.join.tables import Join, JoinOptions
from shardencode.wording import suggest


class Input:
    """It plans and reads as a source does."""

    def __init__(
        self,
        source: Source,
        join: JoinOptions,
        base: Chain | None,
        filters: Sequence[Filter] = (),
        *,
        is_selection: bool = False,
        knows_reads: bool = True,
    ) -> None:
        self.source, self.base, self._is_selection = source, base, is_selection
        self.stored_filters = base and StoredFilters(
            base, filters, source.decoding(source.run), is_selection=is_selection, has_join=bool(join.join)
        )
        self.filters = self.stored_filters.others if self.stored_filters else filters  # Those that `read` leaves open.
        self.join = Join(join, source) if join.join else None
        self.covers: Covers | None = partial(_covers, source.reads) if knows_reads else None  # Whether a field is read.

    @classmethod
    def of(cls, job: Job) -> "Input":
        return cls(job.source, job.join, open_base(job), job.filters, is_selection=not job.fields)

    @classmethod
    def of_output(cls, manifest: Manifest, keys: dict[str, Any], base: Chain | None) -> "Input":
        """Where there is no job. `keys` replace those of its [input]."""
        file = JobFile(manifest["job"], {"input": manifest["input"] | keys})
        source, join = build_source(file), build_join(file)
        if "reads" not in manifest:
            return cls(reading_named(source, manifest["recipe"]), join, base, knows_reads=False)
        reads = tuple(Read(kind, tuple(fields)) for kind, fields in manifest["reads"])
        source = replace(source, reads=reads, has_join=bool(join.join))
        return cls(source, join, base, filters_in(manifest["recipe"]), is_selection=not manifest["fields"])

    def whole(self) -> "Input":
        """It fetches the fields that nothing reads too."""
        whole = copy.copy(self)
        whole.source = replace(self.source, reads=(ANYTHING, *self.source.reads))
        return whole

    def plan(self, planned: list[Shard], output_root: str = "", *, adopting: bool = False) -> Listing:
        """This takes listings, and reads no sample. An output that is being adopted holds no input."""
        sieve = partial(without_outputs, self.source, output_root, adopting)
        if not (self.base and self.stored_filters):
            return self._stamped(self.source.plan(planned, sieve))
        if not planned:
            self.stored_filters.check()
        listing = self._stamped(listing_without_input(self.base)) if self._is_selection else Listing([])
        reader = self._reader_of_input(listing) if self._is_selection else None
        if reader or not self._is_selection:
            try:
                listing = self._stamped(listing_beside(self.base, self.source, sieve))
            except UsageError as error:
                if not reader:
                    raise
                cause = f"The input is needed because {reader.field} of {reader.where} is not stored."
                raise UsageError(f"{error}\n{cause} {suggest(reader.field, self.base.fields)}") from None
        listing.shards = self.stored_filters.with_quotas(listing.shards, planned)
        return listing

    def look(self, planned: list[Shard]) -> Listing:
        """As `Source.look`."""
        before = {shard.name: shard.fingerprint for shard in planned}
        listing = self.source.look(planned) if any(each.has_input for each in before.values()) else Listing(planned)
        if self.base:
            listing.shards = [s.stamped(base=before[s.name].base, quota=before[s.name].quota) for s in listing.shards]
        return self._stamped(listing)

    def check(self, pending: list[Shard]) -> None:
        """Raise now what would stop every rank later."""
        if self.base:
            require_extensible(self.base, pending)
            for shard in pending[:1]:
                require_its_captions(self.base, self.source, self.join.replaced(shard) if self.join else ())
                try:
                    self._require_same_samples(self.base, shard, self.source.run)
                except ShardFailed as failure:
                    raise UsageError(str(failure)) from None
        if self.join and pending:
            self.join.check(pending[0])

    def column_types(self, shard: Shard) -> dict[str, Any]:
        stated = {} if self._is_selection else self.source.column_types(shard)
        replaced = self.join.replaced(shard) if self.join and stated else ()
        return {name: kind for name, kind in stated.items() if name.lower() not in replaced}

    def checksums(self, shard: Shard) -> Checksums:
        """Empty, for the shard's records to be added."""
        return Checksums(self.source, shard, partial(_covers, self.source.reads))

    def read(
        self, shard: Shard, run: RunOptions, notes: Counter[str], only: Collection[str] | None = None
    ) -> Iterator[Record | Restart]:
        """With `only`, the samples that have other keys may be left out, or come as bad ones."""
        if self.base and self.stored_filters:
            read = partial(self._kept, self.base, shard, run, notes, only)
            records = records_beside(self.base, shard, self.stored_filters.verdicts, read)
        else:
            records = self._of_source(shard, run, notes, only)
        return self.join.joined(shard, records, notes) if self.join else records

    def _kept(
        self,
        base: Chain,
        shard: Shard,
        run: RunOptions,
        notes: Counter[str],
        only: Collection[str] | None,
        keys: list[str],
    ) -> Iterator[Record | Restart]:
        if not shard.fingerprint.has_input:
            has_parts = any(kind.splits(self.source) for kind in KINDS.values())
            return (Record(key, {}, 1.0, part=_part_of(key) if has_parts else 0) for key in keys)
        self._require_same_samples(base, shard, run)
        return self._of_source(shard, run, notes, keys if only is None else only)

    def _of_source(
        self, shard: Shard, run: RunOptions, notes: Counter[str], keys: Collection[str] | None
    ) -> Iterator[Record | Restart]:
        if keys is None:
            records = self.source.read(shard, run, notes)
        else:
            wanted = {*keys, *(key.rpartition("#")[0] for key in keys)}
            records = self.source.read_some(shard, run, notes, lambda key: _storable(key) in wanted)
        records = _with_storable_keys(records)
        if read := next((r for r in self.source.reads if r.kind and KINDS[r.kind].splits(self.source)), None):
            records = _in_parts(records, read, self.source.decoding(run))
        return records

    def _stamped(self, listing: Listing) -> Listing:
        if self.join:
            self.join.stamp(listing)
        return listing

    def _reader_of_input(self, listing: Listing) -> Filter | None:
        """The first that needs more than keys, stored fields and joined columns."""
        shard = next((shard for shard in listing.shards if shard.name not in listing.unreachable), None)
        for each in (each for each in self.filters if each.reads):
            columns = self.join.replaced(shard) if self.join and shard else ()
            if each.subject in MEASURES or not any(map(each.reads[0].covers, columns)):
                return each
        return None

    def _require_same_samples(self, base: Chain, shard: Shard, run: RunOptions) -> None:
        def read(source: Source) -> Iterator[Record | Restart]:
            return _with_storable_keys(source.read(shard, run, Counter()))

        if shard.fingerprint.has_input:
            require_same_samples(base, self.source, shard, read)


def _covers(reads: Iterable[Read], field: str) -> bool:
    return any(read.covers(field) for read in reads)


def _in_parts(records: Iterable[Record | Restart], read: Read, decoding: Decoding) -> Iterator[Record | Restart]:
    before = 0.0
    for record in records:
        yield from in_parts(record, read, decoding, before) if isinstance(record, Record) else [record]
        before = record.position if isinstance(record, Record) else 0.0


def _with_storable_keys(records: Iterable[Record | Restart]) -> Iterator[Record | Restart]:
    for record in records:
        if isinstance(record, Record):
            record.key = _storable(record.key)
        yield record


def _storable(key: str) -> str:
    """File names need not be valid UTF-8."""
    return key if key.isascii() else key.encode("utf-8", "backslashreplace").decode()


def _part_of(key: str) -> int:
    return int(found[1]) - 1 if (found := re.search(r"#([1-9]\d*)$", key)) else 0
