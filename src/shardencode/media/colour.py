"""The ICC profiles that images carry, and converting from them to sRGB."""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image

OTHER_PROFILE = "image with a colour profile other than sRGB, which input.apply_icc would convert"
UNUSABLE_PROFILE = "image whose colour profile is damaged or does not fit it, taken to be sRGB"

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # By the colour space in a profile's header.
_SPACES = {"RGB": "RGB", "RGBA": "RGB", "P": "RGB", "PA": "RGB", "1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}
_UNUSABLE = object()  # In place of a transform.
_SAME_WITHIN = 3  # Levels of 255. The many profiles that call themselves sRGB differ by less.


def in_srgb(image: Image.Image, profile: bytes, *, convert: bool) -> tuple[Image.Image, str | None]:
    """The 8-bit image, converted if that is asked for, and what to note about it."""
    if image.mode not in _SPACES:
        return image, None
    mode = _MODES.get(profile[16:20])
    if mode == "CMYK" and not convert:  # It cannot be sRGB, and is slow to load.
        return image, OTHER_PROFILE
    fits = mode == _SPACES[image.mode] or (mode, _SPACES[image.mode]) == ("RGB", "L")
    transform: Any = _transform(profile, mode) if fits else _UNUSABLE
    if transform is _UNUSABLE:
        return image, UNUSABLE_PROFILE if convert else None
    if transform is None:
        return image, None
    if not convert:
        return image, OTHER_PROFILE
    converted = transform.apply(image if image.mode == mode else image.convert(mode))
    converted.info = {}
    if image.has_transparency_data:
        converted.putalpha((image if image.mode[-1] == "A" else image.convert("RGBA")).getchannel("A"))
    return converted, None


@functools.lru_cache(maxsize=64)
def _transform(profile: bytes, mode: str) -> Any:
    """None if it changes nothing. A profile's name does not tell that, so it is tried on a range of colours."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return _UNUSABLE
    if mode == "CMYK":
        return transform
    # A channel near 0 beside a bright one magnifies a profile's rounding, so the levels start above that.
    colours = np.stack(np.meshgrid(*[np.arange(45, 256, 30, dtype=np.uint8)] * 3), -1).reshape(1, -1, 3)
    trial = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(trial), int) - np.asarray(trial.convert("RGB"))
    return transform if abs(change).max() > _SAME_WITHIN else None
