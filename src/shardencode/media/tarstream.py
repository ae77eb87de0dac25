"""A strict, streaming tar reader.

Python's tarfile takes a tar that is cut or damaged at a header for a shorter healthy one.
"""

import io
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shardencode.media.containers import DECOMPRESSION_ERRORS, decompressor, other_kind
from shardencode.reasons import Reason, over_limit

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MAX_HEADER_DATA = 4 << 20
_FREE_EXPANSION = 512 << 20
_RECORD_SIZES = (10240, *(1 << power for power in range(14, 21)))


class DamagedTar(Exception):
    """The message completes the sentence "NAME is damaged: ..."."""


class NotATar(DamagedTar):
    """It is a healthy file of another kind. The message completes "NAME is ..."."""


class TarTooLarge(Exception):
    """It unpacks to more than `max_expansion` allows."""


@dataclass(slots=True)
class Member:
    """A file or a link in a tar."""

    name: str  # Its path.
    size: int  # As its header says.
    data: bytes | None = None  # None for a link, or with a `problem`.
    link: str | None = None  # The name that it points to, if it is a link.
    symbolic: bool = False  # That name starts at its own folder.
    problem: Reason | str | None = None  # Why it has no data.


class TarStream:
    """The files and links of a tar, compressed or not. Iteration ends normally only if the tar is whole."""

    def __init__(
        self, file: io.BufferedReader, size: int, *, max_member: int | None = None, max_expansion: int | None = None
    ) -> None:
        self._file: Any = file
        self._offset = 0
        self._max_member = math.inf if max_member is None else max_member
        self._max_offset = max(size * max_expansion, _FREE_EXPANSION) if max_expansion else math.inf
        start = file.peek(_BLOCK)[:_BLOCK]
        if _stated_size(start) is None and (opener := decompressor(start)):
            self._file = opener(file)

    def __iter__(self) -> Iterator[Member]:
        return self.members()

    def members(self, on_gap: Callable[[str], None] | None = None) -> Iterator[Member]:
        """With `on_gap`, a damaged header is reported there, and reading goes on at the next sound one."""
        extended: dict[bytes, bytes] = {}
        while found := self._next_header(on_gap):
            header, size = found
            kind = header[156:157]
            if kind == b"0" and not extended and size <= self._max_member and (name := _name(header))[-1:] != b"/":
                yield Member(_text(name), size, self._data(size))  # Nearly all are such, so they are spared the rest.
                continue
            if kind in b"xXgLK":
                if size > _MAX_HEADER_DATA:
                    raise DamagedTar(f"the extended header before byte {self._offset:,} claims {size:,} bytes")
                data = self._data(size)
                if kind in b"xX":
                    extended |= self._pax(data)
                elif kind != b"g":
                    extended[b"path" if kind == b"L" else b"linkpath"] = data.rstrip(b"\0")
                continue
            pax, extended = extended, {}
            name = pax.get(b"GNU.sparse.name") or pax.get(b"path") or _name(header)
            member = Member(_text(name), int(pax[b"size"]) if pax.get(b"size", b"").isdigit() else size)
            if kind in b"12":
                member.link = _text(pax.get(b"linkpath") or header[157:257].partition(b"\0")[0])
                member.symbolic = kind == b"2"
            elif kind in b"3456":
                continue
            elif kind in b"DV" or name.endswith(b"/"):
                self._skip(member.size)
                continue
            elif kind not in b"07\0" or (pax and any(key.startswith(b"GNU.sparse") for key in pax)):
                more_holes = kind == b"S" and header[482]
                while more_holes:
                    more_holes = self._data(_BLOCK)[504]
                self._skip(member.size)
                member.problem = f"unsupported member: {member.name} is sparse or split; pack it again without"
            elif member.size > self._max_member:
                self._skip(member.size)
                member.problem = over_limit(
                    "max_sample_mb", f"sample too large: {member.name} has {member.size:,} bytes, over"
                )
            else:
                member.data = self._data(member.size)
            yield member
        if extended:
            raise DamagedTar("its last member has a long name and nothing else")

    def _next_header(self, on_gap: Callable[[str], None] | None) -> tuple[bytes, int] | None:
        """With the size that it states."""
        start = self._offset
        block = self._read(_BLOCK)
        if (size := _stated_size(block)) is not None:
            return block, size
        if block == _ZEROS:
            while block and not any(block):
                block = self._read(_BLOCK)
            if not block:
                self._check_padding(start)
                return None
            cause = f"data follows the end marker at byte {start:,}, so it is two tars joined or has a hole"
        elif start == 0 and (kind := other_kind(block)):
            raise NotATar(kind)
        elif start == 0 and not on_gap:
            what = (
                "empty"
                if not block
                else "HTML or XML"
                if block[:1] == b"<"
                else "cut short or damaged in its first header"
            )
            raise DamagedTar(f"it is {what}, and cannot be read as a tar")
        elif len(block) < _BLOCK:
            raise DamagedTar(f"it is truncated at byte {self._offset:,}, with no end marker")
        else:
            cause = f"the header at byte {start:,} has a wrong checksum"
        if not on_gap:
            raise DamagedTar(cause)
        on_gap(cause)
        while block and (size := _stated_size(block)) is None:
            block = self._read(_BLOCK)
        return None if size is None else (block, size)

    def _check_padding(self, start: int) -> None:
        # Tar pads to one record. More zeros than that is how a download into a preallocated file breaks off.
        record = max(size for size in _RECORD_SIZES if size == 10240 or self._offset % size == 0)
        if self._offset - start >= record + 2 * _BLOCK:
            raise DamagedTar(f"from byte {start:,} on it holds only zeros, as an unfinished download does")

    def _data(self, size: int) -> bytes:
        data = self._read(size)
        padding = -size % _BLOCK
        if len(data) < size or len(self._read(padding)) < padding:
            raise DamagedTar(f"it is truncated at byte {self._offset:,}, inside a member")
        return data

    def _skip(self, size: int) -> None:
        self._check_expansion(size)
        while size:
            size -= len(self._data(min(size, 1 << 20)))

    def _read(self, size: int) -> bytes:
        if self._offset > self._max_offset:
            self._check_expansion(0)
        try:
            data: bytes = self._file.read(size)
        except DECOMPRESSION_ERRORS as error:
            raise DamagedTar(f"its compression breaks off after {self._offset:,} bytes ({error})") from None
        self._offset += len(data)
        return data

    def _check_expansion(self, coming: int) -> None:
        if self._offset + coming > self._max_offset:
            raise TarTooLarge(f"it unpacks to more than {self._max_offset:,} bytes")

    def _pax(self, data: bytes) -> dict[bytes, bytes]:
        records, at = {}, 0
        while at < len(data) and data[at]:
            digits = data[at : at + 12].partition(b" ")[0]
            record = data[at + len(digits) + 1 : at + int(digits)] if digits.isdigit() else b""
            if not record.endswith(b"\n") or b"=" not in record:
                raise DamagedTar(f"the extended header before byte {self._offset:,} is garbled")
            key, _, value = record[:-1].partition(b"=")
            records[key] = value
            at += int(digits)
        return records


def _stated_size(block: bytes) -> int | None:
    """None unless the block is a sound header."""
    if len(block) < _BLOCK:
        return None
    checksum = block[148:156]
    # Adler-32's low half is one more than the sum of the bytes, which fits for 256 of them. It is faster than sum().
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(checksum)
    try:
        return _number(block[124:136]) if checksum == b"%06o\0 " % total or _number(checksum) == total else None
    except ValueError:
        return None


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError
    return int(digits, 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _text(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace")
