"""A CSV file without a header for each shard and field. An array is one flat row, anything else one cell."""

import csv
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from shardencode.sinks.base import Files
from shardencode.sinks.columns import Column, ColumnSink
from shardencode.sinks.fields import Field
from shardencode.sinks.members import json_text, json_value
from shardencode.storage import Entry, PendingFile


class CsvSink(ColumnSink):
    """`type = "csv"`."""

    def extension(self, field: Field) -> str:
        return "csv"

    def open_column(self, field: Field, name: str, files: Files) -> Column:
        return _Rows(files.create(name), field.is_array)

    def read_column(self, field: Field, entry: Entry, forms: Iterator[dict[str, Any]]) -> Iterator[Any]:
        lines = io.TextIOWrapper(self.store.stream(entry), "utf-8", newline="")
        if field.is_array:
            for line, form in zip(lines, forms, strict=True):
                yield np.array(orjson.loads(f"[{line}]"), form["dtype"]).reshape(form["shape"])
        else:
            csv.field_size_limit(1 << 30)
            for (cell,), form in zip(csv.reader(lines), forms, strict=True):
                yield cell if form["kind"] == "text" else json_value(cell)


class _Rows:
    """One field's file."""

    def __init__(self, file: PendingFile, is_array: bool) -> None:
        self._file, self._is_array = file, is_array

    def append(self, value: Any) -> None:
        if self._is_array:
            # orjson writes the shortest digits that read back exactly, far faster than repr.
            numbers = orjson.dumps(np.ascontiguousarray(value).reshape(-1), option=orjson.OPT_SERIALIZE_NUMPY)
            self._file.write(memoryview(numbers)[1:-1])
        else:
            text = value if isinstance(value, str) else json_text(value)
            self._file.write(('"' + text.replace('"', '""') + '"').encode("utf-8", "replace"))
        self._file.write(b"\n")

    def close(self) -> None:
        pass
