import io

import numpy as np
import pytest
from PIL import Image
from support.cases import picture, saved

from shardencode.media import images
from shardencode.media.images import decode_image, image_size


def decoded(data, **more):
    settings = {"orient": True, "on_white": True, "max_pixels": 10**8, "draft": None} | more
    return np.asarray(decode_image(data, **settings).image).astype(int)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [(mode, "TIFF") for mode in ("L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "I", "F", "LAB")]
    + [("RGB", kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "JPEG2000", "PPM", "TGA", "QOI")],
)
def test_every_mode_and_format_gives_the_picture(mode, kind):
    grey = picture(0, (64, 48)).convert("L")
    image = grey.convert("RGB").convert(mode) if mode == "LAB" else grey.convert(mode)
    assert abs(decoded(saved(image, kind)) - np.asarray(grey)[..., None]).mean() < 3


def test_deep_pixels_are_scaled_and_not_clipped():
    grey = np.asarray(picture(0, (16, 16)).convert("L"))
    deep = grey.astype(np.uint16) * 257
    for array, kind in [
        (deep.astype(">u2"), "TIFF"),
        (deep, "PPM"),
        (deep.astype("i4"), "TIFF"),
        (grey / np.float32(255), "TIFF"),
    ]:
        assert (decoded(saved(Image.fromarray(array), kind)) == grey[..., None]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_does_unless_turned_off(orientation):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(picture(0, (9, 5)), exif=exif)
    assert (decoded(data) == np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))).all()
    assert (decoded(data, orient=False) == np.asarray(picture(0, (9, 5)))).all()


def test_a_transparent_palette_entry_is_white_unless_turned_off():
    data = saved(Image.new("RGB", (4, 4), "red").quantize(), transparency=0)
    assert decoded(data)[0, 0].tolist() == [255] * 3 and decoded(data, on_white=False)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "late PNG"])
@pytest.mark.parametrize(("orientation", "upright"), [(1, (48, 32)), (3, (48, 32)), (6, (32, 48)), (7, (32, 48))])
def test_the_header_alone_gives_the_upright_size(monkeypatch, kind, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(picture(0, (48, 32)), kind.split()[-1], exif=exif)
    if kind == "late PNG":
        start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
        data = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    assert decoded(data).shape[1::-1] == upright
    monkeypatch.setattr(type(Image.open(io.BytesIO(data))), "load", None)
    assert image_size(data, orient=True, max_pixels=10**8) == upright


def test_a_large_transparent_image_is_laid_on_white_in_bands(monkeypatch):
    image = picture(0, (20, 23)).convert("RGBA")
    image.putalpha(picture(1, (20, 23)).convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    monkeypatch.setattr(images, "_BAND_PIXELS", 100)
    assert abs(decoded(saved(image)) - np.asarray(expected)).max() <= 1
    assert (decoded(saved(image.quantize())) == decoded(saved(image.quantize().convert("RGBA")))).all()
