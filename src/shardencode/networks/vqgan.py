"""The encoder half of a VQGAN. Attribute names are those of the published checkpoints."""

from typing import Any

from torch import Tensor, nn

from shardencode.networks.operations import Map, Operations
from shardencode.networks.resnet import ResnetEncoder, Shape


class Vqgan(nn.Module):
    """From images to latents."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        stem, blocks = config.get("hidden_channels", 128), config.get("num_res_blocks", 2)
        widths = [stem * multiplier for multiplier in config.get("channel_mult", (1, 1, 2, 2, 4))]
        sides = [config.get("resolution", 256) >> level for level in range(len(widths))]
        shape = Shape(
            channels=config.get("num_channels", 3),
            stem=stem,
            widths=widths,
            # The published model skips a level's attention when it has only one block.
            attends=[blocks > 1 and side in config.get("attn_resolutions", (16,)) for side in sides],
            blocks=blocks,
            attends_in_middle=not config.get("no_attn_mid_block", False),
            latent=config.get("z_channels", 256),
            halves_by_conv=config.get("resample_with_conv", True),
        )
        embedded = config.get("quantized_embed_dim", 256)
        self.encoder = ResnetEncoder(shape)
        self.quant_conv = nn.Conv2d(shape.latent, embedded, 1)
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(config.get("num_embeddings", 1024), embedded)})

    @property
    def codebook(self) -> Tensor:
        return self.get_parameter("quantize.embedding.weight")

    def forward(self, ops: Operations[Map], images: Tensor) -> Tensor:
        return ops.leave(ops.conv(self.quant_conv, self.encoder(ops, ops.enter(images))))
