"""A VAE of pictures that has no network of ours."""

from typing import Any

import torch
from torch import Tensor, nn

from shardencode.networks.operations import Operations


class AnyEncoder(nn.Module):
    """Gives the latents or, if they have a variance, their mean and log variance, joined along the channels."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        vae.decoder, self.vae = None, vae

    def forward(self, ops: Operations[Tensor], images: Tensor) -> Tensor:
        result = self.vae.encode(images, return_dict=False)[0]
        return result if isinstance(result, Tensor) else torch.cat([result.mean, result.logvar], 1)
