"""The first half of a Paella block: norm, modulation, the depthwise step and the residual, and then the next norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardencode.networks.kernels import launching
from shardencode.networks.kernels.sums import load_sum
from shardencode.networks.plain import LAYER_NORM_EPS


def folded_taps(weight: Tensor, bias: Tensor | None, gammas: Tensor) -> Tensor:
    """10 x C: the nine taps and the bias, with the modulation before them and the gain after them folded in.

    That is exact because the edges are repeated, so every tap meets a real pixel.
    """
    taps = weight.flatten(1).T
    offset = gammas[1] * taps.sum(0) + (0 if bias is None else bias)
    return (gammas[2] * torch.cat([(1 + gammas[0]) * taps, offset[None]])).contiguous()


def mix(values: Tensor, bias: Tensor | None, taps: Tensor, gammas: Tensor) -> tuple[Tensor, Tensor]:
    """`Operations.mix` of `values + bias`. The first norm is never stored, only each pixel's two statistics."""
    count, height, width, channels = values.shape
    pixels, columns = count * height * width, triton.next_power_of_2(channels)
    rows = max(launching.TILE // columns, 1)
    programs, constants = triton.cdiv(pixels, rows), {"EPS": LAYER_NORM_EPS, "C": channels, "BP": rows, "BC": columns}
    statistics = values.new_empty((pixels, 2), dtype=torch.float32)
    launching.launch(pixel_statistics, programs, values, bias, statistics, pixels, **constants)
    total, normed = torch.empty_like(values), torch.empty_like(values)
    arguments = (values, bias, statistics, taps, gammas, total, normed, pixels, height, width)
    launching.launch(mix_depthwise, programs, *arguments, **constants)
    return total, normed


@triton.jit
def _mean_and_scale(
    tile: tl.tensor, inside: tl.tensor, EPS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    mean = tl.sum(tl.where(inside, tile, 0.0), 1) / C
    deviation = tl.where(inside, tile - mean[:, None], 0.0)
    return mean, 1 / tl.sqrt(tl.sum(deviation * deviation, 1) / C + EPS)


@triton.jit
def pixel_statistics(
    values: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    EPS: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    start, p, c = tl.program_id(0).to(tl.int64) * BP, tl.arange(0, BP), tl.arange(0, BC)
    exists = start + p < pixels
    inside = exists[:, None] & (c < C)[None, :]
    tile = load_sum(values, bias, None, start * C, p[:, None] * C + c[None, :], c, inside, C)
    mean, scale = _mean_and_scale(tile, inside, EPS, C)
    tl.store(out + (start + p) * 2, mean, exists)
    tl.store(out + (start + p) * 2 + 1, scale, exists)


@triton.jit
def mix_depthwise(
    values: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    taps: tl.tensor,
    gammas: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    EPS: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    start, p, c = tl.program_id(0).to(tl.int64) * BP, tl.arange(0, BP), tl.arange(0, BC)
    exists = start + p < pixels
    first, offsets, inside = start * C, p[:, None] * C + c[None, :], exists[:, None] & (c < C)[None, :]
    in_image = (start % (height * width)).to(tl.int32) + p
    row, column = in_image // width % height, in_image % width
    tile = load_sum(values, bias, None, first, offsets, c, inside, C) + tl.load(taps + 9 * C + c, c < C, 0.0)[None, :]
    for tap in tl.static_range(9):
        down = tl.minimum(tl.maximum(row + (tap // 3 - 1), 0), height - 1) - row
        right = tl.minimum(tl.maximum(column + (tap % 3 - 1), 0), width - 1) - column
        other = (p + down * width + right)[:, None]
        mean = tl.load(statistics + start * 2 + other * 2, exists[:, None], 0.0)
        scale = tl.load(statistics + start * 2 + other * 2 + 1, exists[:, None], 0.0)
        neighbour = load_sum(values, bias, None, first, other * C + c[None, :], c, inside, C)
        tile += (neighbour - mean) * scale * tl.load(taps + tap * C + c, c < C, 0.0)[None, :]
    tl.store(total + first + offsets, tile, inside)
    new_mean, new_scale = _mean_and_scale(tile, inside, EPS, C)
    modulated = (tile - new_mean[:, None]) * (new_scale * (1 + tl.load(gammas + 3)))[:, None] + tl.load(gammas + 4)
    tl.store(normed + first + offsets, modulated, inside)
