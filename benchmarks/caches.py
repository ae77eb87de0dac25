"""A bucketed cache for a diffusion model: random models, pictures, and the loop that trainers write."""

import itertools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from benchmarks import inputs
from shardencode.demo.untrained import write_clip_tokenizer
from shardencode.media.buckets import default_buckets, nearest

FLUX_VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
T5_XXL = {"vocab_size": 32128, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
SMALL_VAE = {"block_out_channels": [32] * 4, "layers_per_block": 1, "latent_channels": 16}
SMALL_T5 = {"vocab_size": 514, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}
SMALL_CLIP = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}

Values = tuple[np.ndarray, np.ndarray]  # The latents' means and the text states of the first pictures, flat.

COMPARED = 4


def write_pictures(folder: Path, count: int, side: int) -> Path:
    """Photographs of four aspect ratios, each with its caption beside it."""
    folder.mkdir(parents=True)
    photos = itertools.cycle(inputs.photographs(side))
    for number, photo, caption in zip(range(count), photos, inputs.captions(), strict=False):
        (folder / f"{number:05d}.jpg").write_bytes(photo)
        (folder / f"{number:05d}.txt").write_text(caption)
    return folder


def write_flux(folder: Path, vae: dict[str, Any], t5: dict[str, Any], clip: dict[str, Any], device: str) -> Path:
    """A pipeline without its transformer, in bf16 as it is published. A GPU draws T5-XXL's weights in seconds."""
    import diffusers

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    tokenizer = write_clip_tokenizer(folder / "tokenizer")
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    blocks |= {"use_quant_conv": False, "use_post_quant_conv": False, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    t5_config = transformers.T5Config(**t5, feed_forward_proj="gated-gelu")
    with torch.device(device):
        models = {
            "vae": diffusers.AutoencoderKL(**blocks, **vae).bfloat16(),
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip | ids)).bfloat16(),
            "text_encoder_2": transformers.AutoModelForTextEncoding.from_config(t5_config, dtype=torch.bfloat16),
        }
    others = {"tokenizer": tokenizer, "tokenizer_2": tokenizer, "transformer": None}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler=scheduler, **models, **others).save_pretrained(folder)
    return folder


def cache_job(job: str, pictures: Path, output: Path, model: Path, side: int) -> list[Any]:
    return [job, "--input", pictures, "--output", output, "--model", model, "--resolution", side]


class _Pictures(torch.utils.data.Dataset):
    """Each is resized to cover its bucket, and cropped at the centre."""

    def __init__(self, paths: list[Path], side: int) -> None:
        self._paths, buckets = paths, default_buckets(side, 16)
        self._shapes = [nearest(buckets, *Image.open(path).size) for path in paths]

    def batches(self, size: int) -> list[list[int]]:
        by_shape = defaultdict(list)
        for number, shape in enumerate(self._shapes):
            by_shape[shape].append(number)
        return [own[start : start + size] for own in by_shape.values() for start in range(0, len(own), size)]

    def __getitem__(self, number: int) -> tuple[str, torch.Tensor, str]:
        path, (rows, columns) = self._paths[number], self._shapes[number]
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        size = max(image.width * rows // image.height, columns), max(image.height * columns // image.width, rows)
        left, top = round((size[0] - columns) / 2), round((size[1] - rows) / 2)
        image = image.resize(size, Image.Resampling.LANCZOS).crop((left, top, left + columns, top + rows))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 127.5 - 1
        return path.stem, pixels, path.with_suffix(".txt").read_text()


@torch.no_grad()
def trainers_loop(pipeline: Any, paths: list[Path], output: Path, side: int, batch: int, workers: int) -> float:
    """`vae.encode` and `encode_prompt`, batched by bucket, into a file for each picture. It gives samples a second."""
    output.mkdir(exist_ok=True)
    vae, start = pipeline.vae, time.perf_counter()
    pictures, is_video = _Pictures(paths, side), "temperal_downsample" in vae.config
    loading = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = torch.utils.data.DataLoader(
        pictures, batch_sampler=pictures.batches(batch), pin_memory=vae.device.type == "cuda", **loading
    )
    for names, pixels, captions in loader:
        pixels = pixels.to(vae.device, non_blocking=True).to(vae.dtype)
        latents = vae.encode(pixels[:, :, None] if is_video else pixels).latent_dist
        states, second = pipeline.encode_prompt(list(captions), device=vae.device)[:2]
        results = {"mean": latents.mean, "std": latents.std, "states": states, "pooled_or_mask": second}
        results = {field: value.cpu() for field, value in results.items() if value is not None}
        for row, name in enumerate(names):
            save_file(
                {field: value[row].contiguous() for field, value in results.items()}, output / f"{name}.safetensors"
            )
    return len(paths) / (time.perf_counter() - start)


def flux_loop(model: Path, pictures: Path, output: Path, side: int, device: str) -> tuple[float, Values, Values]:
    """The loop's rate and values, in bf16 on a GPU, and its values in fp32."""
    import diffusers

    transformers.logging.disable_progress_bar()
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    is_gpu, paths = device == "cuda", sorted(pictures.glob("*.jpg"))
    dtype = torch.bfloat16 if is_gpu else torch.float32
    pipeline = diffusers.FluxPipeline.from_pretrained(model, transformer=None, torch_dtype=dtype).to(device)
    rate = trainers_loop(pipeline, paths, output, side, 4, 4 if is_gpu else 0)
    values = _loop_values(output)
    torch.backends.cudnn.allow_tf32 = False
    trainers_loop(pipeline.to(torch.float32), paths[:COMPARED], output, side, 1, 0)
    return rate, values, _loop_values(output)


def stored_values(output: Path) -> Values:
    from shardencode import Dataset

    return _flat(list(itertools.islice(Dataset(output), COMPARED)), "latent_mean.npy", "text_states.npy")


def _loop_values(output: Path) -> Values:
    return _flat([load_file(path) for path in sorted(output.iterdir())[:COMPARED]], "mean", "states")


def _flat(samples: list[Any], *fields: str) -> Values:
    latents, states = (torch.cat([each[field].flatten() for each in samples]).float().numpy() for field in fields)
    return latents, states
