"""A CSV file without a header for each shard and field. An array is one flat row, anything else one cell.

Text that a spreadsheet would take for a formula gets an apostrophe in front. Its row ends in CR LF and all others in
LF, so a reader knows the apostrophe from one that the text has, whichever release wrote the file.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from shardencode.sinks.columns import ColumnSink
from shardencode.sinks.fields import Field
from shardencode.sinks.members import json_text, json_value
from shardencode.sinks.readers import Decode

_FORMULA = re.compile(r"[\s']*[-=+@\uff0d\uff1d\uff0b\uff20]")  # Also in full width.


def as_text(cell: str) -> str:
    """So that a spreadsheet takes it for no formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


class CsvSink(ColumnSink):
    """`type = "csv"`."""

    def extension(self, field: Field) -> str:
        return "csv"

    def encode(self, field: Field, value: Any) -> bytes:
        if field.is_array:
            # orjson writes the shortest digits that read back exactly, far faster than repr.
            numbers = orjson.dumps(np.ascontiguousarray(value).reshape(-1), option=orjson.OPT_SERIALIZE_NUMPY)
            return b"".join((memoryview(numbers)[1:-1], b"\n"))
        text = value if isinstance(value, str) else json_text(value)
        start, end = ("\"'", '"\r\n') if isinstance(value, str) and _FORMULA.match(text) else ('"', '"\n')
        return (start + text.replace('"', '""') + end).encode("utf-8", "replace")

    def decoder(self, field: Field) -> Decode:
        return _array if field.is_array else _cell

    def read_column(self, field: Field, file: io.BufferedReader, forms: Iterator[dict[str, Any]]) -> Iterator[Any]:
        yield from (self.decoder(field)(memoryview(row), form) for row, form in zip(_rows(file), forms, strict=True))


def _rows(file: io.BufferedReader) -> Iterator[bytes]:
    """A line ends its row unless a quote is open."""
    lines, quotes = [], 0
    for line in file:
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0:
            yield b"".join(lines)
            lines = []


def _array(row: memoryview, form: dict[str, Any]) -> np.ndarray:
    return np.array(orjson.loads(b"".join((b"[", row, b"]"))), form["dtype"]).reshape(form["shape"])


def _cell(row: memoryview, form: dict[str, Any]) -> Any:
    text = str(row[2:-3] if row[-2:] == b"\r\n" else row[1:-2], "utf-8").replace('""', '"')
    return text if form["kind"] == "text" else json_value(text)
