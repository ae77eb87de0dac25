"""The encoder half of diffusers' `AutoencoderKL`, around the weights that diffusers has loaded."""

from typing import Any

import torch
from torch import Tensor, nn

from shardencode.networks.operations import Map, Operations
from shardencode.networks.resnet import ResnetEncoder, Shape

_ATTENDS = {"DownEncoderBlock2D": False, "AttnDownEncoderBlock2D": True}
# From our names to diffusers', in this order.
_RENAMED = {
    "down.": "down_blocks.",
    ".block.": ".resnets.",
    ".attn.": ".attentions.",
    ".downsample.": ".downsamplers.0.",
    "mid.block_1.": "mid_block.resnets.0.",
    "mid.block_2.": "mid_block.resnets.1.",
    "mid.attn_1.": "mid_block.attentions.0.",
    ".nin_shortcut.": ".conv_shortcut.",
    ".norm.": ".group_norm.",
    ".q.": ".to_q.",
    ".k.": ".to_k.",
    ".v.": ".to_v.",
    ".proj_out.": ".to_out.0.",
    "norm_out.": "conv_norm_out.",
}


class AutoencoderKl(nn.Module):
    """Gives the latents' mean and log variance, joined along the channels."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        config = vae.config
        if config.act_fn not in ("silu", "swish") or set(config.down_block_types) - _ATTENDS.keys():
            raise NotImplementedError(f"there are no kernels for {config.act_fn} in {config.down_block_types}")
        shape = Shape(
            channels=config.in_channels,
            stem=config.block_out_channels[0],
            widths=config.block_out_channels,
            attends=[_ATTENDS[kind] for kind in config.down_block_types],
            blocks=config.layers_per_block,
            attends_in_middle=config.mid_block_add_attention,
            latent=2 * config.latent_channels,
            groups=config.norm_num_groups,
        )
        with torch.device("meta"):
            self.encoder = ResnetEncoder(shape)
        theirs = vae.encoder.state_dict()
        ours = {name: theirs[_their_name(name)].view(like.shape) for name, like in self.encoder.state_dict().items()}
        self.encoder.requires_grad_(False).load_state_dict(ours, assign=True)
        self.quant_conv = vae.quant_conv

    def forward(self, ops: Operations[Map], images: Tensor) -> Tensor:
        x = self.encoder(ops, ops.enter(images))
        return ops.leave(ops.conv(self.quant_conv, x) if self.quant_conv else x)


def _their_name(name: str) -> str:
    for ours, theirs in _RENAMED.items():
        name = name.replace(ours, theirs)
    return name
