"""One file for each sample and field. The field `att.npz` of the key `42` is `att/42.npz`."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from shardencode.errors import UsageError
from shardencode.shard import Shard
from shardencode.sinks.base import Columns, Files, Reader, Row, Samples, Sink, Stored
from shardencode.sinks.checked import damaged
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index, IndexWriter
from shardencode.sinks.members import deserialise, escape, file_name, format_of, serialise, unescape
from shardencode.storage import in_parallel

_MAX_NAME_BYTES = 240


class FilesSink(Sink):
    """`type = "files"`."""

    array_name: str = "feat"  # The array's name in an .npz or .safetensors file.

    has_file_formats: ClassVar = True
    seeks_rows: ClassVar = True

    def check_fields(self) -> None:
        if len(set(self.folders())) < len(self.places):
            raise UsageError(
                "two of output.fields differ only in their extension, and would share a folder. Rename one."
            )

    @cached_property
    def places(self) -> dict[str, tuple[str, str]]:
        """Each field's folder and extension."""
        names = {field.name: file_name(field) for field in self.schema.fields}
        return {field: (name.rpartition(".")[0] or name, name.rpartition(".")[2]) for field, name in names.items()}

    def names_of(self, shard: Shard) -> list[str]:
        return []

    def folders(self) -> list[str]:
        return [folder for folder, _ in self.places.values()]

    def key_problem(self, key: str) -> str | None:
        parts = escape(key, dots=False).encode().split(b"/")
        if max(map(len, parts)) > _MAX_NAME_BYTES or sum(map(len, parts)) > 3 * _MAX_NAME_BYTES:
            return f"key too long: a file name holds {_MAX_NAME_BYTES} bytes of it"
        return None

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_FilesWriter":
        return _FilesWriter(self, self._middle(shard), files, IndexWriter(shard, files.put_index))

    def read(self, stored: Stored, fields: list[Field] | None = None, ahead: bool = True) -> Iterator[tuple[str, Row]]:
        return self.reader(stored, self.schema.fields if fields is None else fields, None).rows(range(stored.count))

    def reader(self, stored: Stored, fields: list[Field], index: Index | None) -> "_FilesReader":
        return _FilesReader(self, self._middle(stored.shard), stored, fields)

    def _middle(self, shard: Shard) -> str:
        """Where two shards may hold the same key, each gets its own folder."""
        return "" if self.schema.unique_keys else f"{shard.name}/"


class _FilesReader(Reader):
    """The receipt has a checksum for each value, so this needs no index."""

    def __init__(self, sink: FilesSink, middle: str, stored: Stored, fields: list[Field]) -> None:
        folder, form = next(iter(sink.places.values()))
        start = f"{folder}/{middle}"
        self._stems = [name[len(start) : -len(form) - 1] for name in stored.files if name.startswith(start)]
        if len(self._stems) != stored.count:
            flaw = f"has a receipt for shard {stored.shard.name} that does not list the files of all its samples"
            raise damaged(sink.store, "", flaw)
        self._sink, self._middle = sink, middle
        # The receipt's list of files is large, and a Loader has many shards open.
        self._stored = replace(stored, files={})
        self._digests = {
            field.name: np.array([stored.files[self._name(field.name, stem)]["sha256"] for stem in self._stems], "S16")
            for field in fields
        }

    def rows(self, rows: Sequence[int]) -> Samples:
        return in_parallel(self._load, rows, 8 if self._sink.store.remote and self._digests else 1)

    def _name(self, field: str, stem: str) -> str:
        folder, form = self._sink.places[field]
        return f"{folder}/{self._middle}{stem}.{form}"

    def _load(self, number: int) -> tuple[str, Row]:
        store, stem, row = self._sink.store, self._stems[number], {}
        for field, digests in self._digests.items():
            name = self._name(field, stem)
            if (data := store.read(name)) is None:
                raise damaged(store, name, "is missing")
            if not hashlib.sha256(data).hexdigest().startswith(digests[number].decode()):
                raise damaged(store, name)
            row[field] = deserialise(data, format_of(name), self._stored.form(field, unescape(stem)))
        return unescape(stem), row


class _FilesWriter:
    """Hands each value to the pool as a file."""

    def __init__(self, sink: FilesSink, middle: str, files: Files, index: IndexWriter) -> None:
        self._sink, self._middle, self._files, self._index = sink, middle, files, index

    def write(self, keys: Sequence[str], columns: Columns) -> None:
        self._index.add_samples(keys, columns)
        for at, key in enumerate(keys):
            stem = self._middle + escape(key, dots=False)
            for field, (folder, form) in self._sink.places.items():
                content = partial(serialise, columns[field][at], format_of(form), self._sink.array_name)
                self._files.put(f"{folder}/{stem}.{form}", content)

    def close(self, origins: Sequence[bytes] = ()) -> None:
        self._index.close(origins)
