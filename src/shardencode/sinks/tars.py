"""WebDataset tar shards."""

import tarfile
from collections.abc import Iterator
from typing import Any

from shardencode.shard import Shard
from shardencode.sinks.base import Files, Row, Sink, Stored
from shardencode.sinks.members import deserialise, escape, file_name, format_of, serialise, unescape
from shardencode.storage import PendingFile
from shardencode.tarstream import TarStream


class TarSink(Sink):
    def names_of(self, shard: Shard) -> list[str]:
        return [f"{shard.name}.tar"]

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_Writer":
        return _Writer(
            files.create(self.names_of(shard)[0]), {field.name: file_name(field) for field in self.schema.fields}
        )

    def read(self, stored: Stored) -> Iterator[tuple[str, Row]]:
        fields = {file_name(field): field.name for field in self.schema.fields}
        for key, members in self.members(stored.shard, stored.sizes):
            row = {
                fields[name]: deserialise(data, format_of(name), stored.forms[fields[name]])
                for name, data in members.items()
                if name in fields
            }
            yield key, row

    def members(self, shard: Shard, sizes: dict[str, int]) -> Iterator[tuple[str, dict[str, bytes]]]:
        entry = self.entry(self.names_of(shard)[0], sizes)
        current = ""
        members: dict[str, bytes] = {}
        for member in TarStream(self.store.stream(entry), entry.size):
            dot = member.name.find(".", member.name.rfind("/") + 1)
            key, name = member.name[:dot], member.name[dot + 1 :]
            if members and (key != current or name in members):
                yield unescape(current), members
                members = {}
            current, members[name] = key, member.data or b""
        if members:
            yield unescape(current), members


class _Writer:
    def __init__(self, file: PendingFile, names: dict[str, str]) -> None:
        from webdataset import TarWriter

        self._members = [(field, name, format_of(name)) for field, name in names.items()]
        self._tar = TarWriter(_Discard(), encoder=False, mtime=0)
        # TarWriter's own stream copies each member 16 kB at a time, and its USTAR headers cannot hold long names.
        self._tar.tarstream = tarfile.TarFile(mode="w", fileobj=file, encoding="utf-8", copybufsize=1 << 30)  # type: ignore[arg-type]

    def write(self, key: str, row: Row) -> None:
        sample = {name: serialise(row[field], form) for field, name, form in self._members}
        self._tar.write({"__key__": escape(key, dots=True), **sample})
        self._tar.tarstream.members.clear()  # tarfile would keep every header.

    def close(self) -> None:
        self._tar.close()


class _Discard:
    def write(self, data: bytes) -> None:
        pass
