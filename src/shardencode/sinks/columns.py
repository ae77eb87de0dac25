"""Sinks with one file for each shard and field, whose rows line up with a file of keys."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, Protocol

from shardencode.errors import ShardFailed, UsageError
from shardencode.shard import Shard
from shardencode.sinks.base import Files, Row, Sink, Stored
from shardencode.sinks.fields import Field
from shardencode.storage import Entry

_NAMES = re.compile(r"(?:[\w.=/-]|\{(?:shard|field|split|ordinal)\})+")


class Column(Protocol):
    """Takes one field's values in order."""

    def append(self, value: Any) -> None: ...

    def close(self) -> None: ...


class ColumnSink(Sink):
    """A sink with a file for each field of a shard, and one for its keys."""

    names: str = "{shard}.{field}"  # The pattern of the files' names.

    takes_shapes: ClassVar = False

    def extension(self, field: Field) -> str:
        raise NotImplementedError

    def open_column(self, field: Field, name: str, files: Files) -> Column:
        raise NotImplementedError

    def read_column(self, field: Field, entry: Entry, forms: Iterator[dict[str, Any]]) -> Iterator[Any]:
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

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_Writer":
        return _Writer(self, shard, files)

    def keys(self, stored: Stored) -> list[str]:
        entry = self.entry(self.name(stored.shard, None), stored.sizes)
        return list(json.loads(b"".join(self.store.blocks(entry))))

    def read(self, stored: Stored) -> Iterator[tuple[str, Row]]:
        if not stored.count:
            return
        fields, keys, columns = self.schema.fields, self.keys(stored), []
        for field in fields:
            entry = self.entry(self.name(stored.shard, field), stored.sizes)
            columns.append(self.read_column(field, entry, map(partial(stored.form, field.name), keys)))
        for key, *values in zip(keys, *columns, strict=True):
            yield key, {field.name: value for field, value in zip(fields, values, strict=True)}


def field_stem(name: str) -> str:
    return re.sub(r"\.(npy|npz|pth|pt|csv)$", "", name).replace("/", ".")


class _Writer:
    """A shard without samples gets no files, since nothing says what shape its rows would have."""

    def __init__(self, sink: ColumnSink, shard: Shard, files: Files) -> None:
        self._sink, self._shard, self._files = sink, shard, files
        self._columns: dict[str, Column] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._keys: list[str] = []

    def write(self, key: str, row: Row) -> None:
        for field in self._sink.schema.fields:
            value = row[field.name]
            if not self._keys:
                name = self._sink.name(self._shard, field)
                self._columns[field.name] = self._sink.open_column(field, name, self._files)
            if field.is_array and self._shapes.setdefault(field.name, value.shape) != value.shape:
                raise ShardFailed(
                    f"{field.name} has the shape {value.shape} for {key}, and {self._shapes[field.name]} before it.\n"
                    "Rows of different shapes need output.type = webdataset, parquet or files."
                )
            self._columns[field.name].append(value)
        self._keys.append(key)

    def close(self) -> None:
        for column in self._columns.values():
            column.close()
        if self._keys:
            self._files.create(self._sink.name(self._shard, None)).write(json.dumps(self._keys).encode())
