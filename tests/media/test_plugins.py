import sys

import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401
import pytest
from PIL import Image
from support.cases import picture, saved

from shardencode.errors import BadSample
from shardencode.media import images
from shardencode.media.headers import early_size

pillow_heif.register_heif_opener()


def decoded(data, max_pixels=10**8):
    return images.decode_image(data, orient=True, on_white=True, max_pixels=max_pixels, draft=None).image


@pytest.mark.parametrize(
    ("kind", "module", "package"), [("HEIF", "pillow_heif", "pillow-heif"), ("JXL", "pillow_jxl", "pillow-jxl-plugin")]
)
def test_a_plugin_decodes_its_format_and_a_skip_names_it(monkeypatch, kind, module, package):
    image = picture(0, (96, 64))
    data = saved(image, kind, quality=95)
    assert abs(np.asarray(decoded(data), int) - np.asarray(image)).mean() < 6
    with pytest.raises(BadSample, match="too large"):
        decoded(data, max_pixels=1000)
    with pytest.raises(BadSample, match="undecodable"):
        decoded(data[: len(data) // 2])
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(images, "_load_plugin", images._load_plugin.__wrapped__)
    with pytest.raises(BadSample, match=f"pip install {package}"):
        decoded(data)


def test_a_heic_photo_is_turned_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = picture(0, (64, 96))
    data = saved(upright.transpose(Image.Transpose.ROTATE_90), "HEIF", quality=95, exif=exif.tobytes())
    assert abs(np.asarray(decoded(data), int) - np.asarray(upright)).mean() < 6
    assert images.image_size(data, orient=True, max_pixels=10**8) == (64, 96)


@pytest.mark.parametrize("size", [(8, 8), (64, 48), (24, 200), (33, 7), (600, 300), (9000, 3), (2, 9000)])
@pytest.mark.parametrize("container", [False, True])
def test_the_size_of_a_jpeg_xl_is_known_before_its_plugin_decodes_it(size, container):
    assert early_size(saved(Image.new("RGB", size), "JXL", effort=1, use_container=container)) == size
