"""The encoder half of Wan's VAE, which is also Qwen-Image's, for pictures.

A picture is a clip of one frame. Its convolutions are causal, so all their taps in time but the last see only zeros,
and the steps that halve the frame rate pass the first frame by. What is left is a network in two dimensions.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shardencode.networks.operations import Map, Operations, RmsNorm
from shardencode.networks.resnet import Attention, Block, Halve


class AutoencoderWan(nn.Module):
    """Gives the latents' mean and log variance, joined along the channels, with an axis of one frame."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        encoder, middle = vae.encoder, vae.encoder.mid_block
        self.patch = vae.config.get("patch_size") or 1
        self.conv_in = _flat(encoder.conv_in)
        first, last = middle.resnets
        self.parts = nn.ModuleList(map(_part, [*encoder.down_blocks, first, *middle.attentions, last]))
        self.norm_out, self.conv_out = _norm(encoder.norm_out), _flat(encoder.conv_out)
        self.quant_conv = _flat(vae.quant_conv)

    def forward(self, ops: Operations[Map], images: Tensor) -> Tensor:
        patches = images.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        x = ops.conv(self.conv_in, ops.enter(patches.permute(0, 1, 5, 3, 2, 4).flatten(1, 3)))
        for part in self.parts:
            x = part(ops, x)
        x = ops.conv(self.conv_out, ops.norm(self.norm_out, x, silu=True))
        return ops.leave(ops.conv(self.quant_conv, x))[:, :, None]


class _BypassedLevel(nn.Module):
    """Wan 2.2 adds a level's averaged input to its output."""

    def __init__(self, level: Any) -> None:
        super().__init__()
        self.parts = nn.ModuleList(map(_part, [*level.resnets, *filter(None, [level.downsampler])]))
        self.average = nn.Sequential(nn.Unflatten(2, (1, -1)), level.avg_shortcut, nn.Flatten(2, 3))

    def forward(self, ops: Operations[Map], x: Map) -> Map:
        change = x
        for part in self.parts:
            change = part(ops, change)
        return ops.add(change, ops.run(self.average, x))


def _part(theirs: Any) -> nn.Module:
    match type(theirs).__name__.removeprefix("Wan").removeprefix("QwenImage"):
        case "ResidualBlock":
            shortcut = _flat(theirs.conv_shortcut) if isinstance(theirs.conv_shortcut, nn.Conv3d) else None
            return Block(_norm(theirs.norm1), _flat(theirs.conv1), _norm(theirs.norm2), _flat(theirs.conv2), shortcut)
        case "AttentionBlock":
            q, k, v = map(_conv, theirs.to_qkv.weight.chunk(3), theirs.to_qkv.bias.chunk(3))
            return Attention(_norm(theirs.norm), q, k, v, theirs.proj)
        case "Resample":
            return Halve(theirs.resample[1])
        case "ResidualDownBlock":
            return _BypassedLevel(theirs)
    raise NotImplementedError(f"this version of diffusers has a {type(theirs).__name__} in the encoder")


def _flat(causal: Any) -> nn.Conv2d:
    return _conv(causal.weight[:, :, -1], causal.bias)


def _conv(weight: Tensor, bias: Tensor) -> nn.Conv2d:
    width_out, width_in, side, _ = weight.shape
    layer = nn.Conv2d(width_in, width_out, side, padding=side // 2, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.clone(memory_format=torch.contiguous_format)), nn.Parameter(bias)
    return layer


def _norm(theirs: Any) -> RmsNorm:
    """They divide by the length, or by 1e-12 if that is more."""
    return RmsNorm(theirs.gamma.flatten(), None, 1e-24 / len(theirs.gamma))
