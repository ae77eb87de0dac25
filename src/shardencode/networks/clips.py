"""VAEs on clips, which are N x 3 x T x H x W. Each gives what an image VAE's network does, with an axis of time."""

from typing import Any

import torch
from torch import Tensor, nn

from shardencode.networks.operations import Operations


class VideoVae(nn.Module):
    """diffusers' own encoder, with its way of working through time. `still` is a faster network for one frame."""

    def __init__(self, vae: Any, still: nn.Module | None, tiling: bool) -> None:
        super().__init__()
        vae.decoder = None
        if tiling:
            vae.enable_tiling()
        self.vae, self.still = vae, None if tiling else still

    def forward(self, ops: Operations[Any], clips: Tensor) -> Tensor:
        clips = clips if clips.ndim == 5 else clips[:, :, None]
        if self.still and clips.shape[2] == 1:
            return self.still(ops, clips[:, :, 0])
        return self.vae.encode(clips).latent_dist.parameters


class ImageVae(nn.Module):
    """One frame at a time."""

    def __init__(self, still: nn.Module) -> None:
        super().__init__()
        self.still = still

    def forward(self, ops: Operations[Any], clips: Tensor) -> Tensor:
        frames = [self.still(ops, frame) for frame in clips.unbind(2)]
        return torch.cat(frames, 2) if frames[0].ndim == 5 else torch.stack(frames, 2)
