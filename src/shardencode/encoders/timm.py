"""Image features through timm."""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from shardencode.encoders.contract import Facts
from shardencode.encoders.features import Features, FeatureSettings, LoadedBackbone
from shardencode.encoders.file_choice import ModelRequest
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.pixel_input import Normalise
from shardencode.encoders.pretrained import loading
from shardencode.errors import UsageError, need_extra
from shardencode.media.pixels import Pixels

if TYPE_CHECKING:
    import torch

_FINAL_NORMS = ("norm", "fc_norm", "head.norm")


class TimmSettings(FeatureSettings):
    """`type = "timm"`."""

    def model_requests(self) -> dict[str, ModelRequest]:
        need_extra("timm", "timm", f'{self.where}.type = "timm"')
        return super().model_requests()

    def examine(self, facts: Facts) -> Facts:
        if "architecture" not in facts.files["model"].config():
            raise UsageError(f"{self.where}.model is no timm checkpoint. Use one such as timm/resnet18.a1_in1k.")
        processing = _processing(facts.files["model"])
        *_, height, side = processing.get("input_size", [224, 224])
        own = Pixels(
            side,
            int(side / (processing.get("crop_pct") or 0.875)),
            "squash" if processing.get("crop_mode") == "squash" else "crop",
            "pillow_bilinear" if processing.get("interpolation") == "bilinear" else "pillow_bicubic",
        )
        return self.examined(facts, own, resizes_otherwise=height != side or processing.get("crop_mode") == "border")

    def load(self, facts: Facts, device: "torch.device") -> LoadedBackbone:
        processing = _processing(facts.files["model"])
        network = self.shared(facts, device, facts.decided["resolution"], lambda: self._network(facts))
        normalise = Normalise(processing["mean"], processing["std"], device)
        return LoadedBackbone(self, facts, normalise, partial(self._features, network))

    def _network(self, facts: Facts) -> Any:
        import timm
        import torch

        files, side = facts.files["model"], facts.decided["resolution"]
        with loading(files, self.where):
            network = timm.create_model(f"local-dir:{files.folder}", pretrained=True)
            if hasattr(network, "set_input_size") and side != _processing(files)["input_size"][-1]:
                network.set_input_size(img_size=(side, side))
        network.eval().requires_grad_(False)
        if self.position_embeddings == "zeros" and getattr(network, "pos_embed", None) is not None:
            network.pos_embed.zero_()
        for name in [] if self.final_norm else self._final_norms(network):
            network.set_submodule(name, torch.nn.Identity())
        return network.to(memory_format=torch.channels_last)

    def _final_norms(self, network: Any) -> list[str]:
        """A convolutional network's batch norms are no final norm."""
        modules = dict(network.named_modules())
        norms = [name for name, module in modules.items() if re.match("LayerNorm|RmsNorm", type(module).__name__, re.I)]
        first = [name for name in ("norm", "fc_norm") if name in modules and hasattr(network, "num_prefix_tokens")]
        more = [name for name in _FINAL_NORMS if name in norms and name not in first]
        unknown = [] if first or more else [name for name in norms if "." not in name]
        if unknown:
            raise UsageError(f"the final norm of {self.where}.model is not known. Set {self.where}.final_norm = true.")
        return first + more

    def _features(self, network: Any, images: "torch.Tensor") -> Features:
        features = network.forward_features(images)
        if isinstance(features, list | tuple):
            raise UsageError(f"{self.where}.model has several branches of features. Use your own encoder class.")
        pooled = network.forward_head(features, pre_logits=True)
        if features.ndim == 3:
            return Features(pooled, features, getattr(network, "num_prefix_tokens", 0))
        channels_last = getattr(network, "output_fmt", "NCHW") == "NHWC"
        return Features(pooled, features.flatten(1, 2) if channels_last else features.flatten(2).mT, 0)


def _processing(files: ModelFiles) -> dict[str, Any]:
    config = files.config()
    return dict(config.get("pretrained_cfg", config))
