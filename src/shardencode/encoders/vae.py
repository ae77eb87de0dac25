"""VAE latents through diffusers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardencode.encoders.contract import Facts, FusableEncoder, Results
from shardencode.encoders.model_files import ModelRequest
from shardencode.encoders.pixel_input import LoadedPixelEncoder, Normalise, PixelSettings, relative, with_pixels
from shardencode.encoders.pretrained import from_pretrained, loading
from shardencode.errors import UsageError, need_extra
from shardencode.media.pixels import Pixels
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch


class VaeSettings(PixelSettings):
    """`type = "vae"`."""

    outputs: ClassVar = ("mean", "std", "original_size", "crop_offset")
    integer_outputs: ClassVar = ("original_size", "crop_offset")
    spatial_axes: ClassVar = {"mean": (-2, -1), "std": (-2, -1)}
    weights: ClassVar = ("diffusion_pytorch_model",)

    def usual_outputs(self) -> tuple[str, ...]:
        return ("mean", "std")

    def model_requests(self) -> dict[str, ModelRequest]:
        need_extra("diffusers", "diffusers", f'{self.where}.type = "vae"')
        return super().model_requests()

    def examine(self, facts: Facts) -> Facts:
        config = facts.files["model"].config()
        if config.get("_class_name") != "AutoencoderKL":
            raise UsageError(f"{self.where}.model is a {config.get('_class_name')}. A vae encoder takes AutoencoderKL.")
        side = config.get("sample_size", 512)
        side = side[0] if isinstance(side, list) else side
        # Old configs leave the scale out, and diffusers then uses Stable Diffusion's.
        scales = {"scaling_factor": config.get("scaling_factor", 0.18215), "shift_factor": config.get("shift_factor")}
        scales |= {key: config[key] for key in ("latents_mean", "latents_std") if config.get(key)}
        factor = 2 ** (len(config.get("block_out_channels", [64])) - 1)
        pixels = self.pixels(Pixels(side, side, "crop", "pillow_lanczos"), factor)
        if pixels.resolution % factor:
            raise UsageError(f"{self.where}.resolution does not fit this model. Use a multiple of {factor}.")
        return with_pixels(facts, pixels, scales, cpu_batch_size=1, is_fusable=True)

    def load(self, facts: Facts, device: "torch.device") -> "LoadedVae":
        from shardencode.networks.plain import layout_on

        network = self._network(facts)
        network.decoder = None
        network.to(device=device, memory_format=layout_on(device))
        return LoadedVae(facts, network, Normalise([0.5], [0.5], device))

    def load_decoder(self, facts: Facts) -> "Callable[[torch.Tensor], torch.Tensor]":
        network = self._network(facts)
        return lambda latents: network.decode(latents[None]).sample[0] / 2 + 0.5

    def _network(self, facts: Facts) -> Any:
        import diffusers

        diffusers.utils.logging.set_verbosity_error()
        files = facts.files["model"]
        with loading(files, self.where):
            is_safe = any(name.endswith(".safetensors") for name in files.names)
            return from_pretrained(diffusers.AutoencoderKL, files, self.where, use_safetensors=is_safe).float()


class LoadedVae(LoadedPixelEncoder, FusableEncoder):
    """diffusers' own model is the plain path."""

    compared: ClassVar = ("mean", "std")

    def __init__(self, facts: Facts, network: Any, normalise: Normalise) -> None:
        super().__init__(facts.pixels)
        self._network, self._normalise = network, normalise

    def prepare(self, sample: Sample) -> dict[str, Any]:
        width, height = sample.decoded.size
        _, _, left, top = self.pixels.geometry((width, height))
        return {
            "pixels": super().prepare(sample),
            "original_size": np.array([height, width], np.int64),
            "crop_offset": np.array([top, left], np.int64),
        }

    def encode(self, batch: Results) -> Results:
        from shardencode.networks.plain import Plain

        latents = self._network.encode(Plain().enter(self._normalise(batch["pixels"]))).latent_dist
        return batch | {"mean": latents.mean, "std": latents.std}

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
