"""A `.npy` array for each shard and field. Fields that are not arrays go into JSON Lines."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardencode.media.arrays import bytes_of
from shardencode.media.buffers import Piece
from shardencode.sinks.base import row_bytes
from shardencode.sinks.columns import ColumnSink
from shardencode.sinks.fields import Field
from shardencode.sinks.members import json_text, json_value, npy_header
from shardencode.sinks.readers import Decode

HEADER_SIZE = 128


class NpySink(ColumnSink):
    """`type = "npy"`."""

    def extension(self, field: Field) -> str:
        return "npy" if field.is_array else "jsonl"

    def head_size(self, field: Field) -> int:
        return HEADER_SIZE if field.is_array else 0

    def head(self, first: np.ndarray, count: int) -> bytes:
        return npy_header(first.dtype.str, (count, *first.shape), HEADER_SIZE)

    def encode(self, field: Field, value: Any) -> Piece:
        return bytes_of(value) if field.is_array else f"{json_text(value)}\n".encode()

    def decoder(self, field: Field) -> Decode | None:
        return None if field.is_array else lambda line, _: json_value(bytes(line))

    def read_column(self, field: Field, file: io.BufferedReader, forms: Iterator[dict[str, Any]]) -> Iterator[Any]:
        if not field.is_array:
            yield from map(json_value, file)
            return
        for form in forms:
            data = file.read(row_bytes(form))
            yield np.frombuffer(bytearray(data), form["dtype"]).reshape(form["shape"])
