"""Image bytes of any common format and mode to 8-bit RGB."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from shardencode.errors import BadSample

EXTENSIONS = (
    *("jpg", "jpeg", "png", "webp", "jpe", "jfif", "gif", "bmp", "tif", "tiff", "avif", "jp2"),
    *("ppm", "pgm", "pbm", "pnm", "ico", "tga", "qoi", "heic", "heif", "jxl"),
)
# Not EPS, which Pillow hands to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "QOI", "TGA")
_MOST_BYTES_A_PIXEL = 32  # That any decoder needs while it works.
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = [_TURNS[orientation] for orientation in (5, 6, 7, 8)]


@dataclass(frozen=True)
class Decoded:
    """An image that is ready to be resized."""

    image: Image.Image  # Upright, in 8-bit RGB.
    size: tuple[int, int]  # Upright width and height, before any reduction by draft mode.


def decode_image(data: bytes, *, orient: bool, on_white: bool, max_pixels: int, draft: int | None) -> Decoded:
    """With `draft`, a JPEG may come back smaller, but with no side under that."""
    with _opened(data, max_pixels) as image:
        size = image.size
        if draft:
            image.draft(None, (draft, draft))
        image.load()
        turn = _turn(image) if orient else None
        image = _to_rgb(image, on_white)
    if turn is not None:
        turned = image.transpose(turn)
        return Decoded(turned, size if turned.size == image.size else (size[1], size[0]))
    return Decoded(image, size)


def image_size(data: bytes, *, orient: bool, max_pixels: int) -> tuple[int, int]:
    """What `decode_image` gives as the size, from the header alone."""
    with _opened(data, max_pixels) as image:
        if image.format == "PNG" and (exif := _png_exif(data)):
            image.info["exif"] = exif
        # Pillow turns a TIFF by itself, and states the upright size.
        is_on_its_side = orient and image.format != "TIFF" and _turn(image) in _QUARTER_TURNS
        return (image.height, image.width) if is_on_its_side else image.size


@contextlib.contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Not yet decoded. Whatever goes wrong with it in the block becomes BadSample."""
    if not data:
        raise BadSample("empty image: the file has no bytes")
    _set_pillows_limits(max_pixels)
    size = _webp_size(data)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        size = image.size
        yield image
    except Image.DecompressionBombError:
        raise BadSample(f"image too large: it has more than run.max_pixels = {max_pixels:,} pixels") from None
    except UnidentifiedImageError:
        if data[4:11] in (b"ftyphei", b"ftypmif") or data.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL")):
            raise BadSample(
                "undecodable image: HEIC and JPEG XL are not supported; convert it to JPEG or PNG"
            ) from None
        raise BadSample(f"undecodable image: not a known image format, it starts with {data[:16]!r}") from None
    except (BadSample, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise nearly anything on damaged data.
        # Most report a lack of memory as damage too. This raises MemoryError if that may be the cause.
        np.empty(min(size[0] * size[1], max_pixels) * _MOST_BYTES_A_PIXEL, np.uint8)
        raise BadSample(f"undecodable image: {error}") from None


def _png_exif(data: bytes) -> bytes | None:
    """It may follow the pixels, and Pillow would decode those to get there."""
    at = 8
    while at < len(data):
        length = int.from_bytes(data[at : at + 4])
        if data[at + 4 : at + 8] == b"eXIf":
            return data[at + 8 : at + 8 + length]
        at += length + 12
    return None


def _webp_size(data: bytes) -> tuple[int, int]:
    """From its header, or zeros. Pillow takes memory for all of a WebP image before it tells the size."""
    # By the first chunk: where the width is, its bits, and the bits from there to the height.
    layouts = {b"WEBPVP8 ": (26, 14, 16), b"WEBPVP8L": (21, 14, 14), b"WEBPVP8X": (24, 24, 24)}
    start, bits, step = layouts.get(data[8:16], (0, 0, 0))
    both = int.from_bytes(data[start : start + 6], "little")
    return both % (1 << bits), (both >> step) % (1 << bits)


def _set_pillows_limits(max_pixels: int) -> None:
    """They hold for the whole process, so they are not set on import, which a trainer does too."""
    # Pillow refuses at twice this, also for frames that are larger than the file's header says.
    Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2
    # Image generators keep whole workflows in text chunks, far past Pillow's 1 MB.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    _silence_pillow()


@functools.cache
def _silence_pillow() -> None:
    warnings.filterwarnings("ignore", module=r"PIL\.")


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        # The base class's method, because that of a PNG decodes the image.
        return _TURNS.get(Image.Image.getexif(image).get(_ORIENTATION, 1))
    except MemoryError:
        raise
    except Exception:  # Garbled EXIF says nothing against the pixels.
        return None


def _to_rgb(image: Image.Image, on_white: bool) -> Image.Image:
    if image.mode[0] in "IF":
        image = _to_8_bits(image)
    if on_white and image.has_transparency_data:
        rgba = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 65535:
        raise BadSample(f"unknown pixel range: mode {image.mode} with values from {low} to {high}")
    if image.mode == "F" and high <= 1:
        white = 1
    else:
        white = 65535 if high > 255 or image.mode.startswith("I;16") or image.format == "PPM" else 255
    grey = Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey
