"""The encoder half of Paella's VQ model. Attribute names and numbers are those of the published checkpoints."""

from typing import Any

import torch
from torch import Tensor, nn

from shardencode.networks.operations import Map, Operations


class Paella(nn.Module):
    """From images to latents."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        levels, latent = config.get("levels", 2), config.get("c_latent", 4)
        widths = [config.get("c_hidden", 384) >> level for level in reversed(range(levels))]
        self.in_block = nn.ModuleDict({"1": nn.Conv2d(12, widths[0], 1)})
        self.down_blocks: Any = nn.ModuleList()
        for level, width in enumerate(widths):
            if level:
                self.down_blocks.append(nn.Conv2d(widths[level - 1], width, 4, stride=2, padding=1))
            self.down_blocks.append(_PaellaBlock(width))
        self.down_blocks.append(nn.ModuleList([nn.Conv2d(widths[-1], latent, 1, bias=False), nn.BatchNorm2d(latent)]))
        self.vquantizer = nn.ModuleDict({"codebook": nn.Embedding(config.get("codebook_size", 8192), latent)})

    @property
    def codebook(self) -> Tensor:
        return self.get_parameter("vquantizer.codebook.weight")

    def forward(self, ops: Operations[Map], images: Tensor) -> Tensor:
        first: Any = self.in_block["1"]
        *layers, (last, batch_norm) = self.down_blocks
        x = ops.conv_patches(first, ops.enter(images))
        for layer in layers:
            x = layer(ops, x) if isinstance(layer, _PaellaBlock) else ops.conv(layer, x)
        return batch_norm(ops.leave(ops.conv(last, x)))


class _PaellaBlock(nn.Module):
    """A depthwise step and a feed-forward step, each with a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gammas = nn.Parameter(torch.zeros(6))
        self.depthwise: Any = nn.ModuleDict({"1": nn.Conv2d(width, width, 3, groups=width)})
        self.channelwise: Any = nn.ModuleDict({"0": nn.Linear(width, 4 * width), "2": nn.Linear(4 * width, width)})

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        x, normed = ops.mix(self.depthwise["1"], self.gammas, x)
        return ops.add_feed_forward(self.channelwise["0"], self.channelwise["2"], self.gammas, normed, x)
