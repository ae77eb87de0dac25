"""Pictures."""

import hashlib
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from shardencode.errors import BadSample
from shardencode.media import images
from shardencode.media.containers import base64_image
from shardencode.media.fields import ADDRESSES, DOWNLOAD_FIRST
from shardencode.media.pixel_decoder import PixelDecoder
from shardencode.media.pixels import Pixels, as_image
from shardencode.options import Options


class ImageKeys(Options):
    """In [input]."""

    image: str | None = None  # The image's field, if it is not a usual one.
    apply_exif: bool = True  # Turn images upright.
    alpha_on_white: bool = True  # Lay transparency on white.
    apply_icc: bool = True  # Convert images to sRGB.
    fast_decode: bool = False  # Decode JPEG at reduced size, and resize in 8 bits.


class ImageDecoder(PixelDecoder):
    """A view of it is H x W x 3."""

    keys: ClassVar = ImageKeys
    usual_names: ClassVar = ("image", "img", *images.EXTENSIONS)
    extensions: ClassVar = tuple(images.EXTENSIONS)
    stored: ClassVar = {"image": "data", "image_sha256": "sha256"}
    measures: ClassVar = {"image.short_side": "short_side", "image.aspect": "aspect"}
    at_full_size: ClassVar = ("image_sha256",)

    @property
    def value(self) -> Image.Image:
        return self.decoded.image

    @cached_property
    def data(self) -> bytes:
        value = self.found()
        if isinstance(value, list) and len(value) > 1:
            name = self.names[0] if self.names else next(iter(self.candidates()))
            raise BadSample(f'several images: {name} is a list of {len(value)}; name one, as in image = "{name}.0"')
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            value = value.get("bytes")
        if isinstance(value, str):
            value = base64_image(value)
        if isinstance(value, bytes):
            return self.fields.unpacked(value)
        if self.names != self.fields.decoding.names("image"):
            raise self.fields.lacks(f"missing image {self.names[0]}", "the encoder's image")
        for name, cell in self.fields.values.items():
            if isinstance(cell, str) and cell.startswith(ADDRESSES):
                raise self.fields.lacks("missing image", f"input.image. If {name} is its address, {DOWNLOAD_FIRST}")
        raise self.fields.lacks("missing image", "input.image")

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.value.tobytes()).hexdigest()

    @property
    def size(self) -> tuple[int, int]:
        return self.decoded.size

    @property
    def short_side(self) -> int:
        return min(self._size_in_header)

    @property
    def aspect(self) -> float:
        return self._size_in_header[0] / self._size_in_header[1]

    @cached_property
    def _size_in_header(self) -> tuple[int, int]:
        return images.image_size(self.data, orient=self.input.apply_exif, max_pixels=self.run.max_pixels)

    @cached_property
    def decoded(self) -> images.Decoded:
        decoded = images.decode_image(
            self.data,
            orient=self.input.apply_exif,
            on_white=self.input.alpha_on_white,
            max_pixels=self.run.max_pixels,
            draft=self.fields.decoding.draft if self.input.fast_decode else None,
            apply_icc=self.input.apply_icc,
        )
        if decoded.note:
            self.fields.notes[decoded.note] = 1
        return decoded

    def value_in(self, view: Pixels) -> Image.Image:
        return as_image(self._on_host(self.region(view)[0]))

    def render(self, view: Pixels) -> Any:
        method = self._method(view)
        if view.within:
            region, shape = self.region(view)
            return method.stretch(self._on_host(region), shape)
        is_deferred = self.run.resize_on_device and method.is_float
        return method.defer(self.decoded) if is_deferred else method.apply(self.decoded)

    def _method(self, view: Pixels) -> Pixels:
        return view.in_8_bits() if self.input.fast_decode else view

    def _on_host(self, view: Pixels) -> np.ndarray:
        seen = self.view(view)
        return seen if isinstance(seen, np.ndarray) else self._method(view).apply(self.decoded)
