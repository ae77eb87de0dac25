"""WebDataset tar shards."""

import io
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

from shardencode.media.buffers import Piece
from shardencode.media.tarstream import TarStream
from shardencode.shard import Shard
from shardencode.sinks.base import Columns, Files, Row, Sink, Stored
from shardencode.sinks.checked import checked_stream
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index, IndexWriter
from shardencode.sinks.members import (
    PLAIN_ARRAY_FORMATS,
    deserialise,
    escape,
    file_name,
    format_of,
    pieces_of,
    unescape,
)
from shardencode.sinks.readers import Decode, SpanReader
from shardencode.storage import PendingFile


class TarSink(Sink):
    """`type = "webdataset"`."""

    has_file_formats: ClassVar = True
    seeks_rows: ClassVar = True

    def names_of(self, shard: Shard) -> list[str]:
        return [f"{shard.name}.tar"]

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_Writer":
        names = {field.name: file_name(field) for field in self.schema.fields}
        return _Writer(files.create(self.names_of(shard)[0]), names, IndexWriter(shard, files.put_index))

    def read(self, stored: Stored, fields: list[Field] | None = None, ahead: bool = True) -> Iterator[tuple[str, Row]]:
        names = {file_name(field): field.name for field in (self.schema.fields if fields is None else fields)}
        file = stored.files[self.names_of(stored.shard)[0]]
        for key, members in _samples_in(checked_stream(self.store, file, ahead), file["size"]):
            row = {
                names[name]: deserialise(data, format_of(name), stored.form(names[name], key))
                for name, data in members.items()
                if name in names
            }
            yield key, row

    def reader(self, stored: Stored, fields: list[Field], index: Index | None) -> SpanReader | None:
        if not index:
            return None
        formats = {field.name: format_of(file_name(field)) for field in fields}
        decoders: dict[str, Decode] = {
            name: partial(_decode, form)
            for name, form in formats.items()
            if not (name in index.forms and form in PLAIN_ARRAY_FORMATS)
        }
        return SpanReader(self, stored, index, dict.fromkeys(formats, self.names_of(stored.shard)[0]), decoders)

    def members(self, shard: Shard, sizes: dict[str, int]) -> Iterator[tuple[str, dict[str, bytes]]]:
        """Of a tar that has no receipt yet."""
        entry = self.entry(self.names_of(shard)[0], sizes)
        return _samples_in(self.store.stream(entry), entry.size)


def _decode(form: str, data: memoryview, stored_as: dict[str, Any]) -> Any:
    return deserialise(bytes(data), form, stored_as)


def _samples_in(file: io.BufferedReader, size: int) -> Iterator[tuple[str, dict[str, bytes]]]:
    current = ""
    members: dict[str, bytes] = {}
    for member in TarStream(file, size):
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

    def __init__(self, file: PendingFile, names: dict[str, str], index: IndexWriter) -> None:
        self._file, self._index = file, index
        self._members = sorted((name, field, format_of(name)) for field, name in names.items())

    def write(self, keys: Sequence[str], columns: Columns) -> None:
        self._index.add_samples(keys, columns)
        members = [(name, field, pieces_of(columns[field], form)) for name, field, form in self._members]
        pieces: list[Piece] = []
        offset, add_value = self._file.tell(), self._index.add_value
        for key in keys:
            stem = escape(key, dots=True)
            for name, field, contents in members:
                before, data, after = next(contents)  # Only now, so that its two checksums read it from the cache.
                size = len(before) + len(data) + len(after)
                before, after = _header(f"{stem}.{name}", size) + before, after + _PADDING[: -size % 512]
                offset = add_value(field, offset, data, before, after)
                pieces += before, data, after
        self._file.write_lasting(pieces)

    def close(self, origins: Sequence[bytes] = ()) -> None:
        end = bytes(1024 + -(self._file.tell() + 1024) % tarfile.RECORDSIZE)
        self._index.add_frame(self._file.name, self._file.tell(), end)
        self._file.write(end)
        self._index.close(origins)


def _tarfile_header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size, info.mode, info.uname, info.gname = size, 0o444, "bigdata", "bigdata"
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


_PADDING = bytes(512)
_BLANK = _tarfile_header("", 0)
_MODE_AND_OWNER, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[156:]
_BLANK_SUM = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + _REST)


def _header(name: str, size: int) -> bytes:
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        return _tarfile_header(name, size)
    spelled, (middle, total) = name.encode(), _after_name(size)
    # Adler-32's low half is one more than the sum of the bytes.
    return b"%b%b%06o\0 %b" % (spelled.ljust(100, b"\0"), middle, total + (zlib.adler32(spelled) & 0xFFFF) - 1, _REST)


@lru_cache(maxsize=1024)
def _after_name(size: int) -> tuple[bytes, int]:
    """A header's bytes between the name and the checksum, and the sum of all but the name."""
    digits = b"%011o\0" % size
    return _MODE_AND_OWNER + digits + _TIME, _BLANK_SUM + sum(digits)
