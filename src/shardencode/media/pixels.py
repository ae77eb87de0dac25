"""Resize and crop a decoded image to the shape that a model takes."""

import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from shardencode.media.buckets import Shape, nearest
from shardencode.media.images import Decoded

if TYPE_CHECKING:
    from torch import Tensor

Fit = Literal["crop", "squash", "bucket"]
Resample = Literal[
    "float_bilinear", "aliased_bilinear", "bilinear", "bicubic", "pillow_bilinear", "pillow_bicubic", "pillow_lanczos"
]

_FASTEST: dict[Resample, Resample] = {
    "float_bilinear": "bilinear",
    "pillow_bilinear": "bilinear",
    "pillow_bicubic": "bicubic",
}
_BAND = 8
_MAX_ASPECT = 8  # Past this, only the part that survives the crop is resized.
_MAX_DEFERRED_PIXELS = 1_500_000


@dataclass(frozen=True)
class Pixels:
    """A view: which picture, and how it is resized, cropped and mirrored. Encoders with equal ones share the result.

    Results are H x W x 3: float32 in [0, 1] or uint8, as `resample` computes.
    """

    resolution: int  # The side of the result or, with buckets, of a square of their area.
    short_side: int  # What the image is resized to, before the crop.
    fit: Fit  # Whether the aspect ratio is kept.
    resample: Resample  # The filter.
    crop_rounds_down: bool = False  # transformers floors the crop's offset, and torchvision rounds it.
    buckets: tuple[Shape, ...] = ()  # The shapes of the results, if `fit` is "bucket".
    flip: bool = False  # The image is mirrored before all else.
    fields: tuple[str, ...] = ()  # The picture's, if it is not the one that [input] names.
    kind: str = "image"  # Of media, whose decoder renders this.
    within: "Pixels | None" = None  # This is that view, resized. Its buckets are that one's, in the same order.
    multiple: int = field(default=1, compare=False)  # Of the sides that the model takes.

    @classmethod
    def from_json(cls, keys: dict[str, Any]) -> "Pixels":
        buckets = tuple((height, width) for height, width in keys.get("buckets", ()))
        within = cls.from_json(keys["within"]) if "within" in keys else None
        return replace(cls(**keys), buckets=buckets, fields=tuple(keys.get("fields", ())), within=within)

    def to_json(self) -> dict[str, Any]:
        usual = {"buckets": (), "flip": False, "fields": (), "kind": "image", "within": None, "multiple": self.multiple}
        keys = {key: value for key, value in vars(self).items() if key not in usual or value != usual[key]}
        return keys | ({"within": self.within.to_json()} if self.within else {})

    def following(self, leader: "Pixels") -> "Pixels":
        """The leader's region, at this one's resolution and with its filter."""

        def scaled(side: int) -> int:
            return max(round(side * self.resolution / leader.resolution / self.multiple), 1) * self.multiple

        buckets = tuple((scaled(height), scaled(width)) for height, width in leader.buckets)
        return replace(
            self, short_side=leader.short_side, fit=leader.fit, buckets=buckets, flip=leader.flip, within=leader
        )

    def of_twin(self, fields: tuple[str, ...], size: tuple[int, int]) -> "Pixels":
        """For another picture, which gets the bucket that one of this size has."""
        return replace(self, fields=fields, buckets=(self.shape(size),) if self.buckets else ())

    @property
    def is_float(self) -> bool:
        return self.resample in ("float_bilinear", "aliased_bilinear")

    def in_8_bits(self) -> "Pixels":
        """With the fastest resize of the same filter."""
        return replace(self, resample=_FASTEST.get(self.resample, self.resample))

    def shape(self, size: tuple[int, int]) -> Shape:
        """The result's height and width, for an image of that width and height."""
        if self.within and self.buckets:
            return self.buckets[self.within.buckets.index(self.within.shape(size))]
        return nearest(self.buckets, *size) if self.buckets else (self.resolution, self.resolution)

    def geometry(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """The resized width and height, and the crop's left and top."""
        (width, height), (rows, columns) = size, self.shape(size)
        if self.fit == "squash":
            width = height = self.short_side
        elif self.fit == "crop":
            width, height = (side * self.short_side // min(size) for side in size)
        else:  # Just large enough to cover the bucket.
            width, height = max(width * rows // height, columns), max(height * columns // width, rows)
        offset = int if self.crop_rounds_down else round
        return width, height, offset((width - columns) / 2), offset((height - rows) / 2)

    def apply(self, decoded: Decoded) -> np.ndarray:
        return self._resized(self._mirrored(decoded), self.shape(decoded.size), *self.geometry(decoded.size))

    def stretch(self, seen: np.ndarray, shape: Shape) -> np.ndarray:
        """All of another view's result, in this shape."""
        if seen.shape[:2] == shape and (seen.dtype.kind == "f") == self.is_float:
            return seen
        return self._resized(as_image(seen), shape, shape[1], shape[0], 0, 0)

    def _resized(self, image: Image.Image, shape: Shape, width: int, height: int, left: int, top: int) -> np.ndarray:
        rows, columns = shape
        if image.size == (width, height):
            cropped = np.asarray(image.crop((left, top, left + columns, top + rows)))
            return cropped / np.float32(255) if self.is_float else cropped
        if self.is_float:
            antialias = self.resample == "float_bilinear"
            down = _bands(image.height, height, top, rows, antialias)
            across = _colour_bands(image.width, width, left, columns, antialias)
            return _resize_float(image, down, across, (rows, columns))
        method = self.resample.removeprefix("pillow_")
        if max(width, height) > _MAX_ASPECT * self.short_side:
            x, y = image.width / width, image.height / height
            box = (left * x, top * y, min((left + columns) * x, image.width), min((top + rows) * y, image.height))
            return np.asarray(image.resize((columns, rows), Image.Resampling[method.upper()], box))
        kept = (left, top, left + columns, top + rows)
        if method != self.resample:
            return np.asarray(image.resize((width, height), Image.Resampling[method.upper()]).crop(kept))
        return _resize_8_bits(image, (width, height), method, kept)

    def defer(self, decoded: Decoded) -> "Deferred":
        """Leave the resize to the device, unless the image is too large to wait in a queue."""
        width, height = decoded.size
        if width * height > _MAX_DEFERRED_PIXELS or max(width, height) > _MAX_ASPECT * min(width, height):
            return Deferred(self.apply(decoded), None)
        return Deferred(np.asarray(self._mirrored(decoded)), self)

    def apply_on_device(self, image: "Tensor") -> "Tensor":
        size = image.shape[1], image.shape[0]
        (width, height, left, top), (rows, columns) = self.geometry(size), self.shape(size)
        resized = _interpolate(image / 255, height, width, "bilinear", self.resample == "float_bilinear")
        return resized[top : top + rows, left : left + columns]

    def _mirrored(self, decoded: Decoded) -> Image.Image:
        return decoded.image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip else decoded.image


@dataclass
class Deferred:
    """An image that the device is to resize."""

    image: Any  # H x W x 3, as an array and later as a tensor.
    pixels: Pixels | None  # None where the host has resized it already.


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray((pixels * 255).round().astype(np.uint8) if pixels.dtype.kind == "f" else pixels)


def _interpolate(image: "Tensor", height: int, width: int, mode: str, antialias: bool) -> "Tensor":
    from torch.nn.functional import interpolate

    batch = image[None].permute(0, 3, 1, 2)
    return interpolate(batch, (height, width), mode=mode, antialias=antialias)[0].permute(1, 2, 0)


def _resize_8_bits(image: Image.Image, size: tuple[int, int], mode: str, kept: tuple[int, int, int, int]) -> np.ndarray:
    """torch's resize, and a crop. Pillow and torch both work on four bytes a pixel, so it is not packed in between."""
    import torch

    source = np.empty((image.height, image.width, 4), np.uint8)
    _over(source).im.paste(image.im, (0, 0, *image.size))  # Image.paste would first copy a mapped image.
    resized = _interpolate(torch.from_numpy(source), size[1], size[0], mode, True).contiguous().numpy()
    cropped = _over(resized).crop(kept)
    return np.frombuffer(cropped.tobytes("raw", "RGB"), np.uint8).reshape(cropped.height, cropped.width, 3)


def _over(pixels: np.ndarray) -> Image.Image:
    """An image that shares the memory of an H x W x 4 array."""
    return Image.frombuffer("RGBX", (pixels.shape[1], pixels.shape[0]), pixels, "raw", "RGBX", 0, 1)


class _Bands(NamedTuple):
    """The non-zero part of a resize's weight matrix, for runs of _BAND output pixels."""

    starts: list[int]  # The first input pixel that each run reads.
    span: int  # How many input pixels a run reads.
    weights: np.ndarray  # One matrix for each run.


def _resize_float(image: Image.Image, rows: _Bands, columns: _Bands, shape: Shape) -> np.ndarray:
    """torch's bilinear resize and a crop, as small matrix products.

    That is faster, reads only what the crop keeps, and never holds the whole image as floats.
    """
    left, top = columns.starts[0], rows.starts[0]
    right, bottom = columns.starts[-1] + columns.span, rows.starts[-1] + rows.span
    source = np.asarray(image)[top:bottom, left:right].reshape(bottom - top, -1)
    tall = np.empty((len(rows.starts), _BAND, source.shape[1]), np.float32)
    for start, weights, band in zip(rows.starts, rows.weights, tall, strict=True):
        np.matmul(weights, source[start - top :][: rows.span].astype(np.float32), out=band)
    height, width = shape
    tall = tall.reshape(-1, source.shape[1])[:height]
    out = np.empty((height, len(columns.starts), _BAND * 3), np.float32)
    for at, (start, weights) in enumerate(zip(columns.starts, columns.weights, strict=True)):
        np.matmul(tall[:, (start - left) * 3 : (start - left + columns.span) * 3], weights, out=out[:, at])
    return np.ascontiguousarray(out.reshape(height, -1, 3)[:, :width])


@functools.lru_cache(maxsize=32)
def _bands(size: int, resized: int, first: int, count: int, antialias: bool) -> _Bands:
    # In float32, as torch computes them, so that the weights round the same way.
    scale = np.float32(size) / np.float32(resized)
    reach = max(float(scale), 1.0) if antialias else 1.0
    outputs = first + np.arange(count + -count % _BAND).clip(max=count - 1)
    centres = ((outputs + 0.5).astype(np.float32) * scale).reshape(-1, _BAND)
    starts = np.floor(centres[:, 0] - reach + 0.5).clip(0, size - 1).astype(int)
    span = int((np.ceil(centres[:, -1] + reach - 0.5).clip(1, size) - starts).max())
    starts = starts.clip(max=size - span)
    inputs = (starts[:, None] + np.arange(span) + 0.5).astype(np.float32)
    weights = np.maximum(1 - abs(inputs[:, None] - centres[..., None]) / reach, 0)
    return _Bands(starts.tolist(), span, weights / weights.sum(2, keepdims=True))


@functools.lru_cache(maxsize=32)
def _colour_bands(size: int, resized: int, first: int, count: int, antialias: bool) -> _Bands:
    """For a row of interleaved colours. They also scale to [0, 1]."""
    starts, span, weights = _bands(size, resized, first, count, antialias)
    spread = np.zeros((len(starts), span, 3, _BAND, 3), np.float32)
    spread[:, :, 0, :, 0] = spread[:, :, 1, :, 1] = spread[:, :, 2, :, 2] = weights.transpose(0, 2, 1) / 255
    return _Bands(starts, span, spread.reshape(len(starts), span * 3, -1))
