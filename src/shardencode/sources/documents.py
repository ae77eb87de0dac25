"""The text files that describe an input, read as people save them."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardencode.errors import ShardFailed, UsageError
from shardencode.media import text
from shardencode.media.containers import (
    DECOMPRESSION_ERRORS,
    LFS_ADVICE,
    LFS_POINTER,
    decompressor,
    other_kind,
    unpacked_pieces,
)
from shardencode.sources.base import Source
from shardencode.sources.table_file import refuse_expansion
from shardencode.storage import Entry, Store, split
from shardencode.storage.base import stream_of

_MAX_DEPTH = 100
_NOT_TEXT = {b"PK\3\4": "a workbook or zip file", b"\xd0\xcf\x11\xe0": "an Excel workbook"}


def find(store: Store, name: str, key: str) -> tuple[Entry, Any]:
    """The file, and what unpacks it, if it is compressed."""
    entry = store.stat(name)
    if entry is None:
        if store.can_list and (inside := [found.name for found in store.list(name, recursive=False)]):
            example = next(
                (file for file in inside if file.lower().endswith((".jsonl", ".csv", ".tsv"))), f"{name}/FILE"
            )
            raise UsageError(f"{store.url(name)} is a folder, and {key} takes a file, such as {store.url(example)}.")
        raise UsageError(f"there is no file {store.url(name)}. Correct {key}.")
    start = b"".join(store.blocks(entry, 0, min(entry.size, 64)))
    if start.startswith(LFS_POINTER):
        raise UsageError(f"{store.url(name)} is {LFS_ADVICE}.")
    if start.startswith((b"PAR1\x15", b"ARROW1\0", b"FEA1")):
        raise UsageError(f"{store.url(name)} is {other_kind(start)}.")
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise UsageError(f"{store.url(name)} is {what}, not text. Save it as CSV, or unpack it.")
    return entry, decompressor(start)


def read_lines(source: Source, path: str, key: str) -> Iterator[str]:
    folder, name = split(path)
    store, number = source.open_store(folder), 0
    entry, opener = find(store, name, key)
    file = _unpacked(store, entry, opener, source.run.max_expansion) if opener else store.stream(entry)
    try:
        for line in text.lines(file, source.encoding):
            number += 1
            yield line
    except UnicodeDecodeError as error:
        number += 1 + error.object[: error.start].count(b"\n")  # Text is decoded a block ahead.
        raise UsageError(f"{text.not_text(f'{store.url(name)}, line {number},', error)}.") from None


def _unpacked(store: Store, entry: Entry, opener: Any, max_expansion: int) -> io.BufferedReader:
    def pieces() -> Iterator[bytes]:
        url, size = store.url(entry.name), 0
        try:
            for piece in unpacked_pieces(b"".join(store.blocks(entry)), opener):
                size += len(piece) + 64 * piece.count(b"\n")  # A row takes memory, however short it is.
                refuse_expansion(url, entry.size, size, max_expansion)
                yield piece
        except DECOMPRESSION_ERRORS as error:
            raise UsageError(f"{url} is damaged: {error}. Replace the file.") from None
        except ShardFailed as failure:
            raise UsageError(str(failure)) from None

    return stream_of(pieces())


def parse_json(document: str, url: str, first_line: int = 1) -> Any:
    try:
        return text.parse_json(document, _MAX_DEPTH, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise UsageError(f"{url}, {place}, is not valid JSON: {error.msg}. Correct the file.") from None
    except ValueError as error:
        raise UsageError(f"{url} cannot be read: {error}. Correct the file.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs) and any(table[key] != value for key, value in pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} has two values in one object")
    return table
