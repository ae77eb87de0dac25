"""The plain path: torch's own operations, under the caller's autocast."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardencode.networks import winograd
from shardencode.networks.attention import attention
from shardencode.networks.operations import Norm, RmsNorm

LAYER_NORM_EPS = 1e-6
_MAX_SCORES = 1 << 27  # Half a gigabyte.


def layout_on(device: torch.device) -> torch.memory_format:
    """CUDA's group norm takes and gives NCHW only, so channels-last would cost two transposes for each."""
    return torch.contiguous_format if device.type == "cuda" else torch.channels_last


class Plain:
    """`Operations` whose maps are N x C x H x W tensors."""

    def __init__(self) -> None:
        self._taps: dict[nn.Conv2d, list[Tensor]] = {}  # Prepared at the first use.

    def enter(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=layout_on(images.device))

    def leave(self, x: Tensor) -> Tensor:
        return x

    def conv(self, layer: nn.Conv2d, x: Tensor) -> Tensor:
        if not winograd.suits(layer, x):
            return layer(x)
        if layer not in self._taps:
            self._taps[layer] = winograd.prepare(layer.weight)
        return winograd.conv(self.enter(x), self._taps[layer], layer.bias)

    def conv_patches(self, layer: nn.Conv2d, x: Tensor) -> Tensor:
        return layer(F.pixel_unshuffle(x, 2))

    def conv_padded(self, layer: nn.Conv2d, x: Tensor) -> Tensor:
        return layer(F.pad(x, (0, 1, 0, 1)))

    def pool(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 2)

    def norm(self, layer: Norm, x: Tensor, *, silu: bool) -> Tensor:
        if isinstance(layer, RmsNorm):
            normed = _rms_norm(layer, x)
        elif x.is_cpu and not torch.compiler.is_compiling():
            normed = _group_norm(layer, x)
        else:  # F.group_norm refuses a 1 x 1 map in a batch of one, and values must not depend on the batch.
            normed = torch.group_norm(x, layer.num_groups, layer.weight, layer.bias, layer.eps)
        return self.silu(normed) if silu else normed

    def silu(self, x: Tensor) -> Tensor:
        return F.silu(x, inplace=True)

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        return self.enter(module(x))

    def add(self, change: Tensor, x: Tensor) -> Tensor:
        return change.add_(x)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The fast kernels need each pixel's channels side by side.
        q, k, v = (part.flatten(2).mT.contiguous() for part in (query, key, value))
        return self.enter(attention(q, k, v).mT.reshape(query.shape))

    def mix(self, depthwise: nn.Conv2d, gammas: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.enter(_modulated(x, gammas[0], gammas[1]))
        x = _add_scaled(x, depthwise(F.pad(normed, (1, 1, 1, 1), "replicate")), gammas[2])
        return x, _modulated(x, gammas[3], gammas[4])

    def add_feed_forward(self, up: nn.Linear, down: nn.Linear, gammas: Tensor, normed: Tensor, x: Tensor) -> Tensor:
        return _add_scaled(x, down(F.gelu(up(normed.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2), gammas[5])

    def nearest(self, codebook: Tensor, rows: Tensor) -> Tensor:
        # The nearest code maximises z.e - |e|^2 / 2.
        with without_autocast(rows):
            half_norms, pieces = codebook.square().sum(1) / 2, rows.float().split(max(_MAX_SCORES // len(codebook), 1))
            return torch.cat([torch.addmm(half_norms, piece, codebook.T, beta=-1).argmax(1) for piece in pieces])


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def _group_norm(layer: nn.GroupNorm, x: Tensor) -> Tensor:
    """With the channels last, torch's CPU kernel sums a map from end to end, and is 2e-3 off at 1024 px."""

    def by_group(values: Tensor) -> Tensor:
        groups = values.mean((2, 3)).view(len(x), layer.num_groups, -1)
        return groups.mean(2, keepdim=True).expand_as(groups).reshape(len(x), -1, 1, 1)

    exact = x.float()
    mean = by_group(exact)
    squares = (exact - mean).square_()
    scale = by_group(squares).add_(layer.eps).rsqrt_() * layer.weight[:, None, None]
    return torch.addcmul(layer.bias[:, None, None] - mean * scale, exact, scale, out=squares)


def _rms_norm(layer: RmsNorm, x: Tensor) -> Tensor:
    """In fp32. The squares' memory takes the result, because a CPU pays for each new large map in page faults."""
    exact = x.float()
    normed = exact.square()
    torch.mul(exact, normed.mean(1, keepdim=True).add_(layer.eps).rsqrt_(), out=normed).mul_(
        layer.weight[:, None, None]
    )
    return normed if layer.bias is None else normed.add_(layer.bias[:, None, None])


def _add_scaled(x: Tensor, change: Tensor, gain: Tensor) -> Tensor:
    with without_autocast(x):  # Which would make the sum, and all later ones, fp32.
        return torch.addcmul(x, change, gain)


def _modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """norm(x) * (1 + scale) + shift, as the norm's own weight and bias, which saves two passes over x."""
    width = x.shape[1]
    weight, bias = (1 + scale).repeat(width), shift.repeat(width)
    return F.layer_norm(x.permute(0, 2, 3, 1), (width,), weight, bias, LAYER_NORM_EPS).permute(0, 3, 1, 2)
