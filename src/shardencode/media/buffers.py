"""Moving many bytes without holding the GIL, which all of a rank's threads share."""

import io
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

Piece = bytes | memoryview

_LARGE = 1 << 15  # Fewer bytes are copied in less time than it takes to hand the GIL over.
_LEAST_READ = 1 << 19  # A socket's timeout applies to sending each, so it must not be large for a slow link.


def copy_bytes(target: memoryview, source: memoryview) -> None:
    if len(source) < _LARGE:
        target[:] = source
    else:
        np.asarray(target)[:] = source


def joined(pieces: Sequence[Piece], into: memoryview | None = None) -> memoryview:
    """`bytes.join` holds the GIL if one piece is a view."""
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces or [b""]]
    return np.concatenate(arrays, out=None if into is None else np.asarray(into)).data


def merged(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """The same bytes, with each run of small pieces as one."""
    small: list[Piece] = []
    for piece in pieces:
        if len(piece) < _LARGE:
            small.append(piece)
        else:
            yield from (b"".join(small), piece) if small else (piece,)
            small = []
    yield b"".join(small)


class ViewReader(io.RawIOBase):
    """A file whose `read` gives views. BytesIO would copy each piece.

    It is a request's body, whose readers send or hash whatever they get. Each read takes the GIL, so few are best.
    """

    def __init__(self, data: memoryview) -> None:
        self._data, self._offset = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, len(self._data))[whence]
        return self._offset

    def read(self, size: int = -1) -> memoryview:
        piece = self._data[self._offset :][: max(size, _LEAST_READ) if size >= 0 else None]
        self._offset += len(piece)
        return piece
