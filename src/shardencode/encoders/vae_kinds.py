"""What the config of each of diffusers' VAEs says about its latents."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.vae_file import open_tensors, own_names
from shardencode.errors import UsageError

_CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderDC", "AutoencoderKLQwenImage", "AutoencoderKLWan")


@dataclass(frozen=True)
class VaeKind:
    """How to run one VAE."""

    factor: int  # The pixels along the side of one latent.
    side: int  # The resolution, unless the job has one.
    scales: dict[str, Any]  # What a trainer does to the latents, for the manifest.
    patch: int = 2  # The latents along the side of a patch, in the models that are trained on them.
    takes_frames: bool = False  # It is a video model, for which a picture is one frame.
    is_fusable: bool = False  # It has AutoencoderKL's encoder.


def kind_of(config: dict[str, Any], files: ModelFiles, where: str) -> VaeKind:
    """Where a config is silent, the values are diffusers' defaults."""
    name = config.get("_class_name")
    if name not in _CLASSES:
        raise UsageError(
            f"{where}.model is a {name or config.get('model_type')}, and a vae encoder takes {', '.join(_CLASSES)}. "
            "Correct the model or its subfolder, or write your own encoder class."
        )
    statistics = {key: config[key] for key in ("latents_mean", "latents_std") if config.get(key)}
    if name == "AutoencoderDC":
        factor = 2 ** (len(config.get("encoder_block_out_channels", range(6))) - 1)
        return VaeKind(factor, 1024, {"scaling_factor": config.get("scaling_factor", 1.0)}, patch=1)
    if name in ("AutoencoderKLQwenImage", "AutoencoderKLWan"):
        if len(statistics) < 2:
            raise UsageError(f"the config of {where}.model lacks latents_mean or latents_std. Use the published one.")
        factor = 2 ** (len(config.get("dim_mult", range(4))) - 1) * (config.get("patch_size") or 1)
        return VaeKind(factor, 1024, statistics, takes_frames=True)
    is_flux2 = name == "AutoencoderKLFlux2"
    factor = 2 ** (len(config.get("block_out_channels", range(4 if is_flux2 else 1))) - 1)
    side = config.get("sample_size", 1024 if is_flux2 else 512)
    scales = {"scaling_factor": config.get("scaling_factor", 0.18215), "shift_factor": config.get("shift_factor")}
    scales = _batch_norm(config, files, where) if is_flux2 else scales | statistics
    return VaeKind(factor, side[0] if isinstance(side, list) else side, scales, is_fusable=True)


def _batch_norm(config: dict[str, Any], files: ModelFiles, where: str) -> dict[str, Any]:
    """FLUX.2 normalises patches of latents, with statistics that are among its weights."""
    found: dict[str, np.ndarray] = {}
    for path in (files.folder / name for name in files.names if name.lower().endswith((".safetensors", ".sft"))):
        with open_tensors(path) as file:
            names = own_names(file.keys())
            found |= {name: file.get_tensor(stored) for name, stored in names.items() if name.startswith("bn.running")}
    if len(found) < 2:
        raise UsageError(
            f"{where}.model has no .safetensors file with bn.running_mean and bn.running_var, which scale FLUX.2's "
            "latents. Use the published checkpoint."
        )
    variance = found["bn.running_var"].astype(np.float64) + config.get("batch_norm_eps", 1e-4)
    return {
        "patch_size": config.get("patch_size", [2, 2]),
        "latents_mean": found["bn.running_mean"].astype(np.float64).tolist(),
        "latents_std": np.sqrt(variance).tolist(),
    }
