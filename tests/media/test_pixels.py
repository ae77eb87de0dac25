import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from benchmarks import plain
from shardencode.media.images import Decoded
from shardencode.media.pixels import Pixels


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([16, 33, 64]))
def test_the_float_resize_is_torchs(width, height, resolution):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    ours = Pixels(resolution, resolution, "crop", "float_bilinear").apply(Decoded(image, image.size))
    np.testing.assert_allclose(ours, plain.preprocess(image, resolution).permute(1, 2, 0), atol=1e-4)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.integers(10, 70), st.integers(10, 70), st.sampled_from(["bilinear", "bicubic"]))
def test_the_8_bit_resize_is_torchs_to_the_bit(width, height, mode):
    values = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    ours = Pixels(16, 20, "squash", mode).apply(Decoded(Image.fromarray(values), (width, height)))
    theirs = F.interpolate(torch.from_numpy(values).permute(2, 0, 1)[None], (20, 20), mode=mode, antialias=True)
    np.testing.assert_array_equal(ours, theirs[0, :, 2:18, 2:18].permute(1, 2, 0))
