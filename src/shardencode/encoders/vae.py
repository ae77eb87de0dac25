"""VAE latents through diffusers."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardencode.encoders.contract import Facts, FusableEncoder, Results
from shardencode.encoders.file_choice import ModelRequest, read_json
from shardencode.encoders.pixel_input import LoadedPixelEncoder, Normalise, PixelSettings, relative, with_pixels
from shardencode.encoders.pretrained import from_pretrained, loading
from shardencode.encoders.vae_file import config_from_shapes, from_one_file
from shardencode.encoders.vae_kinds import kind_of
from shardencode.errors import UsageError, need_extra
from shardencode.media.pixels import Pixels
from shardencode.options import option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


class VaeSettings(PixelSettings):
    """`type = "vae"`."""

    config: str | None = option(default=None, recipe=False)  # Where the config.json of a one-file model is.

    outputs: ClassVar = ("mean", "std", "original_size", "crop_offset")
    integer_outputs: ClassVar = ("original_size", "crop_offset")
    spatial_axes: ClassVar = {"mean": (-2, -1), "std": (-2, -1)}
    weights: ClassVar = ("diffusion_pytorch_model",)

    def usual_outputs(self) -> tuple[str, ...]:
        return ("mean", "std")

    @property
    def _is_one_file(self) -> bool:
        return self.model.lower().endswith((".safetensors", ".sft")) and not Path(self.model).expanduser().is_dir()

    def model_requests(self) -> dict[str, ModelRequest]:
        need_extra("diffusers", "diffusers", f'{self.where}.type = "vae"')
        if not self._is_one_file:
            if self.config:
                raise UsageError(f"{self.where}.config is for a model that is one .safetensors file. Remove it.")
            return super().model_requests()
        requests = {"model": ModelRequest(self.model, None, None, ())}
        beside = Path(self.model).expanduser().with_name("config.json")
        is_beside = beside.is_file() and "Autoencoder" in str(read_json(beside).get("_class_name"))
        if place := self.config or (is_beside and str(beside.parent)):
            path = Path(place).expanduser()
            place = str(path.parent) if path.name == "config.json" else place
            subfolder = None if Path(place, "config.json").expanduser().is_file() else self.subfolder
            requests["config"] = ModelRequest(place, subfolder, self.revision, self.configs)
        return requests

    def examine(self, facts: Facts) -> Facts:
        files = facts.files["model"]
        if self._is_one_file and "config" not in facts.files:
            config = config_from_shapes(files, self.where)
            log.warning(
                "%s does not say what scales its latents, so the manifest cannot. To record that, set %s.config",
                *(self.model, self.where),
            )
        else:
            config = facts.files.get("config", files).config()
        kind = kind_of(config, files, self.where)
        multiple = kind.factor if self.buckets else kind.factor * kind.patch
        pixels = self.pixels(Pixels(kind.side, kind.side, "crop", "pillow_lanczos"), multiple)
        if pixels.resolution % kind.factor:
            raise UsageError(f"{self.where}.resolution does not fit this model. Use a multiple of {kind.factor}.")
        details = {"config": config, "takes_frames": kind.takes_frames}
        return with_pixels(facts, pixels, kind.scales, details=details, cpu_batch_size=1, is_fusable=kind.is_fusable)

    def load(self, facts: Facts, device: "torch.device") -> "LoadedVae":
        import torch

        from shardencode.networks.plain import layout_on

        def encoder_half() -> Any:
            network = self._network(facts)
            network.decoder = torch.nn.Identity()
            layout = torch.contiguous_format if facts.details["takes_frames"] else layout_on(device)
            return network.to(device=device, memory_format=layout)

        network = facts.shared(repr(facts.details["config"]), device, encoder_half)
        return LoadedVae(facts, network, Normalise([0.5], [0.5], device))

    def load_decoder(self, facts: Facts) -> "Callable[[torch.Tensor], torch.Tensor]":
        network = self._network(facts)

        def decode(latents: "torch.Tensor") -> "torch.Tensor":
            image = network.decode(latents[None]).sample[0]
            return (image[:, 0] if facts.details["takes_frames"] else image) / 2 + 0.5

        return decode

    def _network(self, facts: Facts) -> Any:
        import diffusers

        diffusers.utils.logging.set_verbosity_error()
        files, config = facts.files["model"], facts.details["config"]
        with loading(files, self.where):
            model_class = getattr(diffusers, config["_class_name"])
            if self._is_one_file:
                return from_one_file(model_class, config, files, self.where)
            return from_pretrained(model_class, files, self.where).float()


class LoadedVae(LoadedPixelEncoder, FusableEncoder):
    """diffusers' own model is the plain path."""

    compared: ClassVar = ("mean", "std")

    def __init__(self, facts: Facts, network: Any, normalise: Normalise) -> None:
        super().__init__(facts.pixels)
        self._network, self._normalise, self._takes_frames = network, normalise, facts.details["takes_frames"]

    def prepare(self, sample: Sample) -> dict[str, Any]:
        _, (width, height), left, top, _ = sample.placement(self.pixels)
        return {
            "pixels": super().prepare(sample),
            "original_size": np.array([height, width], np.int64),
            "crop_offset": np.array([top, left], np.int64),
        }

    def encode(self, batch: Results) -> Results:
        import torch

        from shardencode.networks.plain import Plain

        images = self._normalise(batch["pixels"])
        encoded = self._network.encode(images[:, :, None].contiguous() if self._takes_frames else Plain().enter(images))
        if "latent" in encoded:  # AutoencoderDC gives one value, and no distribution.
            return batch | {"mean": encoded.latent, "std": torch.zeros_like(encoded.latent)}
        return batch | {"mean": encoded.latent_dist.mean, "std": encoded.latent_dist.std}

    def fuse(self, precision: str) -> None:
        from shardencode.networks.autoencoder_kl import AutoencoderKl
        from shardencode.networks.fused import fused_at

        self._fused, self._described = fused_at(precision), AutoencoderKl(self._network)

    def encode_fused(self, batch: Results) -> Results:
        from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

        latents = DiagonalGaussianDistribution(self._described(self._fused, self._normalise(batch["pixels"])))
        return batch | {"mean": latents.mean, "std": latents.std}

    def distance(self, ours: Results, reference: Results) -> "torch.Tensor":
        mean, std = (relative(ours[name] - reference[name], reference[name]) for name in self.compared)
        return mean + std

    def inputs_of(self, pixels: "torch.Tensor") -> dict[str | None, Any]:
        return {"pixels": pixels}
