"""The operations that a network is described in."""

from typing import Protocol, TypeVar

from torch import Tensor, nn

Map = TypeVar("Map")


class RmsNorm(nn.Module):
    """The weights of a norm of each pixel's channels: x / sqrt(mean(x^2) + eps) * weight + bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(weight), None if bias is None else nn.Parameter(bias), eps


Norm = nn.GroupNorm | RmsNorm


class Operations(Protocol[Map]):
    """One way to run a network. A `Map` is a batch of feature maps, in whatever form suits that way."""

    def enter(self, images: Tensor) -> Map:
        """From N x C x H x W floats, in any memory layout."""

    def leave(self, x: Map) -> Tensor:
        """To N x C x H x W floats."""

    def conv(self, layer: nn.Conv2d, x: Map) -> Map: ...

    def conv_patches(self, layer: nn.Conv2d, x: Map) -> Map:
        """A 1 x 1 convolution of the pixels' 2 x 2 patches."""

    def conv_padded(self, layer: nn.Conv2d, x: Map) -> Map:
        """With a row of zeros below and a column on the right."""

    def pool(self, x: Map) -> Map:
        """The mean of each 2 x 2 patch."""

    def norm(self, layer: Norm, x: Map, *, silu: bool) -> Map: ...

    def silu(self, x: Map) -> Map:
        """`x` may be overwritten."""

    def run(self, module: nn.Module, x: Map) -> Map:
        """Any module of N x C x H x W tensors."""

    def add(self, change: Map, x: Map) -> Map:
        """`change` may be overwritten."""

    def attend(self, query: Map, key: Map, value: Map) -> Map:
        """With one head, over all pixels."""

    def mix(self, depthwise: nn.Conv2d, gammas: Tensor, x: Map) -> tuple[Map, Map]:
        """y = x + g2 * depthwise(norm(x) * (1 + g0) + g1) with the edges repeated, and norm(y) * (1 + g3) + g4."""

    def add_feed_forward(self, up: nn.Linear, down: nn.Linear, gammas: Tensor, normed: Map, x: Map) -> Map:
        """x + g5 * down(gelu(up(normed))). `x` may be overwritten."""

    def nearest(self, codebook: Tensor, rows: Tensor) -> Tensor:
        """For each row, the number of the nearest code, found in fp32. Of equals it is the first."""
