"""Where the fused kernels can run, and how close to float64 they must be."""

import os

import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu"
# The interpreter computes with NumPy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]

needs_kernels = [
    pytest.mark.kernels,
    pytest.mark.skipif(DEVICE == "cpu" and not IS_INTERPRETED, reason="needs a GPU, or TRITON_INTERPRET=1"),
]


def assert_close(actual, exact, dtype):
    """Every value, within a few roundings of the largest."""
    assert actual.dtype == dtype and actual.shape == exact.shape
    assert (actual - exact).abs().max() <= max(2 * torch.finfo(dtype).eps, 1e-5) * exact.abs().max()
