"""A decoded frame as a player shows it: upright, in RGB, and resized in the same step."""

from typing import Any, NamedTuple

import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from shardencode.errors import BadSample
from shardencode.media.pixels import Pixels

_UNSPECIFIED = 2  # FFmpeg's number for a colour matrix that the file does not name.
# Without these, FFmpeg's colours are up to three levels too dark, and two pixels share one.
_EXACT = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class Turn(NamedTuple):
    """What a frame's display matrix does to it."""

    is_transposed: bool = False  # That comes first.
    across: int = 1  # Or -1, for a mirror.
    down: int = 1  # Likewise.

    @classmethod
    def of(cls, frame: Any) -> "Turn":
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
        if min(abs(a), abs(b)) > max(abs(a), abs(b)) / 50:
            raise BadSample(f"tilted video: it is shown turned by {frame.rotation} degrees, which is no right angle")
        across, down = (c, b) if abs(b) > abs(a) else (a, d)
        return cls(abs(b) > abs(a), -1 if across < 0 else 1, -1 if down < 0 else 1)

    def size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.is_transposed else (width, height)


class Resizer:
    """For one view of one video. Without a view, frames keep the upright `size`."""

    def __init__(self, view: Pixels | None, size: tuple[int, int], turn: Turn, on_white: bool) -> None:
        width, height, left, top = view.geometry(size) if view else (*size, 0, 0)
        self.shape = rows, columns = view.shape(size) if view else (height, width)
        self.resized_pixels = width * height
        self._size, self._crop = turn.size(width, height), np.s_[top : top + rows, left : left + columns]
        self._turn, self._on_white = turn._replace(across=-turn.across) if view and view.flip else turn, on_white
        self._filter = Interpolation[view.resample.rpartition("_")[2].upper() if view else "BICUBIC"] | _EXACT
        self._resize, self._pack = VideoReformatter().reformat, VideoReformatter().reformat

    def __call__(self, frame: Any) -> np.ndarray:
        """H x W x 3."""
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        matrix = Colorspace.ITU709 if is_hd and frame.colorspace == _UNSPECIFIED else None
        has_alpha = self._on_white and any(component.is_alpha for component in frame.format.components)
        # FFmpeg has vector code for a resize to planes, and takes three times as long for one to packed colours.
        planar, packed = ("gbrap", "rgba") if has_alpha else ("gbrp", "rgb24")
        planes = self._resize(frame, *self._size, planar, matrix, interpolation=self._filter, threads=1)
        pixels = self._pack(planes, format=packed, threads=1).to_ndarray()
        if has_alpha:
            ink = (255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:]
            pixels = 255 - ((ink + 127) // 255).astype(np.uint8)
        pixels = pixels.swapaxes(0, 1) if self._turn.is_transposed else pixels
        return pixels[:: self._turn.down, :: self._turn.across][self._crop]
