"""Resize and crop a decoded image to the square that a model takes."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from shardencode.images import Decoded

if TYPE_CHECKING:
    from torch import Tensor

Fit = Literal["crop", "squash"]
Resample = Literal[
    "float_bilinear", "aliased_bilinear", "bilinear", "bicubic", "pillow_bilinear", "pillow_bicubic", "pillow_lanczos"
]

_FASTEST: dict[Resample, Resample] = {
    "float_bilinear": "bilinear",
    "pillow_bilinear": "bilinear",
    "pillow_bicubic": "bicubic",
}
_BAND = 16
_MAX_ASPECT = 8  # Past this, only the part that survives the crop is resized.
_MAX_DEFERRED_PIXELS = 1_500_000


@dataclass(frozen=True)
class Pixels:
    """One way to resize. Results are H x W x 3: float32 in [0, 1] or uint8, as `resample` computes."""

    resolution: int
    short_side: int
    fit: Fit
    resample: Resample
    crop_rounds_down: bool = False  # transformers floors the crop's offset, and torchvision rounds it.

    @property
    def is_float(self) -> bool:
        return self.resample in ("float_bilinear", "aliased_bilinear")

    def in_8_bits(self) -> "Pixels":
        """With the fastest resize of the same filter."""
        return replace(self, resample=_FASTEST.get(self.resample, self.resample))

    def geometry(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """The resized width and height, and the crop's left and top."""
        width, height = size
        if self.fit == "squash":
            width = height = self.short_side
        else:
            width, height = (side * self.short_side // min(size) for side in size)
        offset = int if self.crop_rounds_down else round
        return width, height, offset((width - self.resolution) / 2), offset((height - self.resolution) / 2)

    def apply(self, decoded: Decoded) -> np.ndarray:
        image, side = decoded.image, self.resolution
        width, height, left, top = self.geometry(decoded.size)
        if image.size == (width, height):
            cropped = np.asarray(image.crop((left, top, left + side, top + side)))
            return cropped / np.float32(255) if self.is_float else cropped
        if self.is_float:
            antialias = self.resample == "float_bilinear"
            rows = _bands(image.height, height, top, side, antialias)
            return _resize_float(image, rows, _bands(image.width, width, left, side, antialias))
        method = self.resample.removeprefix("pillow_")
        if max(width, height) > _MAX_ASPECT * self.short_side:
            x, y = image.width / width, image.height / height
            box = (left * x, top * y, min((left + side) * x, image.width), min((top + side) * y, image.height))
            return np.asarray(image.resize((side, side), Image.Resampling[method.upper()], box))
        if method != self.resample:
            resized = np.asarray(image.resize((width, height), Image.Resampling[method.upper()]))
        else:
            import torch

            resized = _interpolate(torch.from_numpy(np.array(image)), height, width, method, True).numpy()
        return np.ascontiguousarray(resized[top : top + side, left : left + side])

    def defer(self, decoded: Decoded) -> "Deferred":
        """Leave the resize to the device, unless the image is too large to wait in a queue."""
        width, height = decoded.size
        if width * height > _MAX_DEFERRED_PIXELS or max(width, height) > _MAX_ASPECT * min(width, height):
            return Deferred(self.apply(decoded), None)
        return Deferred(np.asarray(decoded.image), self)

    def apply_on_device(self, image: "Tensor") -> "Tensor":
        width, height, left, top = self.geometry((image.shape[1], image.shape[0]))
        resized = _interpolate(image / 255, height, width, "bilinear", self.resample == "float_bilinear")
        return resized[top : top + self.resolution, left : left + self.resolution]


@dataclass
class Deferred:
    image: Any
    pixels: Pixels | None  # None where the host has resized it already.


def _interpolate(image: "Tensor", height: int, width: int, mode: str, antialias: bool) -> "Tensor":
    from torch.nn.functional import interpolate

    batch = image[None].permute(0, 3, 1, 2)
    return interpolate(batch, (height, width), mode=mode, antialias=antialias)[0].permute(1, 2, 0)


Bands = list[tuple[int, np.ndarray]]


def _resize_float(image: Image.Image, rows: Bands, columns: Bands) -> np.ndarray:
    """torch's bilinear resize and a crop, as products with the non-zero bands of the two weight matrices.

    That is several times as fast, reads only what the crop keeps, and never holds the whole image as floats.
    """
    import torch

    left, right = columns[0][0], columns[-1][0] + columns[-1][1].shape[1]
    top, bottom = rows[0][0], rows[-1][0] + rows[-1][1].shape[1]
    if (right - left, bottom - top) != image.size:
        image = image.crop((left, top, right, bottom))
    source = np.asarray(image).reshape(bottom - top, -1)
    side = sum(len(weights) for _, weights in rows)
    tall, out = torch.empty(side, source.shape[1]), torch.empty(side, side * 3)
    for at, (start, weights) in zip(range(0, side, _BAND), rows, strict=True):
        strip = source[start - top : start - top + weights.shape[1]].astype(np.float32)
        torch.mm(torch.from_numpy(weights), torch.from_numpy(strip), out=tall[at : at + _BAND])
    for at, (start, weights) in zip(range(0, side, _BAND), columns, strict=True):
        count, span = weights.shape
        spread = np.zeros((span, 3, count, 3), np.float32)
        spread[:, 0, :, 0] = spread[:, 1, :, 1] = spread[:, 2, :, 2] = weights.T / 255
        window = tall.narrow(1, (start - left) * 3, span * 3)
        torch.mm(window, torch.from_numpy(spread.reshape(span * 3, -1)), out=out.narrow(1, at * 3, count * 3))
    return out.numpy().reshape(side, side, 3)


@functools.lru_cache(maxsize=128)
def _bands(size: int, resized: int, first: int, count: int, antialias: bool) -> Bands:
    """For each run of output pixels, the first input pixel that it reads and its triangle-filter weights."""
    scale = np.float32(size) / np.float32(resized)
    reach = max(float(scale), 1.0) if antialias else 1.0
    # In float32, as torch computes them, so that the weights round the same way.
    centres = (np.arange(first, first + count) + 0.5).astype(np.float32) * scale
    starts = np.clip(np.floor(centres - reach + 0.5), 0, size - 1).astype(int)
    ends = np.clip(np.ceil(centres + reach - 0.5), 1, size).astype(int)
    bands = []
    for at in range(0, count, _BAND):
        start, end = starts[at], ends[min(at + _BAND, count) - 1]
        weights = np.maximum(1 - abs(np.arange(start, end) + 0.5 - centres[at : at + _BAND, None]) / reach, 0)
        bands.append((int(start), (weights / weights.sum(1, keepdims=True)).astype(np.float32)))
    return bands
