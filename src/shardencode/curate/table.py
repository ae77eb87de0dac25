"""The table that `dedup` writes: a row for each sample, in any format that `input.join` reads."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath

import orjson

from shardencode.errors import UsageError, need_extra
from shardencode.output import beside
from shardencode.sinks.csv import as_text
from shardencode.storage import Location, PendingFile, split

TableRows = Sequence[tuple[str, str, str, float]]

COLUMNS = ("key", "shard", "duplicate_of", "similarity")
_LOOKED_AT = 64 << 10


class DuplicatesTable:
    """Making one checks the place, so that no search ends with nowhere to write."""

    def __init__(self, path: str, access: Location) -> None:
        folder, self._name = split(path)
        self._store, suffix = beside(access, folder).store, PurePosixPath(self._name).suffix.lower()
        self.url = self._store.url(self._name)
        if suffix not in _WRITERS:
            raise UsageError(f"the table cannot go to {path}. End its name in one of {', '.join(_WRITERS)}.")
        if suffix == ".parquet":
            need_extra("pyarrow", "parquet", "a Parquet table")
        self._write = _WRITERS[suffix]
        self._store.require_writable()
        if (entry := self._store.stat(self._name)) and entry.size:
            start = max(entry.size - _LOOKED_AT, 0) if suffix == ".parquet" else 0  # Where the columns are named.
            names = self._store.read_range(entry, start, min(start + _LOOKED_AT, entry.size))
            if not all(column.encode() in names for column in COLUMNS):
                raise UsageError(f"{self.url} exists, and dedup did not write it. Give the table another name.")

    def write(self, pieces: Iterable[TableRows]) -> None:
        """It has its name only when it is whole."""
        file = self._store.create(self._name)
        try:
            self._write(file, iter(pieces))
            file.commit()
        except BaseException:
            file.abort()
            raise


def _separated(separator: str, file: PendingFile, pieces: Iterator[TableRows]) -> None:
    file.write(f"{separator.join(COLUMNS)}\r\n".encode())
    for rows in pieces:
        cells = ((as_text(key), as_text(shard), as_text(other), similarity) for key, shard, other, similarity in rows)
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(cells)
        file.write(text.getvalue().encode())


def _json_lines(file: PendingFile, pieces: Iterator[TableRows]) -> None:
    for rows in pieces:
        file.write(b"".join(orjson.dumps(dict(zip(COLUMNS, row, strict=True))) + b"\n" for row in rows))


def _parquet(file: PendingFile, pieces: Iterator[TableRows]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema(zip(COLUMNS, [pa.string()] * 3 + [pa.float64()], strict=True))
    with pq.ParquetWriter(file, schema) as writer:
        for rows in pieces:
            writer.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=schema))


_WRITERS: dict[str, Callable[[PendingFile, Iterator[TableRows]], None]] = {
    ".csv": partial(_separated, ","),
    ".tsv": partial(_separated, "\t"),
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
