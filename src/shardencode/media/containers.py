"""Telling by its first bytes what a file is wrapped in, and unwrapping it."""

import base64
import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from shardencode.errors import BadSample
from shardencode.reasons import over_limit

COMPRESSED_EXTENSIONS = ("gz", "bz2", "xz", "zst", "zstd")
ARCHIVE_EXTENSIONS = ("zip", "7z", "rar", "tar", "tgz", "tbz2", "txz")
DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_ADVICE = "a Git LFS pointer, which only stands for the file. Run `git lfs pull` in its repository"


def _zstd_reader(file: Any) -> io.BufferedReader:
    return io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True))


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"\xfd7zXZ\0": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": _zstd_reader,
    # pzstd starts with a skippable frame, of which there are 16 kinds.
    **{bytes([0x50 + kind]) + b"\x2a\x4d\x18": _zstd_reader for kind in range(16)},
    **{b"BZh%d%s" % (level, block): bz2.BZ2File for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P\x90")},
}
_FIRST_TWO_BYTES = {magic[:2] for magic in _DECOMPRESSORS}  # A quick no, since every field is asked about.
_UNPACK = "It is not read in place, so unpack it, and give its folder with the input.type for what it holds"
_OTHER_KINDS = {
    LFS_POINTER: LFS_ADVICE,
    b"PK\3\4": f"a zip file. {_UNPACK}",
    b"7z\xbc\xaf\x27\x1c": f"a 7z archive. {_UNPACK}",
    b"Rar!\x1a\x07": f"a RAR archive. {_UNPACK}",
    b"FEA1": "a Feather file of version 1. Save it again as Parquet",
    b"ARROW1\0": 'a Feather or Arrow file. Set input.type = "parquet"',
    b"PAR1": 'a Parquet file. Set input.type = "parquet"',
}
# How JPEG, PNG, GIF, WebP, BMP, TIFF and AVIF files start. A path has a dot, which base64 has not.
_BASE64_IMAGE = re.compile(
    r"\s*(?:data:[\w/+.;=-]*;base64,|(?=[/_]9j[/_]|iVBORw|R0lGOD|UklGR|Qk[0-3]..AAAA|SUkqA|TU0AK|AAAA.GZ0eXB))"
    r"([\w+/=\s-]{40,})",
    re.ASCII,
)


def decompressor(start: bytes) -> Callable[[Any], Any] | None:
    """What makes a readable file of a compressed one that starts so."""
    if start[:2] not in _FIRST_TWO_BYTES:
        return None
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def unpacked_pieces(data: bytes, opener: Callable[[Any], Any]) -> Iterator[bytes]:
    """Raises one of DECOMPRESSION_ERRORS."""
    file = opener(io.BytesIO(data))
    while piece := file.read(1 << 20):
        yield piece
    if opener is _zstd_reader:  # That takes a frame which is cut short for a shorter one.
        _check_zstd_ends(data)


def decompressed(data: bytes, opener: Callable[[Any], Any], max_bytes: int, limit: str = "max_sample_mb") -> bytes:
    pieces, size = [], 0
    try:
        for piece in unpacked_pieces(data, opener):
            pieces.append(piece)
            if (size := size + len(piece)) > max_bytes:
                raise BadSample(over_limit(limit, "sample too large: a field of it unpacks to more than"))
    except DECOMPRESSION_ERRORS as error:
        raise BadSample(f"damaged compression: {error}") from None
    return b"".join(pieces)


def _check_zstd_ends(data: bytes) -> None:
    """In small pieces, because the decompressor copies what follows a frame."""
    context, at = zstandard.ZstdDecompressor(), 0
    while at < len(data):
        frame = context.decompressobj()
        while not frame.eof:
            if not (piece := data[at : at + 4096]):
                raise EOFError("it ends inside a frame")
            frame.decompress(piece)
            at += len(piece)
        at -= len(frame.unused_data)


def without_compression(name: str) -> str:
    """`txt` for `txt.gz`."""
    rest, _, last = name.rpartition(".")
    return rest if rest and last.lower() in COMPRESSED_EXTENSIONS else name


def is_archive(name: str) -> bool:
    return without_compression(name).rpartition(".")[2].lower() in ARCHIVE_EXTENSIONS


def other_kind(start: bytes) -> str | None:
    """For a healthy file that a reader cannot use. It completes "NAME is", and says what to do."""
    return next((what for magic, what in _OTHER_KINDS.items() if start.startswith(magic)), None)


def is_base64_image(text: str) -> bool:
    return bool(_BASE64_IMAGE.fullmatch(text))


def base64_image(text: str) -> bytes | None:
    """None for other text. A `data:` URL counts, and so does the alphabet for URLs."""
    if not (found := _BASE64_IMAGE.fullmatch(text)):
        return None
    try:
        return base64.urlsafe_b64decode(found[1] + "==")
    except ValueError as error:
        raise BadSample(f"undecodable image: its base64 text is damaged ({error})") from None
