"""WebDataset tar shards."""

import tarfile
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar

from shardencode.media.buffers import LARGE
from shardencode.media.tarstream import TarStream
from shardencode.shard import Shard
from shardencode.sinks.base import Files, Row, Sink, Stored
from shardencode.sinks.members import deserialise, escape, file_name, format_of, pieces_of, unescape
from shardencode.storage import PendingFile


class TarSink(Sink):
    """`type = "webdataset"`."""

    has_file_formats: ClassVar = True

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
    """Writes the bytes that webdataset's TarWriter does with `mtime=0`, in the PAX format.

    That class, and tarfile below it, copy each member twice, keep every header, and hold the GIL for long to make one.
    """

    def __init__(self, file: PendingFile, names: dict[str, str]) -> None:
        self._file = file
        self._members = sorted((name, field, format_of(name)) for field, name in names.items())

    def write(self, key: str, row: Row) -> None:
        stem, small = escape(key, dots=True), list[bytes | memoryview]()
        for name, field, form in self._members:
            before, data, after = pieces_of(row[field], form)
            size = len(before) + len(data) + len(after)
            small += _header(f"{stem}.{name}", size), before
            if len(data) >= LARGE:
                self._file.write_lasting(b"".join(small), data)
                small, data = [], b""
            small += data, after, bytes(-size % 512)
        self._file.write_lasting(b"".join(small))

    def close(self) -> None:
        self._file.write(bytes(1024 + -(self._file.tell() + 1024) % tarfile.RECORDSIZE))


def _tarfile_header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size, info.mode, info.uname, info.gname = size, 0o444, "bigdata", "bigdata"
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


_BLANK = _tarfile_header("", 0)
_MODE_AND_OWNER, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[156:]
_BLANK_SUM = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + _REST)


def _header(name: str, size: int) -> bytes:
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        return _tarfile_header(name, size)
    spelled, digits = name.encode(), b"%011o\0" % size
    # Adler-32's low half is one more than the sum of the bytes.
    checksum = b"%06o\0 " % (_BLANK_SUM + (zlib.adler32(spelled + digits) & 0xFFFF) - 1)
    return b"".join((spelled.ljust(100, b"\0"), _MODE_AND_OWNER, digits, _TIME, checksum, _REST))
