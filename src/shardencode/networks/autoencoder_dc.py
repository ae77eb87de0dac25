"""The encoder half of diffusers' `AutoencoderDC`.

The large maps, which are most of the work, go through our operations. The attention blocks work on small ones, and
stay the library's.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from shardencode.networks.operations import Map, Operations, RmsNorm


class AutoencoderDc(nn.Module):
    """Gives the latents."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        encoder = vae.encoder
        theirs = [encoder.conv_in, *(block for level in encoder.down_blocks for block in level)]
        last = _Resize(encoder.conv_out, 1, _Means(1, encoder.conv_out.out_channels) if encoder.out_shortcut else None)
        self.parts = nn.ModuleList([*map(_part, theirs), last])

    def forward(self, ops: Operations[Map], images: Tensor) -> Tensor:
        x = ops.enter(images)
        for part in self.parts:
            x = part(ops, x) if isinstance(part, (_DcBlock, _Resize)) else ops.run(part, x)
        return ops.leave(x)


class _DcBlock(nn.Module):
    """Two convolutions, a norm and a residual."""

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.conv1, self.conv2 = theirs.conv1, theirs.conv2
        self.norm = RmsNorm(theirs.norm.weight, theirs.norm.bias, theirs.norm.eps)

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        change = ops.conv(self.conv2, ops.silu(ops.conv(self.conv1, x)))
        return ops.add(ops.norm(self.norm, change, silu=False), x)


class _Resize(nn.Module):
    """A convolution to another width, whose patches may be folded into channels, and a shortcut around it."""

    def __init__(self, conv: nn.Conv2d, patch: int, shortcut: nn.Module | None) -> None:
        super().__init__()
        self.conv, self.fold, self.shortcut = conv, nn.PixelUnshuffle(patch) if patch > 1 else None, shortcut

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        change = ops.conv(self.conv, x)
        if self.fold:
            change = ops.run(self.fold, change)
        return ops.add(change, ops.run(self.shortcut, x)) if self.shortcut else change


class _Means(nn.Module):
    """Folds patches into channels, and averages runs of those down to a width."""

    def __init__(self, patch: int, width: int) -> None:
        super().__init__()
        self.patch, self.width = patch, width

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_unshuffle(x, self.patch).unflatten(1, (self.width, -1)).mean(2)


def _part(theirs: Any) -> nn.Module:
    match type(theirs).__name__:
        case "Conv2d":
            return _Resize(theirs, 1, None)
        case "ResBlock":
            return _DcBlock(theirs)
        case "DCDownBlock2d":
            patch = 2 if theirs.downsample else 1
            return _Resize(
                theirs.conv, patch, _Means(2, theirs.conv.out_channels * patch**2) if theirs.shortcut else None
            )
    return theirs
