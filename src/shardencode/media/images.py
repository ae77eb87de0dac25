"""Image bytes of any common format and mode to 8-bit RGB."""

import contextlib
import functools
import importlib
import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from shardencode.errors import BadSample
from shardencode.media.budget import PixelBudget
from shardencode.media.colour import in_srgb
from shardencode.media.containers import LFS_ADVICE, LFS_POINTER
from shardencode.media.headers import JXL_STARTS, early_size, png_exif
from shardencode.reasons import Obstacle, Reason, over_limit

EXTENSIONS = (
    *("jpg", "jpeg", "png", "webp", "jpe", "jfif", "gif", "bmp", "tif", "tiff", "avif", "jp2"),
    *("ppm", "pgm", "pbm", "pnm", "ico", "tga", "qoi", "heic", "heif", "jxl"),
    *("mpo", "apng", "j2k", "j2c", "jpc", "jpf", "jpx", "pjpeg", "hif"),
)
# Not EPS, which Pillow hands to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "QOI", "TGA")
_HEIF_STARTS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
# By Pillow's name for the format: the usual name, the plugin's module and its package.
_PLUGINS = {"HEIF": ("HEIC", "pillow_heif", "pillow-heif"), "JXL": ("JPEG XL", "pillow_jxl", "pillow-jxl-plugin")}
_MOST_BYTES_A_PIXEL = 32  # That any decoder needs while it works.
_BAND_PIXELS = 1 << 22
_BITS_PER_SAMPLE, _ORIENTATION = 0x0102, 0x0112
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
    note: str | None = None  # What was odd about its colours.


def decode_image(
    data: bytes,
    *,
    orient: bool,
    on_white: bool,
    max_pixels: int,
    draft: int | None,
    apply_icc: bool = False,
) -> Decoded:
    """With `draft`, a JPEG may come back smaller, but with no side under that."""
    with _opened(data, max_pixels, will_decode=True) as image:
        size, note = image.size, None
        if draft:
            image.draft(None, (draft, draft))
        image.load()
        turn, profile = _turn(image) if orient else None, image.info.get("icc_profile")
        if image.mode[0] in "IF":
            has_12_bits = image.format == "TIFF" and getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,)
            image = _to_8_bits(image, 4095 if has_12_bits else None)
        if profile and isinstance(profile, bytes):
            image, note = in_srgb(image, profile, convert=apply_icc)
        image = _to_rgb(image, on_white)
    if turn is not None:
        turned = image.transpose(turn)
        return Decoded(turned, size if turned.size == image.size else (size[1], size[0]), note)
    return Decoded(image, size, note)


def is_image(data: bytes) -> bool:
    """Whether it starts as one. It may still be damaged."""
    _silence_pillow()
    try:
        any(early_size(data)) or _open(data)
    except Exception as error:  # Decoding it names any other fault.
        return not isinstance(error, UnidentifiedImageError)
    return True


def image_size(data: bytes, *, orient: bool, max_pixels: int) -> tuple[int, int]:
    """What `decode_image` gives as the size, from the header alone. Only the JPEG XL plugin decodes for it."""
    with _opened(data, max_pixels, will_decode=data.startswith(JXL_STARTS)) as image:
        if image.format == "PNG" and (exif := png_exif(data)):
            image.info["exif"] = exif
        # Pillow turns a TIFF by itself, and states the upright size.
        is_on_its_side = orient and image.format != "TIFF" and _turn(image) in _QUARTER_TURNS
        return (image.height, image.width) if is_on_its_side else image.size


@contextlib.contextmanager
def _opened(data: bytes, max_pixels: int, *, will_decode: bool) -> Iterator[Image.Image]:
    """Not yet decoded. Whatever goes wrong with it in the block becomes BadSample."""
    if not data:
        raise BadSample("empty image: the file has no bytes")
    _set_pillows_limits(max_pixels)
    budget, pixels = PixelBudget.current if will_decode else None, math.prod(early_size(data))
    try:
        if pixels > max_pixels:
            raise Image.DecompressionBombError
        if budget and pixels:
            budget.make_room(pixels)
        image = _open(data)
        if not pixels:
            pixels = math.prod(image.size)
            if budget:
                budget.make_room(pixels)
        yield image
    except Image.DecompressionBombError:
        raise BadSample(
            over_limit("max_pixels", f"image too large: it has more than the {max_pixels:,} pixels of")
        ) from None
    except UnidentifiedImageError:
        if data.startswith(LFS_POINTER):
            raise BadSample(f"Git LFS pointer: the image is {LFS_ADVICE}") from None
        raise BadSample(f"undecodable image: not a known image format, it starts with {data[:16]!r}") from None
    except (BadSample, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise nearly anything on damaged data.
        # Most report a lack of memory as damage too. This raises MemoryError if that may be the cause.
        np.empty(min(pixels, max_pixels) * _MOST_BYTES_A_PIXEL, np.uint8)
        raise BadSample(f"undecodable image: {error}") from None


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        kind = "HEIF" if data[4:11] in _HEIF_STARTS else "JXL" if data.startswith(JXL_STARTS) else None
        if kind is None:
            raise
    if not _load_plugin(kind):
        name, module, package = _PLUGINS[kind]
        text = f"undecodable image: {name} needs a plugin; `pip install {package}`, or convert it to JPEG or PNG"
        raise BadSample(Reason(text, Obstacle("module", module)))
    image = Image.open(io.BytesIO(data), formats=[kind])
    if kind == "JXL" and not getattr(image, "jpeg", False):  # Its decoder has turned it, unless it wraps a JPEG.
        image.info.pop("exif", None)
    return image


@functools.cache
def _load_plugin(kind: str) -> bool:
    try:
        plugin = importlib.import_module(_PLUGINS[kind][1])
    except ImportError:
        return False
    if kind == "HEIF":  # The other registers itself.
        plugin.register_heif_opener()
    return True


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
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return None
    try:
        # The base class's method, because that of a PNG decodes the image.
        return _TURNS.get(Image.Image.getexif(image).get(_ORIENTATION, 1))
    except MemoryError:
        raise
    except Exception:  # Garbled EXIF says nothing against the pixels.
        return None


def _to_rgb(image: Image.Image, on_white: bool) -> Image.Image:
    if on_white and image.has_transparency_data:
        white, rows = Image.new("RGB", image.size, "white"), _BAND_PIXELS // image.width + 1
        for top in range(0, image.height, rows):  # In bands, which spares a large image one copy of itself.
            band = image.crop((0, top, image.width, min(top + rows, image.height))) if rows < image.height else image
            band = band if band.mode == "RGBA" else band.convert("RGBA")
            white.paste(band, (0, top), band)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image, white: int | None) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 65535:
        raise BadSample(f"unknown pixel range: mode {image.mode} with values from {low} to {high}")
    if image.mode == "F" and high <= 1:
        white = 1
    elif white is None:
        white = 65535 if high > 255 or image.mode.startswith("I;16") or image.format == "PPM" else 255
    grey = Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey
