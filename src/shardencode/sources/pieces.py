"""Cutting a large Parquet file into shards, between its row groups."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from shardencode.shard import Shard
from shardencode.sources.table_file import TableFile

_SUFFIX = re.compile(r"\.piece\d{4,}(?=/|$)")
_SHARDS_TO_SHARE = 128  # By default an input is cut into about so many, unless they would be very small or large.
_MOST_BYTES = 1 << 30
_FEWEST_ROWS, _ENOUGH_BYTES = 1000, 128 << 20


class FilePiece(NamedTuple):
    """What the plan holds of a shard that is part of a file."""

    shard_size: int  # The rows that were aimed at. If the file changes, it is cut by this again.
    file_size: int  # In bytes.
    first_group: int = 0  # Its row groups start here,
    end_group: int = 0  # and end before this one.
    first_row: int = 0  # In the file.
    rows: int = 0  # How many it has.
    size: int = 0  # In bytes.
    earlier: dict[str, int] | None = None  # How many rows before it have each of its keys, if any do.
    start: int = 0  # The bytes of the pieces before it.

    @property
    def groups(self) -> range:
        return range(self.first_group, self.end_group)


def piece_of(shard: Shard) -> FilePiece | None:
    return FilePiece(*shard.part[3]) if len(shard.part) > 3 else None


def piece_name(name: str, number: int) -> str:
    return f"{name}.piece{number:04d}"


def whole_name(name: str) -> str:
    """That of the file's shard, if it were not cut."""
    return _SUFFIX.sub("", name) if ".piece" in name else name


def usual_bytes(total: int) -> float:
    """Of a shard, for an input of that size. A file is cut only if it has over twice as many."""
    return min(total / _SHARDS_TO_SHARE, _MOST_BYTES)


def usual_rows(table: TableFile, file_size: int, total: int) -> int:
    rows = table.row_count or 0
    return max(int(rows * usual_bytes(total) / file_size), min(_FEWEST_ROWS, rows * _ENOUGH_BYTES // file_size), 1)


def cut(table: TableFile, file_size: int, shard_size: int, key: str | None) -> list[FilePiece]:
    pieces, row = list[FilePiece](), 0
    for number, (rows, size) in enumerate(table.row_groups()):
        if not pieces or (pieces[-1].rows and rows and pieces[-1].rows + rows / 2 > shard_size):
            start = pieces[-1].start + pieces[-1].size if pieces else 0
            pieces.append(FilePiece(shard_size, file_size, number, first_row=row, start=start))
        last, row = pieces[-1], row + rows
        pieces[-1] = last._replace(end_group=number + 1, rows=last.rows + rows, size=last.size + size)
    if len(pieces) < 2 or not key or not (repeated := repeated_keys(table, key)):
        return pieces
    before = Counter[str]()
    for number, piece in enumerate(pieces):
        keys = (str(row[key]) for row in table.rows([key], piece.groups))
        own = Counter(name for name in keys if hash(name) in repeated)
        pieces[number] = piece._replace(earlier={name: before[name] for name in own if before[name]})
        before.update(own)
    return pieces


def repeated_keys(table: TableFile, key: str, groups: range | None = None) -> set[int]:
    """The hashes of those that several rows have."""
    hashes = (hash(str(row[key])) for row in table.rows([key], groups) if row[key] is not None)
    values, counts = np.unique(np.fromiter(hashes, np.int64), return_counts=True)
    return set(values[counts > 1].tolist())
