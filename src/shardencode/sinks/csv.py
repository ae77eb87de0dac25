"""A CSV file without a header for each shard and field. An array is one flat row, anything else one cell."""

import csv
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from shardencode.sinks.columns import ColumnSink
from shardencode.sinks.fields import Field
from shardencode.sinks.members import json_text, json_value
from shardencode.sinks.readers import Decode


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
        return ('"' + text.replace('"', '""') + '"\n').encode("utf-8", "replace")

    def decoder(self, field: Field) -> Decode:
        if field.is_array:
            return _array
        return lambda line, form: _value(str(line[1:-2], "utf-8").replace('""', '"'), form)

    def read_column(self, field: Field, file: io.BufferedReader, forms: Iterator[dict[str, Any]]) -> Iterator[Any]:
        if field.is_array:
            yield from (_array(line, form) for line, form in zip(file, forms, strict=True))
            return
        csv.field_size_limit(1 << 30)
        for (cell,), form in zip(csv.reader(io.TextIOWrapper(file, "utf-8", newline="")), forms, strict=True):
            yield _value(cell, form)


def _array(line: bytes | memoryview, form: dict[str, Any]) -> np.ndarray:
    return np.array(orjson.loads(b"".join((b"[", line, b"]"))), form["dtype"]).reshape(form["shape"])


def _value(cell: str, form: dict[str, Any]) -> Any:
    return cell if form["kind"] == "text" else json_value(cell)
