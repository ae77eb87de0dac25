"""Sinks with one file for each shard and field, whose rows line up with a file of keys."""

import copy
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

from shardencode.errors import ShardFailed, UsageError
from shardencode.media.buffers import Piece
from shardencode.shard import Shard
from shardencode.sinks.base import Columns, Files, Row, Sink, Stored
from shardencode.sinks.checked import checked_blocks, checked_stream
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index, IndexWriter
from shardencode.sinks.readers import Decode, SpanReader
from shardencode.storage import PendingFile

_NAMES = re.compile(r"(?:[\w.=/-]|\{(?:shard|field|split|ordinal)\})+")


class ColumnSink(Sink):
    """A sink with a file for each field of a shard, and one for its keys."""

    names: str = "{shard}.{field}"  # The pattern of the files' names.

    takes_shapes: ClassVar = False
    seeks_rows: ClassVar = True

    def extension(self, field: Field) -> str:
        raise NotImplementedError

    def head_size(self, field: Field) -> int:
        """Of the bytes that stand before the first value."""
        return 0

    def head(self, first: Any, count: int) -> bytes:
        """Those bytes, from the first value and the number of values."""
        raise NotImplementedError

    def encode(self, field: Field, value: Any) -> Piece:
        raise NotImplementedError

    def decoder(self, field: Field) -> Decode | None:
        """For what `encode` gave. None if that is an array's own bytes."""
        raise NotImplementedError

    def read_column(self, field: Field, file: io.BufferedReader, forms: Iterator[dict[str, Any]]) -> Iterator[Any]:
        """A value for each row's form."""
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        if (
            not _NAMES.fullmatch(self.names)
            or "{field}" not in self.names
            or {"", ".", ".."} & {*self.names.split("/")}
        ):
            raise UsageError(
                f"{self.where}.names must be a relative file name with {{field}} in it. "
                "It may also hold {shard}, {split} and {ordinal}."
            )

    def check_fields(self) -> None:
        stems = [field_stem(field.name) for field in self.schema.fields]
        if len({"keys", *stems}) <= len(stems):
            raise UsageError("two of output.fields would share a file, or one is named keys. Rename it.")

    def name(self, shard: Shard, field: Field | None) -> str:
        """The file of a field, or of the keys."""
        stem, extension = (field_stem(field.name), self.extension(field)) if field else ("keys", "json")
        filled = self.names.format(shard=shard.name, field=stem, split=shard.split, ordinal=f"{shard.ordinal:03d}")
        return f"{filled}.{extension}"

    def names_of(self, shard: Shard) -> list[str]:
        return [self.name(shard, field) for field in (*self.schema.fields, None)]

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_ColumnWriter":
        return _ColumnWriter(self, shard, files)

    def keys(self, stored: Stored) -> list[str]:
        return list(json.loads(b"".join(checked_blocks(self.store, stored.files[self.name(stored.shard, None)]))))

    def read(self, stored: Stored, fields: list[Field] | None = None, ahead: bool = True) -> Iterator[tuple[str, Row]]:
        if not stored.count:
            return
        fields, keys, columns = self.schema.fields if fields is None else fields, self.keys(stored), []
        for field in fields:
            file = checked_stream(self.store, stored.files[self.name(stored.shard, field)], ahead)
            file.read(self.head_size(field))
            columns.append(self.read_column(field, file, map(partial(stored.form, field.name), keys)))
        for key, *values in zip(keys, *columns, strict=True):
            yield key, {field.name: value for field, value in zip(fields, values, strict=True)}

    def reader(self, stored: Stored, fields: list[Field], index: Index | None) -> SpanReader | None:
        files = {field.name: self.name(stored.shard, field) for field in fields}
        decoders = {field.name: decoder for field in fields if (decoder := self.decoder(field))}
        return SpanReader(self, stored, index, files, decoders) if index else None


def field_stem(name: str) -> str:
    return re.sub(r"\.(npy|npz|pth|pt|csv)$", "", name).replace("/", ".")


class _ColumnWriter:
    """A shard without samples gets no files, since nothing says what shape its rows would have."""

    def __init__(self, sink: ColumnSink, shard: Shard, files: Files) -> None:
        self._sink, self._shard, self._files = sink, shard, files
        self._index = IndexWriter(shard, files.put_index)
        self._columns: dict[str, PendingFile] = {}
        self._first: Row = {}
        self._keys: list[str] = []

    def write(self, keys: Sequence[str], columns: Columns) -> None:
        self._index.add_samples(keys, columns)
        for field in self._sink.schema.fields:
            values = columns[field.name]
            if not self._keys:
                head_size, self._first[field.name] = self._sink.head_size(field), copy.copy(values[0])
                self._columns[field.name] = self._files.create(self._sink.name(self._shard, field), head_size)
                self._columns[field.name].write(bytes(head_size))
            if field.is_array:
                _check_shapes(field.name, keys, values, self._first[field.name].shape)
            file, pieces = self._columns[field.name], [self._sink.encode(field, value) for value in values]
            offset = file.tell()
            for piece in pieces:
                offset = self._index.add_value(field.name, offset, piece)
            file.write_lasting(pieces)
        self._keys += keys

    def close(self, origins: Sequence[bytes] = ()) -> None:
        if not self._keys:
            return
        for field in filter(self._sink.head_size, self._sink.schema.fields):
            file, head = self._columns[field.name], self._sink.head(self._first[field.name], len(self._keys))
            file.replace_head(head)
            self._index.add_frame(file.name, 0, head)
        name, keys = self._sink.name(self._shard, None), json.dumps(self._keys).encode()
        self._files.create(name).write(keys)
        self._index.add_frame(name, 0, keys)
        self._index.close(origins)


def _check_shapes(name: str, keys: Sequence[str], arrays: Sequence[Any], shape: tuple[int, ...]) -> None:
    for key, array in zip(keys, arrays, strict=True):
        if array.shape != shape:
            raise ShardFailed(
                f"{name} has the shape {array.shape} for {key}, and {shape} before it.\n"
                "Rows of different shapes need output.type = webdataset, parquet or files."
            )
