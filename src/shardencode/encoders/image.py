"""Image features through transformers: CLIP, SigLIP, DINOv2 and ViT."""

from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.features import FeatureEncoder
from shardencode.encoders.models import Model
from shardencode.errors import UsageError
from shardencode.pixels import Pixels, Resample

if TYPE_CHECKING:
    import torch

_FAMILIES = {"clip": "clip", "clip_vision_model": "clip", "siglip": "siglip", "siglip_vision_model": "siglip"}
_FAMILIES |= {"dinov2": "dinov2", "dinov2_with_registers": "dinov2", "vit": "vit"}
_RESAMPLE: dict[int, Resample] = {1: "pillow_lanczos", 2: "bilinear", 3: "bicubic"}
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_center_crop": False}
# What each family's image processor does where its config is silent.
_PROCESSING: dict[str, dict[str, Any]] = {
    "clip": {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]},
    "dinov2": {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]},
    "siglip": _HALF,
    "vit": _HALF | {"resample": 2},
}


class ImageEncoder(FeatureEncoder):
    _configs: ClassVar = ("config.json", "preprocessor_config.json", "processor_config.json")

    def _configure(self, models: dict[str, Model], wanted: set[str]) -> dict[str, Any]:
        super()._configure(models, wanted)
        config = self._files.config()
        if config.get("model_type") not in _FAMILIES:
            kind = config.get("model_type") or ("timm" if "architecture" in config else "non-transformers")
            raise UsageError(
                f"{self._where}.model is a {kind} model, and an image encoder takes CLIP, SigLIP, "
                "DINOv2 or ViT. Try the type timm or open_clip, or your own encoder class."
            )
        self._family = _FAMILIES[config["model_type"]]
        vision = config.get("vision_config") or config
        self._own_size = vision.get("image_size", 224)
        stated = self._files.config("processor_config.json").get("image_processor")
        stated = stated or self._files.config("preprocessor_config.json")
        self._processing = {"resample": 3, "do_center_crop": True, **_PROCESSING[self._family]}
        self._processing |= {key: value for key, value in stated.items() if value is not None}
        facts = self._use_pixels(self._own_pixels())
        patch = vision.get("patch_size", 16 if self._family != "clip" else 32)
        if isinstance(patch, int) and self._pixels.resolution < patch:
            raise UsageError(f"{self._where}.resolution is under the model's patch of {patch} pixels. Raise it.")
        return facts

    def _own_pixels(self) -> Pixels:
        crops, size = self._processing["do_center_crop"], self._processing.get("size", self._own_size)
        keeps_aspect = bool(size.get("shortest_edge")) if isinstance(size, dict) else crops
        side = _side(size)
        crop = _side(self._processing.get("crop_size", side)) if crops else side
        resample = _RESAMPLE.get(self._processing["resample"])
        if resample is None or not side or not 0 < crop <= side:
            raise UsageError(f"the preprocessing of {self._where}.model is not a resize to a square. Write an encoder.")
        return Pixels(crop, side, "crop" if keeps_aspect else "squash", resample, crop_rounds_down=True)

    def load(self, device: "torch.device") -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with self._loading():
            config = transformers.AutoConfig.from_pretrained(self._files.folder, trust_remote_code=False)
            settings = {"config": getattr(config, "vision_config", config), "dtype": torch.float32}
            self._projects = self._family == "clip" and self.final_norm and bool(self._wanted & {"pooled", "dim"})
            if self._projects:
                settings["config"].projection_dim = config.projection_dim
            model_class = {
                "clip": "CLIPVisionModelWithProjection" if self._projects else "CLIPVisionModel",
                "siglip": "SiglipVisionModel",
            }.get(self._family, "AutoModel")
            settings |= {"add_pooling_layer": False} if self._family == "vit" else {}
            self._network = self._from_pretrained(getattr(transformers, model_class), **settings)
        for name, parameter in self._network.named_parameters():
            if self.position_embeddings == "zeros" and "position_embedding" in name:
                parameter.zero_()
        for name, _ in list(self._network.named_modules()):
            if not self.final_norm and name.removeprefix("vision_model.") in ("layernorm", "post_layernorm"):
                self._network.set_submodule(name, torch.nn.Identity())
        self._network.to(device)
        normalises = self._processing.get("do_normalize", True)
        mean, deviation = (self._processing["image_mean"], self._processing["image_std"]) if normalises else ([0], [1])
        self._use_statistics(mean, deviation, device)

    def _features(self, images: "torch.Tensor") -> "tuple[torch.Tensor, torch.Tensor, int]":
        resized = self._family != "dinov2" and self._pixels.resolution != self._own_size
        output = self._network(pixel_values=images, **({"interpolate_pos_encoding": True} if resized else {}))
        tokens = output.last_hidden_state
        if self._family == "siglip":
            return tokens.mean(1) if output.pooler_output is None else output.pooler_output, tokens, 0
        leading = 1 + getattr(self._network.config, "num_register_tokens", 0)
        return output.image_embeds if self._projects else tokens[:, 0], tokens, leading


def _side(size: Any) -> int:
    if not isinstance(size, dict):
        return int(size)
    return int(size.get("shortest_edge") or (size.get("height") == size.get("width") and size.get("height")) or 0)
