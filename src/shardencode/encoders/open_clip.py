"""Image features through open_clip: its ViTs, and CLIP's ResNets."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.features import FeatureEncoder
from shardencode.encoders.models import Model
from shardencode.errors import UsageError, need_extra
from shardencode.pixels import Pixels

if TYPE_CHECKING:
    import torch


class OpenClipEncoder(FeatureEncoder):
    _configs: ClassVar = ("open_clip_config.json",)
    _weights: ClassVar = ("open_clip_model", "open_clip_pytorch_model")

    def _model_requests(self) -> dict[str, Any]:
        need_extra("open_clip", "open-clip", f'{self._where}.type = "open_clip"')
        return super()._model_requests()

    def _configure(self, models: dict[str, Model], wanted: set[str]) -> dict[str, Any]:
        super()._configure(models, wanted)
        config = self._files.config("open_clip_config.json")
        self._processing = own = config.get("preprocess_cfg", {})
        vision = config.get("model_cfg", {}).get("vision_cfg", {})
        if vision.get("timm_model_name"):
            raise UsageError(f'{self._where}.model wraps a timm model. Use its image tower with type = "timm".')
        side = vision.get("image_size", 224)
        return self._use_pixels(
            Pixels(
                side,
                side,
                "squash" if own.get("resize_mode") == "squash" else "crop",
                "pillow_bilinear" if own.get("interpolation") == "bilinear" else "pillow_bicubic",
            )
        )

    def load(self, device: "torch.device") -> None:
        import open_clip
        import torch

        with self._loading():
            model = open_clip.create_model(
                f"local-dir:{self._files.folder}", require_pretrained=True, weights_only=True
            )
        self._network = visual = model.visual.eval().requires_grad_(False)
        self._is_resnet = hasattr(visual, "attnpool")
        holder = visual.attnpool if self._is_resnet else visual
        side = self._pixels.resolution // (32 if self._is_resnet else visual.patch_size[0])
        positions = _resized(holder.positional_embedding, side) * (self.position_embeddings != "zeros")
        holder.positional_embedding = torch.nn.Parameter(positions, requires_grad=False)
        if not self._is_resnet:
            visual.output_tokens = True
            if not self.final_norm:
                visual.ln_post, visual.proj = torch.nn.Identity(), None
        visual.to(device, memory_format=torch.channels_last)
        mean = self._processing.get("mean", open_clip.OPENAI_DATASET_MEAN)
        self._use_statistics(mean, self._processing.get("std", open_clip.OPENAI_DATASET_STD), device)

    def _features(self, images: "torch.Tensor") -> "tuple[torch.Tensor, torch.Tensor, int]":
        visual = self._network
        if not self._is_resnet:
            pooled, patches = visual(images)
            return pooled, patches, 0
        grid = visual.layer4(visual.layer3(visual.layer2(visual.layer1(visual.stem(images)))))
        return visual.attnpool(grid), grid.flatten(2).mT, 0


def _resized(positions: "torch.Tensor", side: int) -> "torch.Tensor":
    """As open_clip resizes a ViT's position embeddings. The first is the class token's."""
    import torch

    old = math.isqrt(len(positions) - 1)
    if old == side:
        return positions
    grid = positions[1:].T.reshape(1, -1, old, old)
    grid = torch.nn.functional.interpolate(grid, (side, side), mode="bicubic", antialias=True)
    return torch.cat([positions[:1], grid.flatten(2)[0].T])
