"""A map's bias and residual, added in one pass that can also apply SiLU and pad it."""

import triton
import triton.language as tl
from torch import Tensor

from shardencode.networks.kernels import launching


def add(values: Tensor, bias: Tensor | None, residual: Tensor | None, pad: int = 0, *, silu: bool = False) -> Tensor:
    """`pad` is the number of rows of zeros below, and of columns on the right."""
    count, height, width, channels = values.shape
    total = values.new_empty((count, height + pad, width + pad, channels))
    rows, columns = launching.tile(height * width, channels)
    programs = count * triton.cdiv((height + pad) * (width + pad), rows) * triton.cdiv(channels, columns)
    constants = {"SILU": silu, "PAD": pad, "C": channels, "BP": rows, "BC": columns}
    launching.launch(add_and_pad, programs, values, bias, residual, total, height, width, **constants)
    return total


@triton.jit
def place(
    pixels: tl.tensor, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's image, its first pixel there, and its channels."""
    across: tl.constexpr = (C + BC - 1) // BC
    tile, tiles = tl.program_id(0) // across, tl.cdiv(pixels, BP)
    return (tile // tiles).to(tl.int64), tile % tiles * BP, tl.program_id(0) % across * BC + tl.arange(0, BC)


@triton.jit
def load_sum(
    values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    c: tl.tensor,
    inside: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """A tile of the sum, in fp32. `bias` and `residual` may be None."""
    total = tl.load(values + first + offsets, inside, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + c, c < C, 0.0)[None, :]
    if residual is not None:
        total += tl.load(residual + first + offsets, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def add_and_pad(
    values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    SILU: tl.constexpr,
    PAD: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    padded = (height + PAD) * (width + PAD)
    image, start, c = place(padded, C, BP, BC)
    pixel = start + tl.arange(0, BP)
    row, column = pixel // (width + PAD), pixel % (width + PAD)
    inside = ((row < height) & (column < width))[:, None] & (c < C)[None, :]
    offsets = (row * width + column - start).to(tl.int64)[:, None] * C + c[None, :]
    total = load_sum(values, bias, residual, (image * height * width + start) * C, offsets, c, inside, C)
    if SILU:
        total *= tl.sigmoid(total)
    target = out + (image * padded + start) * C + (tl.arange(0, BP)[:, None] * C + c[None, :])
    tl.store(target, tl.where(inside, total, 0.0), (pixel < padded)[:, None] & (c < C)[None, :])
