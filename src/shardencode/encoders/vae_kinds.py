"""One table of diffusers' VAEs: what each one's config says about its latents, and which network runs it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardencode.encoders.contract import Precision
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.vae_file import open_tensors, own_names
from shardencode.errors import UsageError

VaeConfig = dict[str, Any]  # Where it is silent, the values are diffusers' defaults.

_KL_BLOCKS = {"DownEncoderBlock2D", "AttnDownEncoderBlock2D"}


class Clips(NamedTuple):
    """What a VAE of video takes, and what its models are trained on."""

    factor: int  # The frames of one latent, after the first.
    fps: int  # Frames a second.
    longest: int  # In frames.
    side: int  # The resolution, unless the job has one.

    def usual_input(self) -> dict[str, Any]:
        return {"fps": self.fps, "frames": sorted({*range(17, self.longest, 16), self.longest})}


@dataclass(frozen=True, kw_only=True)
class VaeKind:
    """How to run one VAE."""

    network: str | None  # The class in `networks` that takes diffusers' model and runs its encoder, as `module:Class`.
    factor: int  # The pixels along the side of one latent.
    scales: dict[str, Any]  # What a trainer does to the latents, for the manifest.
    side: int = 1024  # The resolution, unless the job has one.
    patch: int = 2  # The latents along the side of a patch, in the models that are trained on them.
    gpu_precision: Precision = "bf16"  # As its pipelines are run.
    has_variance: bool = True  # The network gives the mean and the log variance, joined along the channels.
    takes_frames: bool = False  # It is a video model, for which a picture is one frame.
    is_fusable: bool = True  # The network is written in `Operations`.
    clips: Clips | None = None  # For a VAE of video. Its `network`, if it has one, is for single frames.


def kind_of(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    name = config.get("_class_name", "")
    if name not in KINDS:
        raise UsageError(
            f"{where}.model is a {name or config.get('model_type')}, and a vae encoder takes {', '.join(KINDS)}. "
            "Correct the model or its subfolder, or write your own encoder class."
        )
    if config.get("scaling_factor", 1) is None:
        raise UsageError(f"the config of {where}.model has a scaling_factor of null. Use the published one.")
    return KINDS[name](config, files, where)


def untuned(factor: int, takes_frames: bool, has_variance: bool) -> VaeKind:
    """For a class that is not in the table. Only its pipeline can tell the rest."""
    network = None if takes_frames else "autoencoder_any:AnyEncoder"
    kind = VaeKind(network=network, factor=factor, scales={}, takes_frames=takes_frames, has_variance=has_variance)
    return replace(kind, is_fusable=False, gpu_precision="tf32")


def _kl(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    side, blocks = config.get("sample_size", 512), set(config.get("down_block_types", ()))
    is_usual = config.get("act_fn", "silu") in ("silu", "swish") and blocks <= _KL_BLOCKS
    scales = {"scaling_factor": config.get("scaling_factor", 0.18215), "shift_factor": config.get("shift_factor")}
    return VaeKind(
        network="autoencoder_kl:AutoencoderKl" if is_usual else "autoencoder_kl:LibraryEncoder",
        factor=2 ** (len(config.get("block_out_channels", range(1))) - 1),
        scales=scales | _statistics(config),
        side=side[0] if isinstance(side, list) else side,
        # The VAEs of Stable Diffusion 1 and XL, which have four channels, are run in fp32.
        gpu_precision="bf16" if config.get("latent_channels", 4) > 4 else "tf32",
        is_fusable=is_usual,
    )


def _flux2(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    defaults = {"block_out_channels": range(4), "sample_size": 1024, "latent_channels": 32}
    return replace(_kl(defaults | config, files, where), scales=_batch_norm(config, files, where))


def _dc(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    factor = 2 ** (len(config.get("encoder_block_out_channels", range(6))) - 1)
    scales = {"scaling_factor": config.get("scaling_factor", 1.0)}
    return VaeKind(network="autoencoder_dc:AutoencoderDc", factor=factor, scales=scales, patch=1, has_variance=False)


def _qwen_image(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    if len(scales := _statistics(config)) < 2:
        raise UsageError(f"the config of {where}.model lacks latents_mean or latents_std. Use the published one.")
    factor = 2 ** (len(config.get("dim_mult", range(4))) - 1) * (config.get("patch_size") or 1)
    return VaeKind(network="autoencoder_wan:AutoencoderWan", factor=factor, scales=scales, takes_frames=True)


def _wan(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    clips = Clips(4, 24, 121, 960) if config.get("patch_size") else Clips(4, 16, 81, 640)  # Only 2.2's 5B has patches.
    return replace(_qwen_image(config, files, where), gpu_precision="tf32", clips=clips)


def _hunyuan_video(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    clips = Clips(config.get("temporal_compression_ratio", 4), 24, 129, 720)
    scales = {"scaling_factor": config.get("scaling_factor", 0.476986), "shift_factor": None}
    return replace(_of_video(config.get("spatial_compression_ratio", 8), scales, clips), gpu_precision="fp16")


def _ltx(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    """Its statistics are among its weights."""
    levels = 2 ** sum(config.get("spatio_temporal_scaling", (1, 1, 1)))
    factor = config.get("spatial_compression_ratio") or config.get("patch_size", 4) * levels
    clips = Clips(config.get("temporal_compression_ratio") or config.get("patch_size_t", 1) * levels, 25, 161, 608)
    scales: dict[str, Any] = {"scaling_factor": config.get("scaling_factor", 1.0)}
    scales |= {name: values.tolist() for name, values in _buffers(files, where, "latents_mean", "latents_std").items()}
    return replace(_of_video(factor, scales, clips), patch=1)


def _cogvideox(config: VaeConfig, files: ModelFiles, where: str) -> VaeKind:
    usual = (16, 81, 1024) if config.get("invert_scale_latents") else (8, 49, 576)  # Only 1.5 has that key.
    clips = Clips(int(config.get("temporal_compression_ratio", 4)), *usual)
    scales = {"scaling_factor": config.get("scaling_factor", 1.15258426), "shift_factor": None}
    return _of_video(2 ** (len(config.get("block_out_channels", range(4))) - 1), scales, clips)


def _of_video(factor: int, scales: dict[str, Any], clips: Clips) -> VaeKind:
    return VaeKind(
        network=None, factor=factor, scales=scales, side=clips.side, takes_frames=True, is_fusable=False, clips=clips
    )


KINDS: dict[str, Callable[[VaeConfig, ModelFiles, str], VaeKind]] = {
    "AutoencoderKL": _kl,
    "AutoencoderKLFlux2": _flux2,
    "AutoencoderDC": _dc,
    "AutoencoderKLQwenImage": _qwen_image,
    "AutoencoderKLWan": _wan,
    "AutoencoderKLHunyuanVideo": _hunyuan_video,
    "AutoencoderKLLTXVideo": _ltx,
    "AutoencoderKLCogVideoX": _cogvideox,
}


def _statistics(config: VaeConfig) -> dict[str, Any]:
    return {key: config[key] for key in ("latents_mean", "latents_std") if config.get(key)}


def _buffers(files: ModelFiles, where: str, *wanted: str) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for path in (files.folder / name for name in files.names if name.lower().endswith((".safetensors", ".sft"))):
        with open_tensors(path) as file:
            names = own_names(file.keys())
            found |= {name: file.get_tensor(stored) for name, stored in names.items() if name in wanted}
    if len(found) < len(wanted):
        raise UsageError(
            f"{where}.model has no .safetensors file with {' and '.join(wanted)}, which scale its latents. "
            "Use the published checkpoint."
        )
    return {name: values.astype(np.float64) for name, values in found.items()}


def _batch_norm(config: VaeConfig, files: ModelFiles, where: str) -> dict[str, Any]:
    """FLUX.2 normalises patches of latents, with statistics that are among its weights."""
    found = _buffers(files, where, "bn.running_mean", "bn.running_var")
    variance = found["bn.running_var"] + config.get("batch_norm_eps", 1e-4)
    return {
        "patch_size": config.get("patch_size", [2, 2]),
        "latents_mean": found["bn.running_mean"].tolist(),
        "latents_std": np.sqrt(variance).tolist(),
    }
