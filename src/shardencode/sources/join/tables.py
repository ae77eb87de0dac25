"""Finding the joined tables, telling which belongs to a shard, and giving its rows to the records."""

import logging
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock

from shardencode.errors import Error, ShardFailed, UsageError, first_line
from shardencode.options import Options, build, option
from shardencode.sample import IMAGE_NAMES, TEXT_NAMES, Record, new_checksum
from shardencode.shard import Shard, digest
from shardencode.sources.any_table import SUFFIXES
from shardencode.sources.base import Listing, Restart, Source
from shardencode.sources.files import FileSource
from shardencode.sources.join.index import Index, write_index
from shardencode.sources.join.rows import Columns, keyed_rows
from shardencode.storage import Entry, absolute
from shardencode.storage.cache import node_cache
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

    row: Columns | None = None  # What was found, which is among its fields too.
    own: Columns | None = None  # Its fields as the source read them.

    def checksum(self) -> bytes:
        """Of the input alone. `JoinedRows` covers the table."""
        return self._checksum or Record(self.key, self.own or {}).checksum()


class JoinedRows:
    """The rows that a shard was given. When the table changes, they tell whether the shard has."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self._by_column: dict[str, Any] = defaultdict(new_checksum)

    def add(self, key: str, row: Columns | None) -> None:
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
        self._files = build(_TableFiles, keys, "input")
        self._names_caption = bool(source.text)
        # A column of paths must not take the place of the image.
        self._not_joined = {name.lower() for name in (*IMAGE_NAMES, source.image) if name}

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
            self._index(shard).close()

    def joined(
        self, shard: Shard, records: Iterable[Record | Restart], notes: Counter[str]
    ) -> Iterator[Record | Restart]:
        with closing(self._index(shard)) as index:
            replaced = self._replaced(index)
            for record in records:
                if isinstance(record, Restart) or record.problem or record.filtered:
                    yield record
                    continue
                row = index.row(record.key)
                notes.update([NO_ROW] if row is None else ())
                # Without a row too, so that a sample's old caption never stands in for a new one.
                fields = {name: value for name, value in record.fields.items() if name.lower() not in replaced}
                fields |= {name: value for name, value in (row or {}).items() if name.lower() in replaced}
                if not self._names_caption and _has_two_captions(fields, replaced):
                    notes["caption in both the sample and input.join, of which input.text should name one"] += 1
                yield JoinedRecord(record.key, fields, record.position, place=record.place, row=row, own=record.fields)

    def checksums(self, shard: Shard, keys: list[str]) -> dict[str, str]:
        """Of the rows that these keys have now."""
        rows = JoinedRows()
        with closing(self._index(shard)) as index:
            for key in keys:
                rows.add(key, index.row(key))
        return rows.checksums()

    def replaced(self, shard: Shard) -> set[str]:
        """The fields that the shard's table gives, in lower case."""
        with closing(self._index(shard)) as index:
            return self._replaced(index)

    def mismatch(self, shard: Shard, keys: list[str]) -> UsageError:
        with closing(self._index(shard)) as index:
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
                f"input.join finds no table to use: {first_line(error).removesuffix(' Correct --input.')}\n"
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

    def _replaced(self, index: Index) -> set[str]:
        return {name.lower() for name in index.columns} - self._not_joined

    def _own_table(self, shard: Shard) -> Entry | None:
        return self._tables.get(shard.name) or self._by_stem.get(_stem(shard.name))

    def _index(self, shard: Shard) -> Index:
        with _explained(self._path):
            if shard.fingerprint.table.startswith(_WHOLE):
                return Index(_connect(f"{self._shared_index.as_uri()}?immutable=1"), self._path)
            if not (own := self._own_table(shard)):
                raise ShardFailed(f"{self._path} has no table named {_stem(shard.name)} for it. Supply one.")
            url = self._files.store.url(own.name)
            write_index(database := _connect(""), keyed_rows(self._files, own, self._key, bool), url)
            return Index(database, url)

    @cached_property
    def _shared_index(self) -> Path:
        """One rank of a node builds it. It takes the place of the one for the table's earlier version."""
        entries, folder, table = list(self._tables.values()), node_cache("joins"), digest([self._path, self._key])
        path = folder / f"{table}.{digest([[entry[:3] for entry in entries], self._files.encoding])}.sqlite"
        with FileLock(folder / f"{table}.lock"):
            if not path.exists():
                log.info("indexing %s (%s) in %s", self._path, size_text(sum(e.size for e in entries)), folder)
                for old in (*folder.glob(f"{table}.*.sqlite"), partial := folder / f"{table}.partial"):
                    old.unlink(missing_ok=True)
                rows = (row for entry in entries for row in keyed_rows(self._files, entry, self._key, bool))
                try:
                    with closing(_connect(partial.as_uri())) as database:
                        write_index(database, rows, self._path)
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
        return path


def _has_two_captions(fields: Columns, replaced: set[str]) -> bool:
    if replaced.isdisjoint(TEXT_NAMES):
        return False
    captions = (value for name, value in fields.items() if name.lower() in TEXT_NAMES)
    return (
        len({(text.decode(errors="replace") if isinstance(text, bytes) else str(text)).strip() for text in captions})
        > 1
    )


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, check_same_thread=False)  # A reader may be closed from another thread.


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise Error(
            f"cannot keep the index of {path} in {tempfile.gettempdir()}: {error}.\n"
            "Set TMPDIR to a local disk with room for it, and run again."
        ) from None


def _stem(name: str) -> str:
    return name.rpartition("/")[2]
