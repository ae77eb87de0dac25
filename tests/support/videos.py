"""Tiny videos from FFmpeg's command line, what it shows of them, and small VAEs of video."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

H264 = "-c:v libx264 -preset veryfast -crf 12 -threads 1"
_folder = tempfile.TemporaryDirectory()


def ffmpeg(arguments):
    if not shutil.which("ffmpeg"):
        pytest.skip("it needs FFmpeg")
    command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *arguments.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


@functools.cache
def video(name, seconds=1, rate=30, size="64x48", options=H264, filters="format=yuv420p", before=""):
    """Its colours are strong and smooth, and each frame differs from the last by about 20 levels."""
    waves = "r='128+110*sin(X/W+N/4)':g='128+110*sin(Y/H-N/5)':b='128+110*cos(X/W/2+Y/H/2+N/3)'"
    source = f"nullsrc=s=16x12:r={rate}:d={seconds},format=gbrp,geq={waves},scale={size},setsar=1"
    return made(name, f"-f lavfi -i {source} {before} -vf {filters} {options}")


@functools.cache
def made(name, arguments):
    path = Path(tempfile.mkdtemp(dir=_folder.name), name)
    ffmpeg(f"{arguments} {path}")
    return path


@functools.cache
def shown(path, fps, size, scale=""):
    """T x H x W x 3, upright. `scale` has more options for the filter of that name."""
    width, height = size
    flags = "flags=bicubic+accurate_rnd+full_chroma_int"
    filters = f"{f'fps={fps},' if fps else ''}scale={width}:{height}:{flags}{scale},format=rgb24"
    return np.frombuffer(ffmpeg(f"-i {path} -an -vf {filters} -f rawvideo -"), np.uint8).reshape(-1, height, width, 3)


def video_vae(name):
    import diffusers
    import torch

    torch.manual_seed(0)
    small = {"latent_channels": 4, "block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2}
    ltx = {"block_out_channels": [8] * 4, "layers_per_block": [1] * 5}
    settings = {
        "Wan": {"base_dim": 3, "dim_mult": [1] * 4, "num_res_blocks": 1},
        "HunyuanVideo": small,
        "CogVideoX": small,
        "LTXVideo": ltx | {f"decoder_{key}": value for key, value in ltx.items()} | {"latent_channels": 4},
    }[name]
    vae = getattr(diffusers, f"AutoencoderKL{name}")(**settings, **({"patch_size": 1} if name == "LTXVideo" else {}))
    if name == "LTXVideo":
        vae.latents_mean.normal_()
        vae.latents_std.uniform_(0.5, 2)
    return vae.eval().requires_grad_(False)
