"""WebDataset tar shards."""

import io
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
                fields[name]: deserialise(data, format_of(name), stored.form(fields[name], key))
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
        self._tar = TarWriter(io.BytesIO(), encoder=False, mtime=0)
        self._tar.tarstream = _Archive(file)

    def write(self, key: str, row: Row) -> None:
        sample = {name: serialise(row[field], form) for field, name, form in self._members}
        self._tar.write({"__key__": escape(key, dots=True), **sample})

    def close(self) -> None:
        self._tar.close()


class _Archive:
    """The bytes that tarfile writes in PAX format, for members that differ only in name and size.

    tarfile's stream copies each member 16 kB at a time, keeps every header, and holds the GIL for long to make one.
    """

    def __init__(self, file: PendingFile) -> None:
        self._file = file
        self._template, self._template_sum = b"", 0

    def addfile(self, info: tarfile.TarInfo, data: io.BytesIO) -> None:
        if self._template and len(info.name) <= 100 and info.name.isascii() and info.size < 8**11:
            name, size, old = info.name.encode().ljust(100, b"\0"), b"%011o\0" % info.size, self._template
            checksum = b"%06o\0 " % (self._template_sum + sum(name) + sum(size))
            self._file.write(b"".join((name, old[100:124], size, old[136:148], checksum, old[156:])))
        else:
            self._file.write(info.tobuf(tarfile.PAX_FORMAT, "utf-8"))
            self._template = old = info.tobuf(tarfile.PAX_FORMAT)[-512:]
            self._template_sum = sum(old[100:124] + old[136:148] + b" " * 8 + old[156:])
        self._file.write(data.getvalue())
        self._file.write(bytes(-info.size % 512))

    def close(self) -> None:
        self._file.write(bytes(1024 + -(self._file.tell() + 1024) % tarfile.RECORDSIZE))
