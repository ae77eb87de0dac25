"""The encoder half of a VQGAN. Attribute names are those of the published checkpoints."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Vqgan(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        latent, embedded = config.get("z_channels", 256), config.get("quantized_embed_dim", 256)
        self.encoder = _Encoder(config, latent)
        self.quant_conv = nn.Conv2d(latent, embedded, 1)
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(config.get("num_embeddings", 1024), embedded)})

    @property
    def codebook(self) -> Tensor:
        return self.get_parameter("quantize.embedding.weight")

    def forward(self, images: Tensor) -> Tensor:
        return self.quant_conv(self.encoder(images))


class _Encoder(nn.Module):
    def __init__(self, config: dict[str, Any], latent: int) -> None:
        super().__init__()
        width = base = config.get("hidden_channels", 128)
        multipliers = config.get("channel_mult", (1, 1, 2, 2, 4))
        self.conv_in = nn.Conv2d(config.get("num_channels", 3), base, 3, padding=1)
        self.down = nn.ModuleList()
        for level, multiplier in enumerate(multipliers):
            self.down.append(_Level(config, level, width, base * multiplier, level == len(multipliers) - 1))
            width = base * multiplier
        self.mid = nn.Sequential()
        self.mid.add_module("block_1", _Block(width, width))
        if not config.get("no_attn_mid_block", False):
            self.mid.add_module("attn_1", _Attention(width))
        self.mid.add_module("block_2", _Block(width, width))
        self.norm_out = _Norm(width)
        self.conv_out = nn.Conv2d(width, latent, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        for level in self.down:
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(self.mid(x)), inplace=True))


class _Level(nn.Module):
    def __init__(self, config: dict[str, Any], level: int, width_in: int, width: int, is_last: bool) -> None:
        super().__init__()
        count = config.get("num_res_blocks", 2)
        self.block = nn.ModuleList(_Block(width if at else width_in, width) for at in range(count))
        # The published model skips a level's attention when it has only one.
        attends = count > 1 and config.get("resolution", 256) >> level in config.get("attn_resolutions", (16,))
        self.attn = nn.ModuleList(_Attention(width) if attends else nn.Identity() for _ in range(count))
        strided = config.get("resample_with_conv", True)
        self.downsample = nn.Identity() if is_last else _Halve(width) if strided else nn.AvgPool2d(2)

    def forward(self, x: Tensor) -> Tensor:
        for block, attention in zip(self.block, self.attn, strict=True):
            x = attention(block(x))
        return self.downsample(x)


class _Halve(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class _Block(nn.Module):
    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _Norm(width_in), _Conv3x3(width_in, width)
        self.norm2, self.conv2 = _Norm(width), _Conv3x3(width, width)
        self.nin_shortcut = nn.Identity() if width_in == width else nn.Conv2d(width_in, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        change = self.conv1(F.silu(self.norm1(x), inplace=True))
        return self.conv2(F.silu(self.norm2(change), inplace=True)).add_(self.nin_shortcut(x))


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _Norm(width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (part(normed).flatten(2).mT[:, None] for part in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))


class _Norm(nn.GroupNorm):
    def __init__(self, width: int) -> None:
        super().__init__(32, width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        # F.group_norm refuses a 1 x 1 map in a batch of one, and values must not depend on the batch.
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _Conv3x3(nn.Conv2d):
    def __init__(self, width_in: int, width: int) -> None:
        super().__init__(width_in, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        # On a CPU, NNPACK's Winograd convolution is about twice as fast on wide, large feature maps.
        if x.is_cpu and self.in_channels >= 128 and x.shape[-1] >= 32 and _can_use_nnpack():
            return torch._nnpack_spatial_convolution(x.contiguous(), self.weight.contiguous(), self.bias, [1, 1])
        return super().forward(x)


def _can_use_nnpack() -> bool:
    plain = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return plain and torch.backends.nnpack.is_available()
