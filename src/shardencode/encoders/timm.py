"""Image features through timm."""

from functools import partial
from typing import TYPE_CHECKING, Any

from shardencode.encoders.contract import Facts
from shardencode.encoders.features import Features, FeatureSettings, LoadedBackbone
from shardencode.encoders.model_files import ModelFiles, ModelRequest
from shardencode.encoders.pixel_input import Normalise, with_pixels
from shardencode.encoders.pretrained import loading
from shardencode.errors import UsageError, need_extra
from shardencode.media.pixels import Pixels

if TYPE_CHECKING:
    import torch


class TimmSettings(FeatureSettings):
    """`type = "timm"`."""

    def model_requests(self) -> dict[str, ModelRequest]:
        need_extra("timm", "timm", f'{self.where}.type = "timm"')
        return super().model_requests()

    def examine(self, facts: Facts) -> Facts:
        if "architecture" not in facts.files["model"].config():
            raise UsageError(f"{self.where}.model is no timm checkpoint. Use one such as timm/resnet18.a1_in1k.")
        processing = _processing(facts.files["model"])
        side = processing.get("input_size", [224])[-1]
        own = Pixels(
            side,
            int(side / (processing.get("crop_pct") or 0.875)),
            "squash" if processing.get("crop_mode") == "squash" else "crop",
            "pillow_bilinear" if processing.get("interpolation") == "bilinear" else "pillow_bicubic",
        )
        return with_pixels(facts, self.pixels(own), gpu_precision="fp16")

    def load(self, facts: Facts, device: "torch.device") -> LoadedBackbone:
        import timm
        import torch

        files, side = facts.files["model"], facts.decided["resolution"]
        processing = _processing(files)
        with loading(files, self.where):
            network = timm.create_model(f"local-dir:{files.folder}", pretrained=True)
            if hasattr(network, "set_input_size") and side != processing["input_size"][-1]:
                network.set_input_size(img_size=(side, side))
        network.eval().requires_grad_(False)
        if self.position_embeddings == "zeros" and getattr(network, "pos_embed", None) is not None:
            network.pos_embed.zero_()
        if hasattr(network, "num_prefix_tokens") and not self.final_norm:  # Only transformers have that.
            network.norm = network.fc_norm = torch.nn.Identity()
        network.to(device, memory_format=torch.channels_last)
        normalise = Normalise(processing["mean"], processing["std"], device)
        return LoadedBackbone(self, facts, normalise, partial(_features, network))


def _processing(files: ModelFiles) -> dict[str, Any]:
    config = files.config()
    return dict(config.get("pretrained_cfg", config))


def _features(network: Any, images: "torch.Tensor") -> Features:
    features = network.forward_features(images)
    pooled = network.forward_head(features, pre_logits=True)
    if features.ndim == 3:
        return Features(pooled, features, getattr(network, "num_prefix_tokens", 0))
    channels_last = getattr(network, "output_fmt", "NCHW") == "NHWC"
    return Features(pooled, features.flatten(1, 2) if channels_last else features.flatten(2).mT, 0)
