"""Image features through open_clip: its ViTs, and CLIP's ResNets."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import Facts
from shardencode.encoders.features import Features, FeatureSettings, LoadedBackbone
from shardencode.encoders.model_files import ModelRequest
from shardencode.encoders.pixel_input import Normalise, with_pixels
from shardencode.encoders.pretrained import loading
from shardencode.errors import UsageError, need_extra
from shardencode.media.pixels import Pixels

if TYPE_CHECKING:
    import torch

_CONFIG = "open_clip_config.json"


class OpenClipSettings(FeatureSettings):
    """`type = "open_clip"`."""

    configs: ClassVar = (_CONFIG,)
    weights: ClassVar = ("open_clip_model", "open_clip_pytorch_model")

    def model_requests(self) -> dict[str, ModelRequest]:
        need_extra("open_clip", "open-clip", f'{self.where}.type = "open_clip"')
        return super().model_requests()

    def examine(self, facts: Facts) -> Facts:
        config = facts.files["model"].config(_CONFIG)
        processing, vision = config.get("preprocess_cfg", {}), config.get("model_cfg", {}).get("vision_cfg", {})
        if vision.get("timm_model_name"):
            raise UsageError(f'{self.where}.model wraps a timm model. Use its image tower with type = "timm".')
        side = vision.get("image_size", 224)
        own = Pixels(
            side,
            side,
            "squash" if processing.get("resize_mode") == "squash" else "crop",
            "pillow_bilinear" if processing.get("interpolation") == "bilinear" else "pillow_bicubic",
        )
        return with_pixels(facts, self.pixels(own), gpu_precision="fp16")

    def load(self, facts: Facts, device: "torch.device") -> LoadedBackbone:
        import open_clip
        import torch

        files = facts.files["model"]
        with loading(files, self.where):
            model = open_clip.create_model(f"local-dir:{files.folder}", require_pretrained=True, weights_only=True)
        visual = model.visual.eval().requires_grad_(False)
        is_resnet = hasattr(visual, "attnpool")
        holder = visual.attnpool if is_resnet else visual
        side = facts.decided["resolution"] // (32 if is_resnet else visual.patch_size[0])
        positions = _resized(holder.positional_embedding, side) * (self.position_embeddings != "zeros")
        holder.positional_embedding = torch.nn.Parameter(positions, requires_grad=False)
        if not is_resnet:
            visual.output_tokens = True
            if not self.final_norm:
                visual.ln_post, visual.proj = torch.nn.Identity(), None
        visual.to(device, memory_format=torch.channels_last)
        processing = files.config(_CONFIG).get("preprocess_cfg", {})
        mean = processing.get("mean", open_clip.OPENAI_DATASET_MEAN)
        normalise = Normalise(mean, processing.get("std", open_clip.OPENAI_DATASET_STD), device)
        return LoadedBackbone(self, facts, normalise, partial(_of_resnet if is_resnet else _of_vit, visual))


def _of_vit(visual: Any, images: "torch.Tensor") -> Features:
    pooled, patches = visual(images)
    return Features(pooled, patches, 0)


def _of_resnet(visual: Any, images: "torch.Tensor") -> Features:
    grid = visual.layer4(visual.layer3(visual.layer2(visual.layer1(visual.stem(images)))))
    return Features(visual.attnpool(grid), grid.flatten(2).mT, 0)


def _resized(positions: "torch.Tensor", side: int) -> "torch.Tensor":
    """As open_clip resizes a ViT's position embeddings. The first is the class token's."""
    import torch

    old = math.isqrt(len(positions) - 1)
    if old == side:
        return positions
    grid = positions[1:].T.reshape(1, -1, old, old)
    grid = torch.nn.functional.interpolate(grid, (side, side), mode="bicubic", antialias=True)
    return torch.cat([positions[:1], grid.flatten(2)[0].T])
