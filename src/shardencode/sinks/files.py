"""One file for each sample and field. The field `att.npz` of the key `42` is `att/42.npz`."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

from shardencode.errors import UsageError
from shardencode.shard import Shard
from shardencode.sinks.base import Files, Row, Sink, Stored
from shardencode.sinks.members import deserialise, escape, file_name, format_of, serialise, unescape
from shardencode.storage import in_parallel

_MAX_NAME_BYTES = 240


class FilesSink(Sink):
    """`type = "files"`."""

    array_name: str = "feat"  # The array's name in an .npz or .safetensors file.

    has_file_formats: ClassVar = True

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

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_Writer":
        return _Writer(self, self._middle(shard), files)

    def read(self, stored: Stored) -> Iterator[tuple[str, Row]]:
        middle, (folder, form) = self._middle(stored.shard), next(iter(self.places.values()))
        start = f"{folder}/{middle}"
        stems = [name[len(start) : -len(form) - 1] for name in stored.sizes if name.startswith(start)]

        def load(stem: str) -> tuple[str, Row]:
            row = {}
            for field, (folder, form) in self.places.items():
                data = b"".join(self.store.blocks(self.entry(f"{folder}/{middle}{stem}.{form}", stored.sizes)))
                row[field] = deserialise(data, format_of(form), stored.form(field, unescape(stem)))
            return unescape(stem), row

        return in_parallel(load, stems, 16 if self.store.remote else 1)

    def _middle(self, shard: Shard) -> str:
        """Where two shards may hold the same key, each gets its own folder."""
        return "" if self.schema.unique_keys else f"{shard.name}/"


class _Writer:
    """Hands each value to the pool as a file."""

    def __init__(self, sink: FilesSink, middle: str, files: Files) -> None:
        self._sink, self._middle, self._files = sink, middle, files

    def write(self, key: str, row: Row) -> None:
        stem = self._middle + escape(key, dots=False)
        for field, (folder, form) in self._sink.places.items():
            content = partial(serialise, row[field], format_of(form), self._sink.array_name)
            self._files.put(f"{folder}/{stem}.{form}", content)

    def close(self) -> None:
        pass
