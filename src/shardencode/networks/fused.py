"""The fused path: NHWC from the pixels to the codes, with Triton kernels between the convolutions.

These steps are bound by memory, so the gain is in passes saved. A convolution's bias and a block's residual are not
added at once, but by the next kernel that reads the map anyway.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardencode.networks.attention import attention
from shardencode.networks.kernels import depthwise, group_norm, nearest, rms_norm, sums
from shardencode.networks.operations import Norm, RmsNorm

T = TypeVar("T")

_ALIGNED = 8  # Tensor cores take channels in such multiples.


@dataclass
class Sum:
    """A batch of feature maps that is `values + bias + residual`."""

    values: Tensor  # N x H x W x C, contiguous.
    bias: Tensor | None = None  # C, in fp32.
    residual: Tensor | None = None  # As `values`.

    def settle(self, total: Tensor) -> None:
        """Keep the sum that a kernel has formed, for the map's next reader."""
        self.values, self.bias, self.residual = total, None, None


class Fused:
    """`Operations` in one dtype, to be run without autocast. Each weight is prepared at its first use, and kept."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._setup: dict[object, Any] = {}

    def enter(self, images: Tensor) -> Sum:
        return Sum(F.pad(images.permute(0, 2, 3, 1).to(self._dtype), (0, -images.shape[1] % _ALIGNED)).contiguous())

    def leave(self, x: Sum) -> Tensor:
        values = self._without_residual(x).float()
        return (values if x.bias is None else values + x.bias).permute(0, 3, 1, 2)

    def conv(self, layer: nn.Conv2d, x: Sum) -> Sum:
        if layer.kernel_size != (1, 1):
            return self._conv(layer, layer.weight, self._total(x), layer.stride, layer.padding)
        # With no padding, a bias before the product is another bias after it.
        values, matrix, bias = self._without_residual(x), layer.weight.flatten(1), layer.bias
        if x.bias is not None:
            bias = matrix @ x.bias if bias is None else torch.addmv(bias, matrix, x.bias)
        return Sum(F.linear(values, self._once(layer, lambda: matrix.to(self._dtype))), bias)

    def conv_patches(self, layer: nn.Conv2d, x: Sum) -> Sum:
        return self._conv(layer, layer.weight.view(layer.out_channels, -1, 2, 2), self._total(x), 2, 0)

    def conv_padded(self, layer: nn.Conv2d, x: Sum) -> Sum:
        return self._conv(layer, layer.weight, sums.add(x.values, x.bias, x.residual, pad=1), layer.stride, 0)

    def pool(self, x: Sum) -> Sum:
        return Sum(_nhwc(F.avg_pool2d(self._without_residual(x).permute(0, 3, 1, 2), 2)), x.bias)

    def norm(self, layer: Norm, x: Sum, *, silu: bool) -> Sum:
        if isinstance(layer, RmsNorm):
            normed, total = rms_norm.apply(layer, x.values, x.bias, x.residual, silu=silu)
            if total is not None:
                x.settle(total)
            return Sum(normed)
        moments, total = group_norm.moments(x.values, x.bias, x.residual)
        if total is not None:
            x.settle(total)
        affine = group_norm.affine(moments, x.values, x.bias, layer.num_groups, layer.weight, layer.bias, layer.eps)
        return Sum(group_norm.apply(x.values, affine, silu=silu))

    def silu(self, x: Sum) -> Sum:
        return Sum(sums.add(x.values, x.bias, x.residual, silu=True))

    def run(self, module: nn.Module, x: Sum) -> Sum:
        weights = self._once(module, lambda: {name: each.to(self._dtype) for name, each in module.named_parameters()})
        return Sum(_nhwc(torch.func.functional_call(module, weights, self._total(x).permute(0, 3, 1, 2))))

    def add(self, change: Sum, x: Sum) -> Sum:
        values, residual = self._without_residual(change), self._without_residual(x)
        return Sum(values, _plus(change.bias, x.bias), residual)

    def attend(self, query: Sum, key: Sum, value: Sum) -> Sum:
        q, k, v = (self._total(part).flatten(1, 2) for part in (query, key, value))
        return Sum(attention(q, k, v).reshape(query.values.shape).contiguous())

    def mix(self, layer: nn.Conv2d, gammas: Tensor, x: Sum) -> tuple[Sum, Sum]:
        taps = self._once(layer, lambda: depthwise.folded_taps(layer.weight, layer.bias, gammas))
        total, normed = depthwise.mix(self._without_residual(x), x.bias, taps, gammas)
        return Sum(total), Sum(normed)

    def add_feed_forward(self, up: nn.Linear, down: nn.Linear, gammas: Tensor, normed: Sum, x: Sum) -> Sum:
        widening = self._once(up, lambda: (up.weight.to(self._dtype), up.bias.to(self._dtype)))
        weight, bias = self._once(down, lambda: ((gammas[5] * down.weight).to(self._dtype), gammas[5] * down.bias))
        hidden = F.gelu(F.linear(self._total(normed).flatten(0, 2), *widening))
        values = self._without_residual(x)
        values.flatten(0, 2).addmm_(hidden, weight.T)
        return Sum(values, _plus(bias, x.bias))

    def nearest(self, codebook: Tensor, rows: Tensor) -> Tensor:
        return nearest.search(rows.float().contiguous(), *self._once(codebook, lambda: nearest.prepare(codebook)))

    def _conv(self, layer: nn.Conv2d, weight: Tensor, values: Tensor, stride: Any, padding: Any) -> Sum:
        def prepare() -> Tensor:
            widened = F.pad(weight, (0, 0, 0, 0, 0, values.shape[-1] - weight.shape[1]))  # As `enter` has the pixels.
            return widened.to(self._dtype, memory_format=torch.channels_last)

        result = F.conv2d(values.permute(0, 3, 1, 2), self._once(layer, prepare), None, stride, padding)
        return Sum(_nhwc(result), layer.bias)

    def _total(self, x: Sum) -> Tensor:
        if x.bias is not None or x.residual is not None:
            x.settle(sums.add(x.values, x.bias, x.residual))
        return x.values

    def _without_residual(self, x: Sum) -> Tensor:
        """Afterwards, the map is this plus `x.bias`."""
        return x.values if x.residual is None else self._total(x)

    def _once(self, owner: object, prepare: Callable[[], T]) -> T:
        if owner not in self._setup:
            self._setup[owner] = prepare()
        return self._setup[owner]


def _nhwc(result: Tensor) -> Tensor:
    return result.permute(0, 2, 3, 1).contiguous()


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def fused_at(precision: str) -> Fused:
    return Fused({"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32))
