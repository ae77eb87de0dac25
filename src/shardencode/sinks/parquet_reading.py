"""Reading a Parquet shard one row group at a time, with its bytes checked."""

import bisect
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardencode.sinks.base import Reader, Samples, Sink, Stored
from shardencode.sinks.checked import checked_stream, damaged, entry_of
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index, checksum
from shardencode.sinks.members import json_value
from shardencode.sinks.readers import naming_the_damage
from shardencode.storage import Entry, Store, StoredFile
from shardencode.storage.base import Ranges

BLOCK = 64 << 10  # The index has a checksum for each.
_ROWS_AT_ONCE = 256


class ParquetReader(Reader):
    """It holds one row group of each file that has a wanted field."""

    def __init__(
        self, sink: Sink, stored: Stored, index: Index | None, columns: dict[str, dict[str, Field]], key_column: str
    ) -> None:
        """`columns` has the wanted fields by file and column."""
        self._sink, self._stored, self._columns, self._key_column = sink, stored, columns, key_column
        self._tables: dict[str, _Unchecked] = {}
        for name, fields in columns.items():
            file, names = stored.files[name], [*filter(None, [key_column]), *fields]
            if index:
                self._tables[name] = _BlockChecked(sink.store, file, names, index.blocks[name])
            else:  # For the keys alone, a checksum is not worth reading the whole file.
                self._tables[name] = (_EndChecked if fields else _Unchecked)(sink.store, file, names)

    def rows(self, rows: Sequence[int]) -> Samples:
        with naming_the_damage(self._sink, self._stored):
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                files = [self._rows_of(name, some) for name in self._tables]
                for number, *parts in zip(some, *files, strict=True):
                    row = {name: value for part in parts for name, value in part.items()}
                    yield row.pop("") if self._key_column else f"{self._stored.shard.name}-{number:06d}", row

    def finish(self) -> None:
        for table in self._tables.values():
            table.finish()

    def _rows_of(self, name: str, rows: Sequence[int]) -> Iterator[dict[str, Any]]:
        for piece in self._tables[name].take(rows):
            columns = {"": piece[self._key_column].to_pylist()} if self._key_column else {}
            for column, field in self._columns[name].items():
                if field.is_array:
                    shape = self._stored.forms[field.name]["shape"]
                    columns[field.name] = _from_arrow(piece[column].combine_chunks(), shape)
                else:
                    values = piece[column].to_pylist()
                    columns[field.name] = list(map(json_value, values)) if field.value == "input.meta" else values
            yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


class _Unchecked:
    """Some columns of one file, unchecked."""

    def __init__(self, store: Store, file: StoredFile, columns: list[str]) -> None:
        self._store, self._file, self._columns = store, file, columns
        self._entry = entry_of(store, file["name"], file["size"])
        self._footer: Any = None
        self._starts: list[int] = []  # The first row of each group, and then the number of rows.
        self._held: tuple[int, Any] = (-1, None)

    def take(self, rows: Sequence[int]) -> Iterator[Any]:
        """An Arrow table for each row group that has some of the rows."""
        if self._footer is None:
            self._footer = self._open().metadata
            sizes = (self._footer.row_group(at).num_rows for at in range(self._footer.num_row_groups))
            self._starts = [0, *itertools.accumulate(sizes)]
        for group, its_rows in itertools.groupby(rows, lambda row: bisect.bisect(self._starts, row) - 1):
            if self._held[0] != group:
                self._held = (-1, None)  # So that two groups are never in memory.
                self._held = (group, self._read_group(group))
            table, chosen = self._held[1], np.fromiter(its_rows, np.int64) - self._starts[group]
            if chosen[-1] == len(table) - 1:
                self._held = (-1, None)
            is_a_run = chosen[-1] - chosen[0] < len(chosen)
            yield table.slice(chosen[0], len(chosen)) if is_a_run else table.take(chosen)

    def finish(self) -> None:
        self._held = (-1, None)

    def _open(self) -> Any:
        """The file is not kept: it refers back to this table through Arrow, where the garbage collector cannot see."""
        import pyarrow.parquet as pq

        # With `pre_buffer`, Arrow would fetch the unwanted columns between wanted ones.
        return pq.ParquetFile(_Relayed(self._store, self._entry, self._fetch), metadata=self._footer, pre_buffer=False)

    def _read_group(self, group: int) -> Any:
        return self._open().read_row_group(group, self._columns, use_threads=False)

    def _fetch(self, start: int, end: int) -> bytes:
        return self._store.read_range(self._entry, start, end)


class _BlockChecked(_Unchecked):
    """With an index, every read is of whole blocks, which are checked before they are parsed."""

    def __init__(self, store: Store, file: StoredFile, columns: list[str], checks: np.ndarray) -> None:
        super().__init__(store, file, columns)
        self._checks = checks
        self._kept: dict[int, bytes] = {}  # The blocks that two reads are likely to share.

    def _fetch(self, start: int, end: int) -> bytes:
        numbers = range(start // BLOCK, -(-end // BLOCK))
        blocks: dict[int, bytes | memoryview] = {**self._kept}
        if missing := [number for number in numbers if number not in blocks]:
            data = memoryview(super()._fetch(missing[0] * BLOCK, min((missing[-1] + 1) * BLOCK, self._entry.size)))
            for number in missing:
                blocks[number] = data[(number - missing[0]) * BLOCK :][:BLOCK]
                if checksum(blocks[number]) != self._checks[number]:
                    raise damaged(self._store, self._entry.name)
        kept = {numbers[-1], len(self._checks) - 2, len(self._checks) - 1} & blocks.keys()
        self._kept = {number: bytes(blocks[number]) for number in kept}
        pieces = [blocks[number] for number in numbers]
        pieces[-1] = pieces[-1][: end - numbers[-1] * BLOCK]
        pieces[0] = pieces[0][start - numbers[0] * BLOCK :]
        return b"".join(pieces)


class _EndChecked(_Unchecked):
    """Without one, the row groups come from a stream of the whole file, which is checked at its end."""

    def __init__(self, store: Store, file: StoredFile, columns: list[str]) -> None:
        super().__init__(store, file, columns)
        self._stream: io.BufferedReader | None = None
        self._group: tuple[int, bytes] | None = None  # Its start and its bytes, while it is parsed.

    def finish(self) -> None:
        super().finish()
        self._skip_to(self._entry.size)
        self._stream = None

    def _read_group(self, group: int) -> Any:
        about = self._footer.row_group(group)
        chunks = [about.column(at) for at in range(about.num_columns)]
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        start, end = starts[0], min(starts[-1] + chunks[-1].total_compressed_size, self._entry.size)
        if not self._stream or self._stream.tell() > start:
            self._skip_to(self._entry.size)
            self._stream = checked_stream(self._store, self._file, ahead=False)
        self._skip_to(start)
        self._group = start, self._stream.read(end - start)
        try:
            return super()._read_group(group)
        finally:
            self._group = None

    def _skip_to(self, offset: int) -> None:
        while self._stream and self._stream.read(min(offset - self._stream.tell(), 1 << 20)):
            pass

    def _fetch(self, start: int, end: int) -> bytes:
        if not self._group:  # The footer, which the stream will come to.
            return super()._fetch(start, end)
        offset, data = self._group
        return data[start - offset : end - offset]


class _Relayed(Ranges):
    """A file whose reads go to a function."""

    def __init__(self, store: Store, entry: Entry, fetch: Callable[[int, int], bytes]) -> None:
        super().__init__(store, entry)
        self._fetch = fetch

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        end = self.seek(self._entry.size if size < 0 else min(start + size, self._entry.size))
        return self._fetch(start, end) if start < end else b""


def _from_arrow(column: Any, usual_shape: list[int]) -> list[np.ndarray]:
    """Nested lists cannot say how wide an empty row is, so that is as usual."""
    counts, sizes = np.ones(len(column), int), []
    for usual in itertools.chain(usual_shape, itertools.repeat(0)):
        if not hasattr(column, "value_lengths"):
            break
        first_lengths = np.append(column.value_lengths().to_numpy(), 0)[counts.cumsum() - counts]
        sizes.append(np.where(counts, first_lengths, usual))
        counts, column = counts * sizes[-1], column.flatten()
    rows = np.split(column.to_numpy(zero_copy_only=False), counts.cumsum()[:-1])
    return [row.reshape([size[at] for size in sizes]).copy() for at, row in enumerate(rows)]
