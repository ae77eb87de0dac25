"""Image features through timm."""

from typing import TYPE_CHECKING, Any

from shardencode.encoders.features import FeatureEncoder
from shardencode.encoders.models import Model
from shardencode.errors import UsageError, need_extra
from shardencode.pixels import Pixels

if TYPE_CHECKING:
    import torch


class TimmEncoder(FeatureEncoder):
    def _model_requests(self) -> dict[str, Any]:
        need_extra("timm", "timm", f'{self._where}.type = "timm"')
        return super()._model_requests()

    def _configure(self, models: dict[str, Model], wanted: set[str]) -> dict[str, Any]:
        super()._configure(models, wanted)
        config = self._files.config()
        if "architecture" not in config:
            raise UsageError(f"{self._where}.model is no timm checkpoint. Use one such as timm/resnet18.a1_in1k.")
        self._processing = own = config.get("pretrained_cfg", config)
        side = own.get("input_size", [224])[-1]
        return self._use_pixels(
            Pixels(
                side,
                int(side / (own.get("crop_pct") or 0.875)),
                "squash" if own.get("crop_mode") == "squash" else "crop",
                "pillow_bilinear" if own.get("interpolation") == "bilinear" else "pillow_bicubic",
            )
        )

    def load(self, device: "torch.device") -> None:
        import timm
        import torch

        with self._loading():
            network = timm.create_model(f"local-dir:{self._files.folder}", pretrained=True)
            if hasattr(network, "set_input_size") and self._pixels.resolution != self._processing["input_size"][-1]:
                network.set_input_size(img_size=(self._pixels.resolution,) * 2)
        self._network = network.eval().requires_grad_(False)
        self._is_transformer = hasattr(network, "num_prefix_tokens")
        if self.position_embeddings == "zeros" and getattr(network, "pos_embed", None) is not None:
            network.pos_embed.zero_()
        if self._is_transformer and not self.final_norm:
            network.norm = network.fc_norm = torch.nn.Identity()
        network.to(device, memory_format=torch.channels_last)
        self._use_statistics(self._processing["mean"], self._processing["std"], device)

    def _features(self, images: "torch.Tensor") -> "tuple[torch.Tensor, torch.Tensor, int]":
        features = self._network.forward_features(images)
        pooled = self._network.forward_head(features, pre_logits=True)
        if features.ndim == 3:
            return pooled, features, getattr(self._network, "num_prefix_tokens", 0)
        channels_last = getattr(self._network, "output_fmt", "NCHW") == "NHWC"
        return pooled, features.flatten(1, 2) if channels_last else features.flatten(2).mT, 0
