"""CSV files of numbers: on each row a label, then values. A shard is a run of rows, found by byte offset."""

import io
import itertools
import json
import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardencode.errors import UsageError
from shardencode.media.containers import without_compression
from shardencode.options import RunOptions, option
from shardencode.sample import Record
from shardencode.shard import Shard, fingerprint
from shardencode.sources.base import Listing, Sieve, Source
from shardencode.sources.csv import SEPARATORS
from shardencode.sources.documents import find
from shardencode.sources.files import contents_text, extension, visible
from shardencode.storage import Entry, Store, split

log = logging.getLogger(__name__)

_FILLED = re.compile(r"[^\s,;|\"\x1a]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_QUOTED_COMMA = re.compile(r'"([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)"')
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LINES_TO_SNIFF = 20
_LABEL_NAMES = {"label", "labels", "class", "class_id", "category", "target"}


class NumericCsvSource(Source):
    """`type = "numeric_csv"`."""

    files: dict[str, str] | None = option(default=None, recipe=False)  # By split, when the path is a folder.
    shard_size: int = option(default=10_000, minimum=1)  # Rows.
    header: bool | None = None  # Whether the first row is one. Unset, that is found.

    @cached_property
    def store(self) -> Store:
        return self.open_store(split(self.path)[0] if self._is_one_file else self.path)

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        shards = []
        for name, entry in self._entries().items():
            before = [shard for shard in planned if shard.split == name]
            state = [self.store.root, entry.name, entry.size, entry.version]
            if before and all(shard.part["file"] == state for shard in before):
                shards += before
                continue
            parts = self._scan(entry)
            # A file that has shrunk leaves its last shards empty, so that their old output goes.
            parts += [parts[-1] | {"start": 0, "end": 0, "crc": 0} for _ in before[len(parts) :]]
            for ordinal, part in enumerate(parts, 1):
                shard_name, size = f"{name}_{ordinal:03d}", part["end"] - part["start"]
                content = fingerprint(self.store.url(entry.name), [shard_name, part["crc"]])
                part["file"] = state
                shards.append(
                    Shard(name=shard_name, size=size, fingerprint=content, part=part, split=name, ordinal=ordinal)
                )
        return Listing(shards)

    def is_row_number(self, shard: Shard, key: str) -> bool:
        return True

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record]:
        part = shard.part
        file = self.store.stream(Entry(*part["file"][1:]), part["start"], part["end"])
        rows = (
            (n, line) for n, line in enumerate(_lines(file, part["encoding"]), part["line"]) if _FILLED.search(line)
        )
        for row, (number, line) in enumerate(rows, (shard.ordinal - 1) * self.shard_size):
            place = f"line {number} of {part['file'][1]}"
            record = Record(f"{shard.split}-{row}", {}, file.tell() / shard.size, place=place)
            try:
                values = _parse(_with_points(line, part), part["separator"])
            except ValueError as error:
                record.problem = f"not a row of numbers: {str(error)[:100].replace(' at row 0,', ' at')}"
            else:
                if len(values) < part["width"] <= line.count(part["separator"]) + 1 and part["separator"] != " ":
                    record.problem = "empty cell: its last column is empty; fill that column in, or remove it"
                elif len(values) != part["width"]:
                    record.problem = f"wrong width: it has {len(values):,} cells, and the table has {part['width']:,}"
                record.fields = {"label": float(values[0]), "values": values[1:]}
            yield record

    @property
    def _is_one_file(self) -> bool:
        return extension(without_compression(self.path)) in ("csv", "tsv", "txt") and not os.path.isdir(self.path)

    def _entries(self) -> dict[str, Entry]:
        if self._is_one_file:
            name = split(self.path)[1]
            known = {file.lower(): key for key, file in (self.files or {}).items()}
            return {known.get(name.lower(), name.rpartition(".")[0]): self._find(name, "--input")}
        if not self.files:
            raise UsageError(f'{self.path} is a folder. Give one file, or input.files = {{train = "train.csv"}}.')
        listed = visible(self.store.list(recursive=False))
        spelled = {entry.name.lower(): entry.name for entry in listed}
        for name in self.files.values():
            if name.lower() not in spelled and not self.store.stat(name):
                raise UsageError(
                    f"{name} is not in {self.store.root}. {contents_text(listed)}\nCorrect --input or input.files."
                )
        names = {key: name if self.store.stat(name) else spelled[name.lower()] for key, name in self.files.items()}
        return {key: self._find(name, "input.files") for key, name in names.items()}

    def _find(self, name: str, key: str) -> Entry:
        entry, opener = find(self.store, name, key)
        if opener:  # A shard starts at a byte's offset.
            raise UsageError(f"{self.store.url(name)} is gzipped or otherwise compressed, so unpack it first.")
        return entry

    def _scan(self, entry: Entry) -> list[dict[str, Any]]:
        file = self.store.stream(entry)
        encoding, offset = _encoding_and_mark(file.peek(4))
        file.read(offset)
        lines = _lines(file, encoding)
        start = list(itertools.islice(lines, _LINES_TO_SNIFF))
        url = self.store.url(entry.name)
        separator, skipped, width = self._dialect(start, url)
        dialect = {"encoding": encoding, "separator": separator, "width": width}
        if commas := _cells_with_commas(start[skipped:], separator):
            if separator != ";" and all(map(_THOUSANDS.fullmatch, commas)):  # Between semicolons it is a decimal one.
                raise UsageError(
                    f"{url} has numbers such as {commas[0]}, with a decimal comma or a mark for thousands.\n"
                    "Save it with decimal points, and without marks for thousands."
                )
            separator, skipped, width = self._dialect([_QUOTED_COMMA.sub(r"\1.\2", line) for line in start], url)
            dialect |= {"separator": separator, "width": width, "decimal_comma": True}
        columns, has_header = _column_count(start, skipped, separator)
        parts: list[dict[str, Any]] = []
        rows, has_full_row = 0, False
        for number, line in enumerate(itertools.chain(start, lines), 1):
            data = line.encode(encoding)
            if number > skipped and _FILLED.search(line):
                if rows % self.shard_size == 0:
                    parts.append(part := {"start": offset, "line": number, "crc": 0})
                if columns > width and not has_full_row:
                    row = _QUOTED_COMMA.sub(r"\1.\2", line)
                    has_full_row = len(_cells(row, separator)) == columns
                    has_full_row &= has_header or row.count(separator) + 1 == columns
                part["crc"], part["end"] = zlib.crc32(data.rstrip(b"\r\n"), part["crc"]), offset + len(data)
                rows += 1
            offset += len(data)
        if has_full_row:
            dialect["width"] = columns
        return [part | dialect for part in parts]

    def _dialect(self, start: list[str], url: str) -> tuple[str, int, int]:
        """The separator, how many lines stand before the data, and the cells a row."""
        filled = [(number, line) for number, line in enumerate(start) if _FILLED.search(line)]
        # With decimal commas a row has as many commas as separators, so a comma comes last.
        separator = max(
            (*SEPARATORS[1:], ",", " "),
            key=lambda mark: sum(_mostly_numbers(_cells(line[:2000], mark)) for _, line in filled),
        )
        rows = [(number, _cells(line, separator)) for number, line in filled]
        numeric = [(number, cells) for number, cells in rows if _mostly_numbers(cells)]
        if numeric and numeric[0][1][0] == "" and (_counts_up(numeric[0][1]) or _counts_up(numeric[0][1][1:])):
            raise _first_column_error(url, "")
        if numeric and (self.header or _counts_up(numeric[0][1])) and self.header is not False:
            if self.header is None and _NUMBER.fullmatch(numeric[0][1][0]):
                raise UsageError(
                    f"line {numeric[0][0] + 1} of {url} counts 0, 1, 2, ..., which may be a header or data.\n"
                    "Set input.header = true or false."
                )
            if rows[0] == numeric[0] or _counts_up(numeric[0][1]):
                numeric.pop(0)
        if not numeric:
            raise UsageError(f"{url} has no row of numbers in its first lines. Each row is a label, then the values.")
        width = Counter(len(cells) for _, cells in numeric).most_common(1)[0][0]
        # A title may hold a number too.
        skipped = next(number for number, cells in numeric if len(cells) == width or _NUMBER.fullmatch(cells[0]))
        for number, cells in rows:
            if number < skipped and len(cells) == width and _has_label_elsewhere([cell.lower() for cell in cells]):
                raise _first_column_error(url, cells[0])
        if skipped > rows[0][0]:
            log.info("%s: the numbers start on line %d, and the lines above it are left out", url, skipped + 1)
        return separator, skipped, width


def _cells_with_commas(rows: list[str], separator: str) -> list[str]:
    if separator == ",":
        return [",".join(parts) for row in rows for parts in _QUOTED_COMMA.findall(row)]
    return [
        cell for row in rows if "," in row for cell in _cells(row, separator) if "," in cell and _NUMBER.fullmatch(cell)
    ]


def _column_count(start: list[str], skipped: int, separator: str) -> tuple[int, bool]:
    """That of the header, or else of most rows with their empty cells. And whether there is a header."""
    above = [line for line in start[:skipped] if _FILLED.search(line)]
    rows = [_QUOTED_COMMA.sub(r"\1.\2", line) for line in start[skipped:] if _FILLED.search(line)]
    if above and len(header := _cells(above[-1], separator)) >= len(_cells(rows[0], separator)) and all(header):
        return len(header), True
    return 0 if separator == " " else Counter(row.count(separator) + 1 for row in rows).most_common(1)[0][0], False


def _with_points(line: str, part: dict[str, Any]) -> str:
    """The row with decimal points in place of its decimal commas."""
    separator, has_commas = part["separator"], part.get("decimal_comma")
    if separator == ",":
        return _QUOTED_COMMA.sub(r"\1.\2", line) if has_commas else line
    if "." in line and (has_commas or "," in line):
        raise ValueError("the table has decimal commas, and this row has a point, which may mark thousands")
    if "," in line and not (has_commas or separator == ";"):
        raise ValueError("it has a decimal comma, and the first rows have none; save it with decimal points")
    return line.replace(",", ".")


def _has_label_elsewhere(header: list[str]) -> bool:
    if header[0] in (*_LABEL_NAMES, "y"):
        return False
    first, second, last = (re.sub(r"\d+", "", name) for name in (header[0], header[1], header[-1]))
    is_index = header[0] in ("", "id", "index", "unnamed: 0")
    return is_index or first == second != last or not _LABEL_NAMES.isdisjoint(header[1:])


def _first_column_error(url: str, name: str) -> UsageError:
    return UsageError(f"the first column of {url} is {name or 'unnamed'}, and must be the label. Move or remove it.")


def _encoding_and_mark(start: bytes) -> tuple[str, int]:
    """A codec that can start at any row and gives each byte back, and the length of the byte-order mark."""
    encoding = json.detect_encoding(start)
    mark = len("".encode(encoding))
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if start[0] == 0xFF else 'be'}", mark
    return "latin-1" if encoding.startswith("utf-8") else encoding, mark


def _lines(file: io.BufferedReader, encoding: str) -> Iterator[str]:
    return iter(io.TextIOWrapper(file, encoding, errors="replace", newline=""))


def _trimmed(line: str, separator: str) -> str:
    return line.rstrip(f" \r\n\x1a{separator}").replace('"', "")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in _trimmed(line, separator).split(separator.strip(" ") or None)]


def _mostly_numbers(cells: list[str]) -> bool:
    first = cells[:64]
    return len(cells) > 1 and 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in first) >= len(first)


def _counts_up(cells: list[str]) -> bool:
    """As the header that pandas gives to columns without names."""
    rest = cells[1:]
    starts = (1,) if cells[0] == "0" else () if _NUMBER.fullmatch(cells[0]) else (0, 1)
    return len(rest) > 2 and any(rest == [str(n) for n in range(at, at + len(rest))] for at in starts)


def _parse(line: str, separator: str) -> np.ndarray:
    values = np.loadtxt([_trimmed(line, separator)], delimiter=separator.strip(" ") or None, comments=None, ndmin=1)
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    return values
