"""GroupNorm in three steps: moments of each channel, a scale and shift for each channel, and applying those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardencode.networks.kernels import launching
from shardencode.networks.kernels.sums import load_sum, place

_TILES_A_CHUNK = 32
_CHUNKS_A_STEP = 64


def moments(values: Tensor, bias: Tensor | None, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """For each image, chunk of pixels and channel: the mean, and the sum of squares about it.

    With a residual they describe the whole sum, which is returned too. Without, they describe `values` alone.
    """
    count, height, width, channels = values.shape
    rows, columns = launching.tile(height * width, channels)
    chunks = triton.cdiv(height * width, _chunk(values))
    found = values.new_empty((count, chunks, 2, channels), dtype=torch.float32)
    total = None if residual is None else torch.empty_like(values)
    arguments = (values, None if residual is None else bias, residual, total, found, height * width)
    programs = count * chunks * triton.cdiv(channels, columns)
    launching.launch(norm_moments, programs, *arguments, C=channels, CHUNK=_chunk(values), BP=rows, BC=columns)
    return found, total


def affine(
    found: Tensor, values: Tensor, bias: Tensor | None, groups: int, weight: Tensor, shift: Tensor, eps: float
) -> Tensor:
    """For each image and channel, the scale and the shift that make `values` into the norm of `values + bias`."""
    count, height, width, channels = values.shape
    result, size = found.new_empty((count, 2, channels)), channels // groups
    columns = triton.next_power_of_2(size)
    together = min(max(launching.TILE // _CHUNKS_A_STEP // columns, 1), triton.next_power_of_2(groups))
    arguments = (found, bias, weight, shift, result, height * width, eps)
    constants = {"C": channels, "D": size, "CHUNK": _chunk(values), "BK": _CHUNKS_A_STEP, "BG": together, "BD": columns}
    launching.launch(norm_affine, count * triton.cdiv(groups, together), *arguments, **constants)
    return result


def apply(values: Tensor, scale_and_shift: Tensor, *, silu: bool) -> Tensor:
    count, height, width, channels = values.shape
    result, (rows, columns) = torch.empty_like(values), launching.tile(height * width, channels)
    programs = count * triton.cdiv(height * width, 2 * rows) * triton.cdiv(channels, columns)
    arguments = (values, scale_and_shift, result, height * width)
    launching.launch(norm_apply, programs, *arguments, SILU=silu, C=channels, BP=2 * rows, BC=columns)
    return result


def _chunk(values: Tensor) -> int:
    _, height, width, channels = values.shape
    return _TILES_A_CHUNK * launching.tile(height * width, channels)[0]


@triton.jit
def norm_moments(
    values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    CHUNK: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    image, start, c = place(pixels, C, CHUNK, BC)
    first, count = (image * pixels + start) * C, tl.minimum(pixels - start, CHUNK)
    # Sums about one of the values do not cancel when the mean is far larger than the deviation.
    pivot = load_sum(values, bias, residual, first, c[None, :], c, (c < C)[None, :], C)
    sums, squares = tl.zeros((BP, BC), tl.float32), tl.zeros((BP, BC), tl.float32)
    at = 0
    while at < count:
        pixel = at + tl.arange(0, BP)
        offsets, inside = pixel[:, None] * C + c[None, :], (pixel < count)[:, None] & (c < C)[None, :]
        tile = load_sum(values, bias, residual, first, offsets, c, inside, C)
        if total is not None:
            tile = tile.to(total.dtype.element_ty)
            tl.store(total + first + offsets, tile, inside)
        deviation = tl.where(inside, tile.to(tl.float32) - pivot, 0.0)
        sums += deviation
        squares += deviation * deviation
        at += BP
    summed = tl.sum(sums, 0)
    target = out + (image * tl.cdiv(pixels, CHUNK) + start // CHUNK) * 2 * C + c
    tl.store(target, tl.sum(pivot, 0) + summed / count, c < C)
    tl.store(target + C, tl.sum(squares, 0) - summed * summed / count, c < C)


@triton.jit
def norm_affine(
    found: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BG: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """A program takes BG of one image's groups, which have D channels each."""
    across: tl.constexpr = (C // D + BG - 1) // BG
    image, chunks = (tl.program_id(0) // across).to(tl.int64), tl.cdiv(pixels, CHUNK)
    c = (tl.program_id(0) % across * BG + tl.arange(0, BG))[:, None] * D + tl.arange(0, BD)[None, :]
    exists = (c < C) & (tl.arange(0, BD) < D)[None, :]
    lacking = tl.zeros((BG, BD), tl.float32)
    if bias is not None:
        lacking = tl.load(bias + c, exists, 0.0)
    found += image * chunks * 2 * C
    pivot = tl.sum(tl.load(found + c, exists, 0.0) + lacking, 1)[:, None] / D
    sums, squares = tl.zeros((BK, BG, BD), tl.float32), tl.zeros((BK, BG, BD), tl.float32)
    at = 0
    while at < chunks:
        chunk = at + tl.arange(0, BK)[:, None, None]
        source, inside = found + (chunk * 2 * C + c[None, :, :]), (chunk < chunks) & exists[None, :, :]
        count = tl.where(inside, tl.minimum(pixels - chunk * CHUNK, CHUNK), 0).to(tl.float32)
        deviation = tl.load(source, inside, 0.0) + (lacking - pivot)[None, :, :]
        sums += count * deviation
        squares += count * deviation * deviation + tl.load(source + C, inside, 0.0)
        at += BK
    offset = tl.sum(tl.sum(sums, 0), 1)[:, None] / pixels / D
    variance = tl.maximum(tl.sum(tl.sum(squares, 0), 1)[:, None] / pixels / D - offset * offset, 0.0)
    scale = tl.load(weight + c, exists, 0.0) / tl.sqrt(variance + eps)
    target = out + image * 2 * C + c
    tl.store(target, scale, exists)
    tl.store(target + C, tl.load(shift + c, exists, 0.0) + (lacking - pivot - offset) * scale, exists)


@triton.jit
def norm_apply(
    values: tl.tensor,
    scale_and_shift: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    image, start, c = place(pixels, C, BP, BC)
    first, offsets = (image * pixels + start) * C, tl.arange(0, BP)[:, None] * C + c[None, :]
    inside = (start + tl.arange(0, BP) < pixels)[:, None] & (c < C)[None, :]
    scale = tl.load(scale_and_shift + image * 2 * C + c, c < C, 0.0)
    shift = tl.load(scale_and_shift + image * 2 * C + C + c, c < C, 0.0)
    tile = tl.load(values + first + offsets, inside, 0.0).to(tl.float32) * scale[None, :] + shift[None, :]
    if SILU:
        tile *= tl.sigmoid(tile)
    tl.store(out + first + offsets, tile, inside)
