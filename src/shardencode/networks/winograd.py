"""A 3 x 3 convolution in half the multiplications, for CPUs: Winograd's F(4, 3) down the rows.

Four rows of the result come from six mixtures of six input rows, each through an ordinary 1 x 3 convolution.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MIXED_TAPS = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], device="cpu") / 24
_STRIP = 1 << 21  # Values at a time, so that the mixtures stay in the cache.


def suits(layer: nn.Conv2d, x: Tensor) -> bool:
    """With few channels, the mixing costs what it saves."""
    is_usual = (layer.kernel_size, layer.stride, layer.padding, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not (x.is_cpu and is_usual) or min(layer.in_channels, layer.out_channels) < 96 or x.shape[2] < 16:
        return False
    return not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


def prepare(weight: Tensor) -> list[Tensor]:
    """Six kernels of one row, with the channels last."""
    rows = weight.permute(2, 0, 3, 1)
    return list((_MIXED_TAPS @ rows.flatten(1)).view(6, -1, 1, *rows.shape[2:]).permute(0, 1, 4, 2, 3))


def conv(x: Tensor, taps: list[Tensor], bias: Tensor | None) -> Tensor:
    count, channels, height, width = x.shape
    result = x.new_empty((count, height + -height % 4, width, len(taps[0]))).permute(0, 3, 1, 2)
    step = 4 * max(_STRIP // (4 * width * channels), 1)
    for top in range(0, height, step):
        out = result[:, :, top : top + step]
        rows = out.shape[2]
        strip, above, below = x[:, :, max(top - 1, 0) : top + rows + 1], int(not top), max(top + rows + 1 - height, 0)
        if above or below:
            strip = F.pad(strip, (0, 0, above, below))
        mixtures = _mixed([strip[:, :, at : at + rows : 4] for at in range(6)])
        # The second product goes into every row once, so it carries the bias.
        _unmix([F.conv2d(mixtures[at], taps[at], bias if at == 1 else None, 1, (0, 1)) for at in range(6)], out)
    return result[:, :, :height]


def _mixed(d: list[Tensor]) -> list[Tensor]:
    even, odd, near_even, near_odd = d[4].sub(d[2], alpha=4), d[3].sub(d[1], alpha=4), d[4] - d[2], d[3] - d[1]
    first, last = near_even.sub(d[2] - d[0], alpha=4), (d[5] - d[3]).sub_(near_odd, alpha=4)
    return [first, even + odd, even - odd, near_even.add(near_odd, alpha=2), near_even.sub(near_odd, alpha=2), last]


def _unmix(m: list[Tensor], out: Tensor) -> None:
    inner_sum, inner_gap, outer_sum, outer_gap = m[1] + m[2], m[1].sub_(m[2]), m[3] + m[4], m[3].sub_(m[4])
    torch.add(m[0].add_(inner_sum), outer_sum, out=out[:, :, 0::4])
    torch.add(inner_gap, outer_gap, alpha=2, out=out[:, :, 1::4])
    torch.add(inner_sum, outer_sum, alpha=4, out=out[:, :, 2::4])
    torch.add(m[5].add_(inner_gap), outer_gap, alpha=8, out=out[:, :, 3::4])
