"""Image features through transformers: CLIP, SigLIP, DINOv2 and ViT."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import Facts
from shardencode.encoders.features import Features, FeatureSettings, LoadedBackbone
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.pixel_input import Normalise
from shardencode.encoders.pretrained import from_pretrained, loading, quiet_transformers
from shardencode.errors import UsageError
from shardencode.media.pixels import Pixels, Resample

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


class ImageSettings(FeatureSettings):
    """`type = "image"`."""

    configs: ClassVar = ("config.json", "preprocessor_config.json", "processor_config.json")
    spatial_axes: ClassVar = {"grid": (0, 1), "tokens": (0,)}

    def bucket_axes(self) -> Mapping[str, tuple[int, ...]]:
        return {out: axes for out, axes in super().bucket_axes().items() if not (out == "tokens" and self.tokens)}

    def examine(self, facts: Facts) -> Facts:
        files = facts.files["model"]
        config = files.config()
        if config.get("model_type") in ("siglip2", "siglip2_vision_model"):
            raise UsageError(
                f"{self.where}.model is SigLIP 2 NaFlex, which gives each image a grid of its own. "
                "Use a SigLIP 2 of one resolution, such as google/siglip2-base-patch16-224, or your own encoder class."
            )
        if config.get("model_type") not in _FAMILIES:
            kind = config.get("model_type") or ("timm" if "architecture" in config else "non-transformers")
            raise UsageError(
                f"{self.where}.model is a {kind} model, and an image encoder takes CLIP, SigLIP, "
                "DINOv2 or ViT. Try the type timm or open_clip, or your own encoder class."
            )
        own = self._own_pixels(files)
        patch = _vision(files).get("patch_size", 16 if _family(files) != "clip" else 32)
        if isinstance(patch, int) and (self.resolution or own.resolution) < patch:
            raise UsageError(f"{self.where}.resolution is under the model's patch of {patch} pixels. Raise it.")
        projects = _family(files) == "clip" and self.final_norm and "pooled" in facts.stored
        return self.examined(facts, own, patch if isinstance(patch, int) else 1, stores_projection=projects)

    def load(self, facts: Facts, device: "torch.device") -> LoadedBackbone:
        files = facts.files["model"]
        family, processing = _family(files), _processing(files)
        projects = family == "clip" and self.final_norm and bool(facts.stored & {"pooled", "dim"})
        is_resized = family != "dinov2" and (self.fit == "bucket" or facts.decided["resolution"] != _own_size(files))
        network = self.shared(facts, device, projects, lambda: self._network(files, projects))

        def backbone(images: "torch.Tensor") -> Features:
            output = network(pixel_values=images, **({"interpolate_pos_encoding": True} if is_resized else {}))
            tokens = output.last_hidden_state
            if family == "siglip":
                return Features(tokens.mean(1) if output.pooler_output is None else output.pooler_output, tokens, 0)
            leading = 1 + getattr(network.config, "num_register_tokens", 0)
            return Features(output.image_embeds if projects else tokens[:, 0], tokens, leading)

        normalises = processing.get("do_normalize", True)
        mean, deviation = (processing["image_mean"], processing["image_std"]) if normalises else ([0], [1])
        return LoadedBackbone(self, facts, Normalise(mean, deviation, device), backbone)

    def _own_pixels(self, files: ModelFiles) -> Pixels:
        processing = _processing(files)
        crops, size = processing["do_center_crop"], processing.get("size", _own_size(files))
        keeps_aspect = bool(size.get("shortest_edge")) if isinstance(size, dict) else crops
        side = _side(size)
        crop = _side(processing.get("crop_size", side)) if crops else side
        resample = _RESAMPLE.get(processing["resample"])
        if resample is None or not side or not 0 < crop <= side:
            raise UsageError(f"the preprocessing of {self.where}.model is not a resize to a square. Write an encoder.")
        return Pixels(crop, side, "crop" if keeps_aspect else "squash", resample, crop_rounds_down=True)

    def _network(self, files: ModelFiles, projects: bool) -> Any:
        import torch

        transformers, family = quiet_transformers(), _family(files)
        with loading(files, self.where):
            config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
            settings = {"config": getattr(config, "vision_config", config), "dtype": torch.float32}
            if projects:
                settings["config"].projection_dim = config.projection_dim
            model_class = {
                "clip": "CLIPVisionModelWithProjection" if projects else "CLIPVisionModel",
                "siglip": "SiglipVisionModel",
            }.get(family, "AutoModel")
            settings |= {"add_pooling_layer": False} if family == "vit" else {}
            network = from_pretrained(getattr(transformers, model_class), files, self.where, **settings)
        for name, parameter in network.named_parameters():
            if self.position_embeddings == "zeros" and "position_embedding" in name:
                parameter.zero_()
        for name, _ in list(network.named_modules()):
            if not self.final_norm and name.removeprefix("vision_model.") in ("layernorm", "post_layernorm"):
                network.set_submodule(name, torch.nn.Identity())
        return network


def _family(files: ModelFiles) -> str:
    return _FAMILIES[files.config()["model_type"]]


def _vision(files: ModelFiles) -> dict[str, Any]:
    return files.config().get("vision_config") or files.config()


def _own_size(files: ModelFiles) -> Any:
    return _vision(files).get("image_size", 224)


def _processing(files: ModelFiles) -> dict[str, Any]:
    stated = files.config("processor_config.json").get("image_processor") or files.config("preprocessor_config.json")
    usual = {"resample": 3, "do_center_crop": True, **_PROCESSING[_family(files)]}
    return usual | {key: value for key, value in stated.items() if value is not None}


def _side(size: Any) -> int:
    if not isinstance(size, dict):
        return int(size)
    return int(size.get("shortest_edge") or (size.get("height") == size.get("width") and size.get("height")) or 0)
