"""A `.npy` array for each shard and field. Fields that are not arrays go into JSON Lines."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardencode.sinks.base import Files, row_bytes
from shardencode.sinks.columns import Column, ColumnSink
from shardencode.sinks.fields import Field
from shardencode.sinks.members import json_text, json_value, npy_header
from shardencode.storage import Entry, PendingFile

HEADER_SIZE = 128


class NpySink(ColumnSink):
    """`type = "npy"`."""

    def extension(self, field: Field) -> str:
        return "npy" if field.is_array else "jsonl"

    def open_column(self, field: Field, name: str, files: Files) -> Column:
        return _Array(files.create(name, HEADER_SIZE)) if field.is_array else _Lines(files.create(name))

    def read_column(self, field: Field, entry: Entry, forms: Iterator[dict[str, Any]]) -> Iterator[Any]:
        if not field.is_array:
            yield from map(json_value, self.store.stream(entry))
            return
        file = self.store.stream(entry, HEADER_SIZE)
        for form in forms:
            data = file.read(row_bytes(form))
            yield np.frombuffer(bytearray(data), form["dtype"]).reshape(form["shape"])


class _Array:
    """An .npy file, whose header gets its row count last."""

    def __init__(self, file: PendingFile) -> None:
        self._file, self._rows = file, 0
        file.write(bytes(HEADER_SIZE))

    def append(self, value: np.ndarray) -> None:
        self._dtype, self._shape = value.dtype.str, value.shape
        self._file.write(value.tobytes())
        self._rows += 1

    def close(self) -> None:
        self._file.replace_head(npy_header(self._dtype, (self._rows, *self._shape), HEADER_SIZE))


class _Lines:
    """A JSON Lines file, for a field that is no array."""

    def __init__(self, file: PendingFile) -> None:
        self._file = file

    def append(self, value: Any) -> None:
        self._file.write(f"{json_text(value)}\n".encode())

    def close(self) -> None:
        pass
