"""VQGAN's convolutional encoder, and the parts that the VAEs share with it. Names are its checkpoints'."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from shardencode.networks.operations import Map, Norm, Operations


@dataclass(frozen=True, kw_only=True)
class Shape:
    """All that differs between the configs."""

    channels: int  # Of the images.
    stem: int  # The width of the first convolution.
    widths: Sequence[int]  # Of each level. All but the last end by halving the map.
    attends: Sequence[bool]  # For each level, whether attention follows each of its blocks.
    blocks: int  # In a level.
    attends_in_middle: bool  # Between the two blocks that follow the levels.
    latent: int  # The width of the result.
    halves_by_conv: bool = True  # Or else by averaging.


class ResnetEncoder(nn.Module):
    """Levels of residual blocks, each at half the size of the one before."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.widths[-1]
        self.conv_in = nn.Conv2d(shape.channels, shape.stem, 3, padding=1)
        self.down = nn.ModuleList(_Level(shape, level) for level in range(len(shape.widths)))
        self.mid = nn.ModuleDict({"block_1": _block(width, width)})
        if shape.attends_in_middle:
            self.mid["attn_1"] = _attention(width)
        self.mid["block_2"] = _block(width, width)
        self.norm_out = _norm(width)
        self.conv_out = nn.Conv2d(width, shape.latent, 3, padding=1)

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        x = ops.conv(self.conv_in, x)
        for part in (*self.down, *self.mid.values()):
            x = part(ops, x)
        return ops.conv(self.conv_out, ops.norm(self.norm_out, x, silu=True))


class _Level(nn.Module):
    """The blocks that work at one size."""

    def __init__(self, shape: Shape, level: int) -> None:
        super().__init__()
        width_in, width = [shape.stem, *shape.widths][level : level + 2]
        self.block = nn.ModuleList(_block(width if at else width_in, width) for at in range(shape.blocks))
        self.attn = nn.ModuleList(_attention(width) for _ in self.block if shape.attends[level])
        self.downsample = None
        if level < len(shape.widths) - 1:
            self.downsample = Halve(nn.Conv2d(width, width, 3, stride=2) if shape.halves_by_conv else None)

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        for at, block in enumerate(self.block):
            x = block(ops, x)
            if self.attn:
                x = self.attn[at](ops, x)
        return self.downsample(ops, x) if self.downsample else x


class Halve(nn.Module):
    """From one level's size to the next one's."""

    def __init__(self, conv: nn.Conv2d | None) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        return ops.conv_padded(self.conv, x) if self.conv else ops.pool(x)


class Block(nn.Module):
    """Two convolutions and a residual."""

    def __init__(
        self, norm1: Norm, conv1: nn.Conv2d, norm2: Norm, conv2: nn.Conv2d, shortcut: nn.Conv2d | None
    ) -> None:
        super().__init__()
        self.norm1, self.conv1, self.norm2, self.conv2, self.nin_shortcut = norm1, conv1, norm2, conv2, shortcut

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        change = ops.conv(self.conv1, ops.norm(self.norm1, x, silu=True))
        change = ops.conv(self.conv2, ops.norm(self.norm2, change, silu=True))
        return ops.add(change, ops.conv(self.nin_shortcut, x) if self.nin_shortcut else x)


class Attention(nn.Module):
    """Self-attention over the pixels, and a residual."""

    def __init__(self, norm: Norm, q: nn.Conv2d, k: nn.Conv2d, v: nn.Conv2d, out: nn.Conv2d) -> None:
        super().__init__()
        self.norm, self.q, self.k, self.v, self.proj_out = norm, q, k, v, out

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        normed = ops.norm(self.norm, x, silu=False)
        attended = ops.attend(*(ops.conv(layer, normed) for layer in (self.q, self.k, self.v)))
        return ops.add(ops.conv(self.proj_out, attended), x)


def _block(width_in: int, width: int) -> Block:
    first, second = nn.Conv2d(width_in, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
    return Block(
        _norm(width_in), first, _norm(width), second, nn.Conv2d(width_in, width, 1) if width_in != width else None
    )


def _attention(width: int) -> Attention:
    return Attention(_norm(width), *(nn.Conv2d(width, width, 1) for _ in range(4)))


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, width, eps=1e-6)
