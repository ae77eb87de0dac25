"""Image features through open_clip: its ViTs, and CLIP's ResNets."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import Facts
from shardencode.encoders.features import Features, FeatureSettings, LoadedBackbone
from shardencode.encoders.file_choice import ModelRequest
from shardencode.encoders.pixel_input import Normalise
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
        height, side = side if isinstance(side, list) else (side, side)
        is_other = height != side or processing.get("resize_mode") == "longest"
        # open_clip leaves the class token out of the tokens of such a ViT.
        drops_class = isinstance(vision.get("layers", 12), int) and not vision.get("attentional_pool")
        drops_class = drops_class and vision.get("pool_type", "tok") in ("tok", "avg") and "tokens" in facts.stored
        own = Pixels(
            side,
            side,
            "squash" if processing.get("resize_mode") == "squash" else "crop",
            "pillow_bilinear" if processing.get("interpolation") == "bilinear" else "pillow_bicubic",
        )
        return self.examined(facts, own, resizes_otherwise=is_other, adds_class=drops_class)

    def load(self, facts: Facts, device: "torch.device") -> LoadedBackbone:
        import open_clip

        visual = self.shared(facts, device, facts.decided["resolution"], lambda: self._tower(facts))
        processing = facts.files["model"].config(_CONFIG).get("preprocess_cfg", {})
        mean = processing.get("mean", open_clip.OPENAI_DATASET_MEAN)
        normalise = Normalise(mean, processing.get("std", open_clip.OPENAI_DATASET_STD), device)
        is_resnet = hasattr(visual, "attnpool")
        backbone = partial(_of_resnet, visual) if is_resnet else _Vit(visual, facts.details["adds_class"])
        return LoadedBackbone(self, facts, normalise, backbone)

    def _tower(self, facts: Facts) -> Any:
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
        return visual.to(memory_format=torch.channels_last)


class _Vit:
    """Gives a ViT's features."""

    def __init__(self, visual: Any, adds_class: bool) -> None:
        self._visual, self._adds_class = visual, adds_class
        if adds_class:
            visual.transformer.register_forward_hook(self._keep_class_token)

    def __call__(self, images: "torch.Tensor") -> Features:
        import torch

        pooled, tokens = self._visual(images)
        if not self._adds_class:
            return Features(pooled, tokens, int(self._visual.pool_type == "avg_all" and not self._visual.attn_pool))
        first = self._class_token if self._visual.final_ln_after_pool else self._visual.ln_post(self._class_token)
        return Features(pooled, torch.cat([first, tokens], 1), 1)

    def _keep_class_token(self, _module: Any, _inputs: Any, tokens: "torch.Tensor") -> None:
        self._class_token = tokens[:, :1].clone()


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
