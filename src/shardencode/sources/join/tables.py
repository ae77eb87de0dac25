"""Finding the joined tables, telling which belongs to a shard, and giving its rows to the records."""

import hashlib
import itertools
import logging
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

from shardencode.errors import ShardFailed, UsageError, first_line
from shardencode.media.reads import Read
from shardencode.options import Options, build, option
from shardencode.sample import Record
from shardencode.shard import Shard, digest
from shardencode.sources.any_table import SUFFIXES
from shardencode.sources.base import FILE_KINDS, Listing, Restart, Source
from shardencode.sources.files import FileSource
from shardencode.sources.join.cache import Database
from shardencode.sources.join.index import RowIndex, write_index
from shardencode.sources.join.rows import Cells, keyed_rows
from shardencode.sources.pieces import whole_name
from shardencode.sources.rows import NOT_IN_METADATA
from shardencode.storage import Entry, absolute
from shardencode.wording import size_text, some

log = logging.getLogger(__name__)

NO_ROW = "no row in input.join"
_OWN, _WHOLE = "s", "w"  # What a shard's stamp starts with: it has a table of its own, or shares the whole.


class JoinOptions(Options):
    """The keys of [input] that every type has, and that its source does not see."""

    join: str | None = option(default=None, recipe=False)  # A table, or a folder, glob or brace range of them.
    join_key: str | None = None  # Their column of keys.

    def check(self) -> None:
        if self.join_key and not self.join:
            raise UsageError("input.join_key is set, and input.join is not. Set that to the table.")


@dataclass(slots=True)
class JoinedRecord(Record):
    """One that was looked up."""

    row: Cells | None = None  # What was found, which is among its fields too.
    own: Cells | None = None  # Its fields as the source read them.
    row_key: str = ""  # What it was looked up by.


class JoinedRows:
    """The rows that a shard was given. When the table changes, they tell whether the shard has."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self._by_column: dict[str, Any] = defaultdict(partial(hashlib.sha1, usedforsecurity=False))

    def add(self, key: str, row: Cells | None) -> None:
        self.keys.append(key)
        for name, value in (row or {}).items():
            self._by_column[name.lower()].update(ascii((key, value)).encode())

    def checksums(self) -> dict[str, str]:
        return {name: checksum.hexdigest()[:16] for name, checksum in self._by_column.items()}


class _TableFiles(FileSource):
    """Tables are found as an input's shards are."""

    suffixes: ClassVar = tuple(suffix for suffix in SUFFIXES if ".json." not in f"{suffix}.")  # Those are statistics.


class Join:
    """The tables of one job, as they were when they were first listed."""

    def __init__(self, options: JoinOptions, source: Source) -> None:
        assert options.join
        self._path, self._key = absolute(options.join), options.join_key
        keys = source.access() | {"path": self._path.replace("{shard}", "*"), "encoding": source.encoding}
        self._source, self._files = source, replace(build(_TableFiles, keys, "input"), run=source.run)
        self._own_database = lru_cache(2)(self._new_database)  # The pieces of a file share its table.
        # A column of paths must not take the place of the image.
        files = (name for kind in source.file_kinds for name in (*FILE_KINDS[kind].usual_names, *source.named(kind)))
        self._not_joined = set(map(str.lower, files))

    def stamp(self, listing: Listing) -> None:
        """Make each shard's fingerprint cover its table."""
        is_per_shard = "{shard}" in self._path or (len(self._tables) > 1 and any(map(self._own_table, listing.shards)))
        whole = _WHOLE + digest([entry[:3] for entry in self._tables.values()])
        for shard in listing.shards:
            own = self._own_table(shard) if is_per_shard else None
            if is_per_shard and not own:
                listing.unreachable.setdefault(shard.name, f"the table for {shard.name} in {self._path}")
            stamp = _OWN + digest([own[:3]] if own else []) if is_per_shard else whole
            shard.fingerprint = replace(shard.fingerprint, table=stamp)

    def check(self, shard: Shard) -> None:
        """Raise what is wrong with the table of the first shard to do, before a GPU is asked for."""
        if shard.fingerprint.table.startswith(_WHOLE) or self._own_table(shard):
            self._index(shard)

    def joined(
        self, shard: Shard, records: Iterable[Record | Restart], notes: Counter[str]
    ) -> Iterator[Record | Restart]:
        index = self._index(shard)
        replaced = self._replaced(index)
        # A column that nothing reads is not held. Its name is still given, for a message to suggest.
        unread = {name: None for name, is_held in index.columns.items() if not is_held}
        for record in records:
            if isinstance(record, Restart) or record.problem or record.filtered not in (None, NOT_IN_METADATA):
                yield record
                continue
            row = index.row(key := record.key)
            if row is None and record.part:  # A row for the whole file.
                row = index.row(key := record.whole_key)
            notes.update([NO_ROW] if row is None else ())
            # Without a row too, so that a sample's old caption never stands in for a new one.
            fields = {name: value for name, value in record.fields.items() if name.lower() not in replaced}
            fields |= {n: v for n, v in ({} if row is None else row | unread).items() if n.lower() in replaced}
            joined = JoinedRecord(
                record.key, fields, record.position, place=record.place, part=record.part, row=row, own=record.fields
            )
            joined.renamed_from = record.renamed_from
            joined.row_key = key
            if record.filtered and not any(value and self._is_caption(name) for name, value in (row or {}).items()):
                joined.filtered = record.filtered
            yield joined

    def checksums(self, shard: Shard, keys: list[str]) -> dict[str, str]:
        """Of the rows that these keys have now."""
        rows, index = JoinedRows(), self._index(shard)
        for key in keys:
            rows.add(key, index.row(key))
        return rows.checksums()

    def replaced(self, shard: Shard) -> set[str]:
        """The fields that the shard's table gives, in lower case."""
        return self._replaced(self._index(shard))

    def mismatch(self, shard: Shard, keys: list[str]) -> UsageError:
        index = self._index(shard)
        theirs = some(map(repr, index.some_keys())) or "nothing, because it is empty"
        return UsageError(
            f"no sample of shard {shard.number} has a row in {index.url}. The samples have keys like "
            f"{some(map(repr, keys[:3]))}, and the table like {theirs}.\n"
            "Correct input.join_key or the table. If it only lacks this shard, first run a --start-shard that it has."
        )

    @cached_property
    def _tables(self) -> dict[str, Entry]:
        """By name, without the extension."""
        try:
            return {table.name: self._files.entry(table) for table in self._files.plan([], list).shards}
        except UsageError as error:
            raise UsageError(
                f"input.join finds no table to use: {first_line(error)}\n"
                "Set it to a Parquet, CSV or JSON Lines file, or to a folder of them."
            ) from None

    @cached_property
    def _by_stem(self) -> dict[str, Entry]:
        """For tables that are not in the same subfolders as their shards, and have more in their names."""
        before, _, after = _stem(self._path).rpartition(".")[0].partition("{shard}")
        before = before if "{shard}" in self._path else ""
        stems = {name: _stem(name).removeprefix(before).removesuffix(after) for name in self._tables}
        counts = Counter(stems.values())
        return {stem: self._tables[name] for name, stem in stems.items() if counts[stem] == 1}

    def _replaced(self, index: RowIndex) -> set[str]:
        return {name.lower() for name in index.columns} - self._not_joined

    def _is_caption(self, column: str) -> bool:
        return any(read.kind == "text" and read.covers(column) for read in (Read("text"), *self._source.reads))

    def _own_table(self, shard: Shard) -> Entry | None:
        return self._tables.get(name := whole_name(shard.name)) or self._by_stem.get(_stem(name))

    def _index(self, shard: Shard) -> RowIndex:
        if shard.fingerprint.table.startswith(_WHOLE):
            return RowIndex(self._shared_database, self._source.key_prefixes(shard))
        if not (own := self._own_table(shard)):
            raise ShardFailed(f"{self._path} has no table named {_stem(whole_name(shard.name))} for it. Supply one.")
        return RowIndex(self._own_database(own), self._source.key_prefixes(shard))

    def _new_database(self, entry: Entry) -> Database:
        url = self._files.store.url(entry.name)
        return Database(url, partial(self._write, [entry], url, False))

    @cached_property
    def _shared_database(self) -> Database:
        entries, by_shard = list(self._tables.values()), not self._source.unique_keys
        version = digest([[entry[:3] for entry in entries], self._files.encoding])
        name = digest([self._path, self._key]), version, digest([sorted(map(repr, self._source.reads)), by_shard])

        def write(connection: sqlite3.Connection) -> None:
            log.info("indexing %s (%s)", self._path, size_text(sum(entry.size for entry in entries)))
            self._write(entries, self._path, by_shard, connection)

        return Database(self._path, write, name)

    def _write(self, entries: list[Entry], url: str, by_shard: bool, connection: sqlite3.Connection) -> None:
        wants = self._source.wants
        rows = (keyed_rows(self._files, e, self._key, lambda name: name == "shard" or wants(name)) for e in entries)
        write_index(connection, itertools.chain.from_iterable(rows), url, wants, by_shard)


def _stem(name: str) -> str:
    return name.rpartition("/")[2]
