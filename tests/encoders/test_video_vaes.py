"""The VAEs of video against diffusers' own, and models of pictures on clips."""

import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from support import models
from support.cases import picture
from support.commands import cli, sets
from support.comparing import close
from support.encoding import IN_PROCESS
from support.videos import shown, video, video_vae

from shardencode import Dataset, Loader

pytestmark = pytest.mark.slow

JOB = """
[input]
type = "folder"
fps = 16
frames = [9, 25]

[encoders.vae]
type = "vae"
model = "model"
fit = "bucket"
buckets = [[32, 48], [48, 32]]
"""
SEER = """
import shardencode

class Seer(shardencode.Encoder):
    reads = ("video",)

    def prepare(self, sample):
        return sample.video

    def encode(self, batch):
        return batch
"""
# What each one's pipelines do to the latents of a clip.
SCALED = {
    "Wan": lambda vae, z: (z - by_channel(vae.config.latents_mean)) / by_channel(vae.config.latents_std),
    "HunyuanVideo": lambda vae, z: z * vae.config.scaling_factor,
    "CogVideoX": lambda vae, z: z * vae.config.scaling_factor,
    "LTXVideo": lambda vae, z: diffusers.LTXPipeline._normalize_latents(z, vae.latents_mean, vae.latents_std),
}


def by_channel(values):
    return torch.tensor(values).view(-1, 1, 1, 1)


def arguments(model, **settings):
    model.save_pretrained("model")
    Path("in").mkdir(exist_ok=True)
    for name, seconds, size in [("long", 2, "96x64"), ("short", 1, "96x64"), ("tall", 1, "64x96")]:
        shutil.copy(video("a.mp4", seconds, size=size), f"in/{name}.mp4")
    picture(0, (96, 64)).save("in/still.png")
    Path("seer.py").write_text(SEER)
    Path("job.toml").write_text(JOB + '[encoders.seen]\ntype = "seer.py:Seer"\nsame_view_as = "vae"\n')
    return ["job.toml", "--input", "in", "--output", "out", "--device", "cpu", *IN_PROCESS, *sets(**settings)]


def batches():
    """By key, with the frames as a VAE takes them."""
    given = {batch["__key__"][0]: batch for batch in Loader("out", 1, latents="mean", num_workers=0)}
    return {key: (batch, batch["seen.features"].permute(0, 4, 1, 2, 3) / 127.5 - 1) for key, batch in given.items()}


@pytest.mark.parametrize("name", SCALED)
def test_latents_are_the_librarys_for_the_same_frames(name):
    cli("run", *arguments(vae := video_vae(name)))
    stored = batches()
    shapes = {"long.mp4": (25, 32, 48), "short.mp4": (9, 32, 48), "tall.mp4": (9, 48, 32), "still.png": (1, 32, 48)}
    assert {key: frames.shape[2:] for key, (_, frames) in stored.items()} == shapes
    seen = stored["long.mp4"][0]["seen.features"][0].numpy().astype(int)
    assert np.abs(seen - shown(Path("in/long.mp4").absolute(), 16, (48, 32))[:25]).max() <= 4
    for batch, frames in stored.values():
        close(batch["vae.latents"], SCALED[name](vae, vae.encode(frames).latent_dist.mean))
    cli("report", "out", "report.html", "--decode")
    page = Path("report.html").read_text()
    assert all(f"<b>{' x '.join(map(str, shape))}</b>" in page for shape in shapes.values())
    assert page.count('class="strip"') == 8


def test_first_frame_gives_wans_own_condition():
    first = {"type": "vae", "model": "model", "same_view_as": "vae", "first_frame": True}
    more = {f"encoders__first__{key}": value for key, value in first.items()}
    cli("run", *arguments(vae := video_vae("Wan"), encoders__vae__resolution=32, **more))
    (batch,) = (b for b in Loader("out", 1, latents="sample", num_workers=0) if b["__key__"] == ["long.mp4"])
    pipeline = diffusers.WanImageToVideoPipeline(None, None, vae, None)
    image = batches()["long.mp4"][1][:, :, 0]
    _, condition = pipeline.prepare_latents(image, 1, 16, 32, 48, 25, torch.float32, torch.device("cpu"))
    close(batch["first.latents"], condition[:, 4:])


def test_tiles_are_the_librarys_and_only_if_the_recipe_says_so():
    vae = video_vae("CogVideoX")
    vae = type(vae).from_config(vae.config, sample_height=48, sample_width=80).eval().requires_grad_(False)
    cli("run", *arguments(vae, encoders__vae__tiling=True))
    batch, frames = batches()["short.mp4"]
    whole = vae.encode(frames).latent_dist.mean
    vae.enable_tiling()
    close(batch["vae.latents"], SCALED["CogVideoX"](vae, vae.encode(frames).latent_dist.mean))
    assert not torch.allclose(batch["vae.latents"], SCALED["CogVideoX"](vae, whole), atol=1e-2)
    assert "encoders.vae.tiling = true" in cli("run", *arguments(vae), code=2).err


@pytest.mark.parametrize(("name", "frames", "advice"), [("Wan", 16, "Use 13 or 17"), ("LTXVideo", 13, "Use 9 or 17")])
def test_a_length_that_would_be_cut_is_refused(name, frames, advice):
    assert advice in cli("run", *arguments(video_vae(name), input__frames=[frames]), code=2).err
    assert not Path("out/_shardencode/manifest.json").exists()


def test_auto_takes_the_clips_of_a_vae_of_video_and_pictures_for_any_other():
    run = arguments(video_vae("Wan"))
    Path("job.toml").write_text(JOB.replace("fps = 16\nframes = [9, 25]", 'frames = "auto"'))
    cli("run", *run)
    recipe = Dataset("out").recipe
    assert (recipe["input.fps"], recipe["input.frames"]) == (16, [17, 33, 49, 65, 81])
    assert {s["__key__"]: s["vae.mean"].shape[1] for s in Dataset("out")} == {"long.mp4": 5, "still.png": 1}
    assert "Nothing to encode" in cli("run", *run).out
    models.random_vae("AutoencoderKL").save_pretrained("model")
    cli("run", *run, "--output", "pictures")
    assert [(s["__key__"], s["vae.mean"].shape) for s in Dataset("pictures")] == [("still.png", (4, 16, 24))]


def test_models_of_pictures_run_on_every_frame():
    models.dinov2(Path("dino"))
    dino = {"type": "image", "model": "dino", "fit": "squash", "resolution": 28, "batch_size": 7}
    seen = {"type": "seer.py:Seer", "same_view_as": "dino"}
    more = {f"encoders__{name}__{k}": v for name, keys in [("dino", dino), ("small", seen)] for k, v in keys.items()}
    cli("run", *arguments(vae := models.random_vae("AutoencoderKL"), **more))
    model = transformers.AutoModel.from_pretrained("dino").requires_grad_(False)
    for sample in Dataset("out"):
        frames = sample["seen.features"].permute(0, 3, 1, 2) / 127.5 - 1
        close(sample["vae.mean"], vae.double().encode(frames.double()).latent_dist.mean.transpose(0, 1))
        pixels = (sample["small.features"] / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
            [0.229, 0.224, 0.225]
        )
        close(sample["dino.pooled"], model(pixels.permute(0, 3, 1, 2)).pooler_output)
