"""The RMS norm of each pixel's channels, with the sum before it and SiLU after it, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardencode.networks.kernels import launching
from shardencode.networks.kernels.sums import load_sum
from shardencode.networks.operations import RmsNorm


def apply(
    layer: RmsNorm, values: Tensor, bias: Tensor | None, residual: Tensor | None, *, silu: bool
) -> tuple[Tensor, Tensor | None]:
    """The norm of `values + bias + residual` and, with a residual, that sum."""
    channels = values.shape[-1]
    pixels, columns = values.numel() // channels, triton.next_power_of_2(channels)
    rows = max(launching.TILE // columns, 1)
    normed, total = torch.empty_like(values), None if residual is None else torch.empty_like(values)
    arguments = (values, bias, residual, layer.weight, layer.bias, total, normed, pixels, layer.eps)
    launching.launch(norm_pixels, triton.cdiv(pixels, rows), *arguments, SILU=silu, C=channels, BP=rows, BC=columns)
    return normed, total


@triton.jit
def norm_pixels(
    values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    start, p, c = tl.program_id(0).to(tl.int64) * BP, tl.arange(0, BP), tl.arange(0, BC)
    first, offsets, inside = start * C, p[:, None] * C + c[None, :], (start + p < pixels)[:, None] & (c < C)[None, :]
    tile = load_sum(values, bias, residual, first, offsets, c, inside, C)
    if total is not None:
        tl.store(total + first + offsets, tile, inside)
    scale = 1 / tl.sqrt(tl.sum(tile * tile, 1) / C + eps)
    tile = tile * scale[:, None] * tl.load(weight + c, c < C, 0.0)[None, :]
    if shift is not None:
        tile += tl.load(shift + c, c < C, 0.0)[None, :]
    if SILU:
        tile *= tl.sigmoid(tile)
    tl.store(out + first + offsets, tile, inside)
