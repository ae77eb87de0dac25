"""Where the fused kernels can run, and how close to float64 they must be."""

import os

import numpy as np
import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

needs_kernels = [
    pytest.mark.kernels,
    pytest.mark.skipif(DEVICE == "cpu" and not IS_INTERPRETED, reason="needs a GPU, or TRITON_INTERPRET=1"),
]


def _round_as_a_gpu():
    """The interpreter makes bfloat16 by cutting bits off, and a GPU rounds to the nearest."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def rounding(values, source, target, mode):
        if not (source.is_fp32() and target.is_bf16()):
            return convert(values, source, target, mode)
        return torch.tensor(values).bfloat16().view(torch.int16).numpy().view(np.uint16)

    interpreter._convert_float = rounding


if IS_INTERPRETED:
    _round_as_a_gpu()


def assert_close(actual, exact, dtype):
    """Every value, within a few roundings of the largest."""
    assert actual.dtype == dtype and actual.shape == exact.shape
    assert (actual - exact).abs().max() <= max(2 * torch.finfo(dtype).eps, 1e-5) * exact.abs().max()
