import numpy as np
import pytest
from PIL import Image, ImageCms
from support.cases import picture, saved
from support.commands import status
from support.layouts import PROPHOTO, flat, icc_profile, run, twelve_bit_tiff, write, written

from shardencode.media.colour import OTHER_PROFILE, UNUSABLE_PROFILE
from shardencode.media.images import decode_image

SRGB_PRIMARIES = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
DULL = (140, 70, 44)


def in_srgb(colour, primaries, gamma):
    """By the arithmetic of the two colour spaces."""
    linear = (np.array(colour) / 255) ** gamma
    if primaries:
        linear = np.linalg.solve(np.array(SRGB_PRIMARIES).T, np.array(primaries).T @ linear)
    return 255 * (1.055 * linear ** (1 / 2.4) - 0.055)


def decoded(data, apply_icc=True):
    result = decode_image(data, orient=True, on_white=True, max_pixels=10**8, draft=None, apply_icc=apply_icc)
    return np.asarray(result.image).astype(int), result.note


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_profile_is_applied_in_every_format_that_has_one(kind):
    data = flat(DULL, kind, icc_profile=icc_profile(*PROPHOTO), **({} if kind == "TIFF" else {"quality": 100}))
    pixels, note = decoded(data)
    assert abs(pixels - in_srgb(DULL, *PROPHOTO)).max() < 5 and note is None
    pixels, note = decoded(data, apply_icc=False)
    assert abs(pixels - DULL).max() < 3 and note == OTHER_PROFILE


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_transparency_is_laid_on_white_after_the_conversion(mode):
    image = Image.new("RGBA", (2, 1), DULL)
    image.putpixel((1, 0), (0, 0, 0, 0))
    pixels, _ = decoded(saved(image.quantize() if mode == "P" else image, icc_profile=icc_profile(*PROPHOTO)))
    assert abs(pixels[0] - [in_srgb(DULL, *PROPHOTO), [255] * 3]).max() < 3


def test_a_grey_profile_is_applied():
    pixels, _ = decoded(flat(100, mode="L", icc_profile=icc_profile([], 1.0)))
    assert abs(pixels - in_srgb(100, [], 1.0)).max() < 2


@pytest.mark.parametrize("apply_icc", [False, True])
def test_srgb_and_unusable_profiles_change_nothing(apply_icc):
    image, unusable = picture(0, (16, 16)), UNUSABLE_PROFILE if apply_icc else None
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile, expected in [
        (srgb, None),
        (b"junk", unusable),
        (srgb[:100], unusable),
        (icc_profile([], 1), unusable),
    ]:
        pixels, note = decoded(saved(image, icc_profile=profile), apply_icc)
        assert (pixels == np.asarray(image)).all() and note == expected


def test_a_job_converts_or_counts():
    write({"a.png": flat(DULL, icc_profile=icc_profile(*PROPHOTO)), "b.tif": twelve_bit_tiff()})
    assert "noted 1: image with a colour profile" in run("folder", input__missing_text="empty", input__apply_icc=False)
    assert written() == {"a.png": (DULL, ""), "b.tif": ((128, 128, 128), "")}
    assert "profile" not in run("folder", "in", "srgb", input__missing_text="empty")
    assert abs(written("srgb")["a.png"][0] - in_srgb(DULL, *PROPHOTO)).max() < 3
    assert status("srgb")["shards"]["done"] == 1
