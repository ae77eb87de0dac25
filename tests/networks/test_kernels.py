"""Each kernel against torch in float64: on a GPU where there is one, and else under Triton's interpreter."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support.kernels import DEVICE, DTYPES, assert_close, needs_kernels
from torch.nn import functional as F

from shardencode.networks.operations import RmsNorm

pytestmark = needs_kernels
depthwise, group_norm, launching, nearest, rms_norm, sums = (
    pytest.importorskip(f"shardencode.networks.kernels.{name}")
    for name in ("depthwise", "group_norm", "launching", "nearest", "rms_norm", "sums")
)

# Few, because a GPU compiles kernels for each, and the interpreter is slow.
seeded = settings(max_examples=6, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
sizes = st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(1, 7))


@pytest.fixture(autouse=True)
def tiles_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(launching, "TILE", launching.GPU_TILE)
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32, mean=0):
    return (torch.randn(shape, device=DEVICE) + mean).to(dtype)


def exact_sum(*parts):
    return sum(part.double() for part in parts if part is not None)


def normed(values, bias, residual, groups, weight, shift, silu=True):
    found, total = group_norm.moments(values, bias, residual)
    values, bias = (values, bias) if total is None else (total, None)
    return group_norm.apply(values, group_norm.affine(found, values, bias, groups, weight, shift, 1e-6), silu=silu)


def exact_norm(total, groups, weight, shift):
    channels_first = total.permute(0, 3, 1, 2).contiguous()
    return torch.group_norm(channels_first, groups, weight.double(), shift.double(), 1e-6).permute(0, 2, 3, 1)


@each_dtype
@seeded
@given(sizes, st.integers(1, 200), st.booleans(), st.booleans(), st.integers(0, 1), st.booleans())
@example((1, 5, 9), 160, True, True, 1, True)
def test_add_and_pad(dtype, size, width, has_bias, has_residual, pad, silu):
    values, bias = random(*size, width, dtype=dtype), random(width) if has_bias else None
    residual = random(*size, width, dtype=dtype) if has_residual else None
    expected = F.pad(exact_sum(values, bias, residual), (0, 0, 0, pad, 0, pad))
    assert_close(sums.add(values, bias, residual, pad, silu=silu), F.silu(expected) if silu else expected, dtype)


@each_dtype
@seeded
@given(sizes, st.integers(2, 200), st.booleans(), st.booleans(), st.booleans(), st.booleans())
@example((2, 5, 7), 96, True, True, False, True)
@example((1, 1, 3), 2100, False, False, True, False)
def test_rms_norm(dtype, size, width, has_bias, has_residual, has_shift, silu):
    values, bias = random(*size, width, dtype=dtype), random(width) if has_bias else None
    residual = random(*size, width, dtype=dtype) if has_residual else None
    weight, shift, exact = random(width), random(width) if has_shift else None, exact_sum(values, bias, residual)
    actual, total = rms_norm.apply(RmsNorm(weight, shift, 0.01), values, bias, residual, silu=silu)
    expected = exact_sum(F.rms_norm(exact, [width], weight.double(), 0.01), shift)
    assert_close(actual, F.silu(expected) if silu else expected, dtype)
    if has_residual:
        assert_close(total, exact, dtype)


@each_dtype
@seeded
@given(sizes, st.sampled_from([1, 3, 8]), st.integers(3, 24), st.booleans(), st.booleans(), st.booleans())
@example((1, 23, 37), 8, 20, True, True, True)  # Two chunks and two tiles across, the last of each partly filled.
@example((2, 1, 1), 32, 3, True, False, False)
def test_group_norm(dtype, size, groups, each, has_bias, has_residual, silu):
    width = groups * each
    values, bias = random(*size, width, dtype=dtype), random(width) if has_bias else None
    residual = random(*size, width, dtype=dtype) if has_residual else None
    weight, shift, total = random(width), random(width), exact_sum(values, bias, residual)
    expected = exact_norm(total, groups, weight, shift)
    actual = normed(values, bias, residual, groups, weight, shift, silu)
    assert_close(actual, F.silu(expected) if silu else expected, dtype)
    if has_residual:
        assert_close(group_norm.moments(values, bias, residual)[1], total, dtype)


def test_group_norm_of_many_chunks_whose_mean_dwarfs_their_deviation(monkeypatch):
    monkeypatch.setattr(group_norm, "_TILES_A_CHUNK", 1)
    values, weight, shift = random(1, 33, 33, 128, mean=1000), random(128), random(128)
    actual = normed(values, None, None, 1, weight, shift, silu=False)
    assert (actual - exact_norm(values.double(), 1, weight, shift)).abs().max() < 2e-3


@each_dtype
@seeded
@given(sizes, st.integers(3, 150), st.booleans())
@example((1, 1, 7), 96, True)
@example((2, 6, 1), 520, False)
def test_paellas_norm_modulation_and_depthwise_step(dtype, size, width, has_bias):
    values, bias = random(*size, width, dtype=dtype), random(width) if has_bias else None
    weight, offset, gammas = random(width, 1, 3, 3), random(width), random(6)
    total, modulated = depthwise.mix(values, bias, depthwise.folded_taps(weight, offset, gammas), gammas)

    x, g = exact_sum(values, bias), gammas.double()
    first = (F.layer_norm(x, (width,), eps=1e-6) * (1 + g[0]) + g[1]).permute(0, 3, 1, 2)
    mixed = F.conv2d(F.pad(first, (1, 1, 1, 1), "replicate"), weight.double(), offset.double(), groups=width)
    x = x + g[2] * mixed.permute(0, 2, 3, 1)
    assert_close(total, x, dtype)
    assert_close(modulated, F.layer_norm(x, (width,), eps=1e-6) * (1 + g[3]) + g[4], dtype)


@each_dtype
@seeded
@given(st.integers(1, 150), st.integers(1, 200), st.sampled_from([1, 3, 4, 15, 16, 24, 64, 100]))
@example(1, 33, 256)
@example(70, 100, 4)
def test_the_nearest_code(dtype, count, codes, depth):
    rows, codebook = random(count, depth, dtype=dtype).float(), random(codes, depth)
    distances = torch.cdist(rows.double(), codebook.double()).square()
    chosen = distances.gather(1, nearest.search(rows, *nearest.prepare(codebook))[:, None])[:, 0]
    assert (chosen - distances.min(1).values).max() < 1e-6 * depth


# The interpreter's matrix product rounds by a column's place in the tile, so only 39 + 32 is sure to tie with 39.
@pytest.mark.parametrize(("depth", "twins"), [(4, [40, 71]), (64, [71])])
def test_the_search_tells_codes_apart_that_tf32_cannot_and_takes_the_first_of_equals(depth, twins):
    centre = random(depth)
    codebook = centre + 0.02 * random(100, depth)
    codebook[twins] = codebook[39].clone()
    expected = torch.arange(100, device=DEVICE)
    expected[twins] = 39
    assert nearest.search(codebook.clone(), *nearest.prepare(codebook)).equal(expected)


def all_kernels(width):
    """Functions of a batch, with fixed weights."""
    bias, weight, shift, gammas = random(width), random(width), random(width), random(6)
    taps, codebook = random(10, width), nearest.prepare(random(40, width))
    return {
        "add": lambda x: sums.add(x, bias, x, 1),
        "norm": lambda x: normed(x, bias, x, 4, weight, shift),
        "rms": lambda x: rms_norm.apply(RmsNorm(weight, shift, 1e-5), x, bias, x, silu=True)[0],
        "mix": lambda x: depthwise.mix(x, bias, taps, gammas)[1],
        "search": lambda x: nearest.search(x.flatten(0, 2).float(), *codebook).view(len(x), -1),
    }


@each_dtype
def test_no_value_depends_on_the_rest_of_the_batch(dtype):
    batch = random(3, 9, 7, 24, dtype=dtype)
    batch[0] = float("nan")
    for (name, kernel), at in itertools.product(all_kernels(24).items(), (1, 2)):
        assert kernel(batch)[at].equal(kernel(batch[at : at + 1].clone())[0]), name


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda" or torch.cuda.mem_get_info()[1] < 30e9, reason="there is no GPU with 30 GB")
def test_offsets_hold_past_2_to_the_31_elements():
    batch = torch.randn((258, 256, 256, 128), device=DEVICE, dtype=torch.float16)
    for name, kernel in all_kernels(128).items():
        assert kernel(batch)[-1].equal(kernel(batch[-1:].clone())[0]), name
