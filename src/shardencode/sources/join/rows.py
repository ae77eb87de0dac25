"""The rows of a Parquet, CSV or JSON Lines table, one at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

from shardencode.errors import UsageError, first_line, need_extra
from shardencode.options import build
from shardencode.sources.base import Source
from shardencode.sources.csv import CsvSource
from shardencode.sources.documents import parse_json, read_lines
from shardencode.sources.files import extension
from shardencode.storage import Entry
from shardencode.wording import some

SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".jsonl", ".ndjson")
_USUAL_KEYS = ("key", "__key__")
_ROWS_AT_ONCE = 1024
_LINES_ABOVE_HEADER = 50

Columns = dict[str, Any]


def keyed_rows(tables: Source, entry: Entry, key: str | None) -> Iterator[tuple[Any, Columns]]:
    """Each row's key, and its other columns. A row without a key is left out."""
    url, wanted = tables.store.url(entry.name), (key.lower(),) if key else _USUAL_KEYS
    column = None
    for row in _rows(tables, entry, wanted):
        if column is None:
            by_name = {name.strip().lower(): name for name in row}
            column = next((by_name[name] for name in wanted if name in by_name), None)
        if column is None:
            raise _no_key(url, wanted, f"its columns are {some(row, 20)}")
        value = row.pop(column, None)
        if value is not None and value != "" and value == value:
            yield value, row


def _rows(tables: Source, entry: Entry, wanted: tuple[str, ...]) -> Iterator[Columns]:
    kind = extension(entry.name)
    if kind in ("parquet", "pq"):
        return _parquet_rows(tables, entry)
    return _json_rows(tables, entry) if "json" in kind else _csv_rows(tables, entry, wanted)


def _parquet_rows(tables: Source, entry: Entry) -> Iterator[Columns]:
    need_extra("pyarrow", "parquet", "a Parquet table in input.join")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(tables.store.seekable(entry), buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        url = tables.store.url(entry.name)
        raise UsageError(f"{url} cannot be read as Parquet: {first_line(error)} Replace the file.") from None


def _json_rows(tables: Source, entry: Entry) -> Iterator[Columns]:
    url = tables.store.url(entry.name)
    for number, line in enumerate(read_lines(tables.store, entry.name, tables.encoding, "input.join"), 1):
        if not line.strip():
            continue
        if not (line.lstrip().startswith("{") and isinstance(row := parse_json(line, url, number), dict)):
            raise UsageError(f"{url}, line {number}, is no JSON object. Save the table with one object on each line.")
        yield row


def _csv_rows(tables: Source, entry: Entry, wanted: tuple[str, ...]) -> Iterator[Columns]:
    url = tables.store.url(entry.name)
    lines = read_lines(tables.store, entry.name, tables.encoding, "input.join")
    start = "".join(itertools.islice(lines, _LINES_ABOVE_HEADER)).strip()
    if (key := next((name for name in reversed(wanted) if name in start.lower()), None)) is None:
        raise _no_key(url, wanted, f"it starts with {start.splitlines()[0][:120]!r}" if start else "it is empty")
    table = tables.access() | {"path": url, "text": key, "encoding": tables.encoding}
    try:
        for row, problem in build(CsvSource, table, "input").entries():
            if problem:
                raise UsageError(f"{url} has {problem}.")
            yield row
    except UsageError as error:  # Its ways out are keys of the CSV source.
        raise UsageError(f"{first_line(error)}\nCorrect the table, or input.join_key.") from None


def _no_key(url: str, wanted: tuple[str, ...], finding: str) -> UsageError:
    return UsageError(f"{url} has no column {wanted[0]}: {finding}.\nSet input.join_key to the column of the keys.")
