"""The rows of a table that describes an input, whatever its format: a folder's metadata, or a joined table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardencode.errors import ShardFailed, UsageError, need_extra
from shardencode.media.containers import COMPRESSED_EXTENSIONS, without_compression
from shardencode.media.reads import Read
from shardencode.options import build
from shardencode.sources.base import Source
from shardencode.sources.csv import CsvSource
from shardencode.sources.files import extension
from shardencode.sources.json_list import JsonListSource
from shardencode.sources.table_file import open_table
from shardencode.storage import Entry

_TEXT = (".jsonl", ".ndjson", ".csv", ".tsv", ".json")
SUFFIXES = (".parquet", ".pq", *_TEXT, *(f"{text}.{packed}" for text in _TEXT for packed in COMPRESSED_EXTENSIONS))


def table_rows(
    source: Source, entry: Entry, known: list[str], takes: Callable[[str, str], bool]
) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Each row's cells, and what is wrong with it.

    A CSV file's header is found by the `known` names too. A Parquet column is read if it `takes` its name and type.
    """
    kind, url = extension(without_compression(entry.name)), source.store.url(entry.name)
    if entry.is_broken_link:
        raise UsageError(f"{url} is a link to nothing. Mount its disk, or remove the link.")
    if f".{kind}" in _TEXT:
        keys = source.access() | {"path": url, "encoding": source.encoding}
        reader = CsvSource if kind in ("csv", "tsv") else JsonListSource
        yield from replace(build(reader, keys, source.where), run=source.run, reads=(Read(source.kind),)).entries(known)
        return
    need_extra("pyarrow", "parquet", url)
    try:
        with open_table(source.store, entry, source.run.max_expansion) as table:
            unread = {column.name: None for column in table.schema if not takes(column.name, str(column.type))}
            for number, row in enumerate(table.rows([name for name in table.schema.names if name not in unread])):
                yield row if number else row | unread, None  # The first row shows which columns there are.
    except ShardFailed as failure:
        raise UsageError(str(failure)) from None
