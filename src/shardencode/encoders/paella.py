"""The encoder half of Paella's VQ model. Attribute names are those of the published checkpoints."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Paella(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        levels, latent = config.get("levels", 2), config.get("c_latent", 4)
        widths = [config.get("c_hidden", 384) >> level for level in reversed(range(levels))]
        self.in_block = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, widths[0], 1))
        self.down_blocks = nn.Sequential()
        for level, width in enumerate(widths):
            if level:
                self.down_blocks.append(nn.Conv2d(widths[level - 1], width, 4, stride=2, padding=1))
            self.down_blocks.append(_Block(width))
        self.down_blocks.append(nn.Sequential(nn.Conv2d(widths[-1], latent, 1, bias=False), nn.BatchNorm2d(latent)))
        self.vquantizer = nn.ModuleDict({"codebook": nn.Embedding(config.get("codebook_size", 8192), latent)})

    @property
    def codebook(self) -> Tensor:
        return self.get_parameter("vquantizer.codebook.weight")

    def forward(self, images: Tensor) -> Tensor:
        return self.down_blocks(self.in_block(images))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gammas = nn.Parameter(torch.zeros(6))
        self.depthwise = nn.Sequential(nn.ReplicationPad2d(1), nn.Conv2d(width, width, 3, groups=width))
        self.channelwise = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        # In channels-last memory these permutations are free.
        x, g = x.permute(0, 2, 3, 1), self.gammas
        mixed = self.depthwise(_modulated(x, g[0], g[1]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        x = torch.addcmul(x, mixed, g[2])
        return torch.addcmul(x, self.channelwise(_modulated(x, g[3], g[4])), g[5]).permute(0, 3, 1, 2)


def _modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """norm(x) * (1 + scale) + shift, as the norm's own weight and bias, which saves two passes over x."""
    width = x.shape[-1]
    return F.layer_norm(x, (width,), (1 + scale).repeat(width), shift.repeat(width), eps=1e-6)
