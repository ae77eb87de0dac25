"""bucketed caches with full-size VAEs and small text models, against the loop that trainers write"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from benchmarks import caches, inputs
from benchmarks.harness import alternate, as_written, compare, judge, our_rate, timed
from shardencode import Dataset
from shardencode.demo.untrained import write_clip_tokenizer

COUNT, SIDE, LEAST = 4, 256, 1.3


def run(folder: Path) -> bool:
    pictures = caches.write_pictures(folder / "pictures", COUNT, SIDE)
    holds = [as_written(_cache, job, pictures, folder / job) for job in ("flux", "qwen_image")]
    return as_written(_sanas_vae, pictures, folder / "sana") and all(holds)


def _cache(job: str, pictures: Path, folder: Path) -> bool:
    pipeline, paths = (_flux if job == "flux" else _qwen_image)(folder / "model"), sorted(pictures.glob("*.jpg"))
    arguments = caches.cache_job(job, pictures, folder / "ours", folder / "model", SIDE)
    rates = alternate(
        lambda: _rate(arguments), lambda: caches.trainers_loop(pipeline, paths, folder / "loop", SIDE, 4, 0)
    )
    is_faster = compare(job, *rates, LEAST)
    ours = [sample["latent_mean.npy"] for sample in Dataset(folder / "ours")]
    theirs = [load_file(path)["mean"] for path in sorted((folder / "loop").iterdir())]
    difference = max(np.abs(np.asarray(a - b)).max() for a, b in zip(ours, theirs, strict=True))
    return judge("  largest difference in a latent", [difference], most=1e-4) and is_faster


@torch.no_grad()
def _sanas_vae(pictures: Path, folder: Path) -> bool:
    """Our whole job, against `vae.encode` alone."""
    vae, pixels = _vae("sana"), torch.rand(COUNT, 3, SIDE, SIDE) * 2 - 1
    vae.save_pretrained(folder / "model")
    (folder / "job.toml").write_text('[input]\ntype = "folder"\n[encoders.vae]\ntype = "vae"\nmodel = "model"\n')
    arguments = caches.cache_job(str(folder / "job.toml"), pictures, folder / "ours", folder / "model", SIDE)
    return compare(
        "AutoencoderDC", *alternate(lambda: _rate(arguments), lambda: COUNT / timed(vae.encode, pixels)), LEAST
    )


def _rate(arguments: list[Any]) -> float:
    return our_rate([*arguments, "--device", "cpu"])


def _vae(job: str) -> Any:
    import diffusers

    config = inputs.config("vaes")[job]
    return getattr(diffusers, config["_class_name"]).from_config(config).eval()


def _flux(folder: Path) -> Any:
    import diffusers

    diffusers.utils.logging.set_verbosity_error()
    caches.write_flux(folder, caches.FLUX_VAE, caches.SMALL_T5, caches.SMALL_CLIP, "cpu")
    diffusers.utils.logging.disable_progress_bar()
    return diffusers.FluxPipeline.from_pretrained(folder, transformer=None).to(torch.float32)


def _qwen_image(folder: Path) -> Any:
    import diffusers

    transformers.logging.disable_progress_bar()
    diffusers.utils.logging.set_verbosity_error()
    tokenizer = write_clip_tokenizer(folder / "tokenizer")
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 10000.0}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text = caches.SMALL_CLIP | ids | {"num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    model = transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.QwenImagePipeline(scheduler, _vae("qwen_image"), model.eval(), tokenizer, None)
    pipeline.save_pretrained(folder)
    return pipeline
