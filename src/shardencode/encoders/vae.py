"""VAE latents through diffusers."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardencode.encoders.fusable import FusableEncoder, Results, relative
from shardencode.encoders.models import Model
from shardencode.errors import UsageError, need_extra
from shardencode.pixels import Pixels
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch


class VaeEncoder(FusableEncoder):
    outputs: ClassVar = ("mean", "std", "original_size", "crop_offset")
    _compared: ClassVar = ("mean", "std")
    _weights: ClassVar = ("diffusion_pytorch_model",)

    def _usual_outputs(self) -> tuple[str, ...]:
        return ("mean", "std")

    def _model_requests(self) -> dict[str, Any]:
        need_extra("diffusers", "diffusers", f'{self._where}.type = "vae"')
        return super()._model_requests()

    def _configure(self, models: dict[str, Model], wanted: set[str]) -> dict[str, Any]:
        super()._configure(models, wanted)
        config = self._files.config()
        if config.get("_class_name") != "AutoencoderKL":
            raise UsageError(
                f"{self._where}.model is a {config.get('_class_name')}. A vae encoder takes AutoencoderKL."
            )
        side = config.get("sample_size", 512)
        side = side[0] if isinstance(side, list) else side
        # Old configs leave the scale out, and diffusers then uses Stable Diffusion's.
        facts = {"scaling_factor": config.get("scaling_factor", 0.18215), "shift_factor": config.get("shift_factor")}
        facts |= {key: config[key] for key in ("latents_mean", "latents_std") if config.get(key)}
        facts |= self._use_pixels(Pixels(side, side, "crop", "pillow_lanczos"))
        factor = 2 ** (len(config.get("block_out_channels", [64])) - 1)
        if self._pixels.resolution % factor:
            raise UsageError(f"{self._where}.resolution does not fit this model. Use a multiple of {factor}.")
        return facts

    def _cpu_batch_size(self) -> int:
        return 1

    def load(self, device: "torch.device") -> None:
        import diffusers

        from shardencode.networks.plain import layout_on

        diffusers.utils.logging.set_verbosity_error()
        with self._loading():
            safe = any(name.endswith(".safetensors") for name in self._files.files)
            self._network = self._from_pretrained(diffusers.AutoencoderKL, use_safetensors=safe)
        self._network.decoder = None
        self._network.float().to(device=device, memory_format=layout_on(device))
        self._use_statistics([0.5], [0.5], device)

    def prepare(self, sample: Sample) -> dict[str, Any]:
        width, height = sample.decoded.size
        _, _, left, top = self._pixels.geometry((width, height))
        return {
            "pixels": super().prepare(sample),
            "original_size": np.array([height, width], np.int64),
            "crop_offset": np.array([top, left], np.int64),
        }

    def encode(self, batch: Results) -> Results:
        from shardencode.networks.plain import Plain

        latents = self._network.encode(Plain().enter(self._normalised(batch["pixels"]))).latent_dist
        return batch | {"mean": latents.mean, "std": latents.std}

    def _fuse(self, precision: str) -> None:
        from shardencode.networks.autoencoder_kl import AutoencoderKl

        super()._fuse(precision)
        self._described = AutoencoderKl(self._network)

    def _encode_fused(self, batch: Results) -> Results:
        from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

        latents = DiagonalGaussianDistribution(self._described(self._fused, self._normalised(batch["pixels"])))
        return batch | {"mean": latents.mean, "std": latents.std}

    def _distance(self, ours: Results, reference: Results) -> "torch.Tensor":
        mean, std = (relative(ours[name] - reference[name], reference[name]) for name in self._compared)
        return mean + std

    def _inputs_of(self, pixels: "torch.Tensor") -> dict[str | None, Any]:
        return {"pixels": pixels}
