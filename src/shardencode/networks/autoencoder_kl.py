"""The encoder half of diffusers' `AutoencoderKL`, around the weights that diffusers has loaded."""

from typing import Any

from torch import Tensor, nn

from shardencode.networks.operations import Map, Operations
from shardencode.networks.resnet import Attention, Block, Halve


class AutoencoderKl(nn.Module):
    """Gives the latents' mean and log variance, joined along the channels."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        encoder, self.quant_conv = vae.encoder, vae.quant_conv
        self.conv_in, self.norm_out, self.conv_out = encoder.conv_in, encoder.conv_norm_out, encoder.conv_out
        self.parts = nn.ModuleList()
        for level in (*encoder.down_blocks, encoder.mid_block):
            attentions = list(getattr(level, "attentions", ()))
            for block in level.resnets:
                self.parts.append(Block(block.norm1, block.conv1, block.norm2, block.conv2, block.conv_shortcut))
                if attentions and (theirs := attentions.pop(0)):
                    layers = map(_pointwise, (theirs.to_q, theirs.to_k, theirs.to_v, theirs.to_out[0]))
                    self.parts.append(Attention(theirs.group_norm, *layers))
            self.parts.extend(Halve(step.conv) for step in getattr(level, "downsamplers", None) or ())

    def forward(self, ops: Operations[Map], images: Tensor) -> Tensor:
        x = ops.conv(self.conv_in, ops.enter(images))
        for part in self.parts:
            x = part(ops, x)
        x = ops.conv(self.conv_out, ops.norm(self.norm_out, x, silu=True))
        return ops.leave(ops.conv(self.quant_conv, x) if self.quant_conv else x)


class LibraryEncoder(nn.Module):
    """For blocks or an activation that no published model has. It has no fused path."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(vae.encoder, vae.quant_conv or nn.Identity())

    def forward(self, ops: Operations[Tensor], images: Tensor) -> Tensor:
        return ops.run(self.layers, ops.enter(images))


def _pointwise(linear: nn.Linear) -> nn.Conv2d:
    layer = nn.Conv2d(linear.in_features, linear.out_features, 1, device="meta")
    layer.weight, layer.bias = nn.Parameter(linear.weight[:, :, None, None]), linear.bias
    return layer
