import numpy as np
import pytest
import torch
from PIL import Image
from support import models
from support.commands import cli
from support.encoding import encoded, images, job
from support.hub import skip_if_withheld

import shardencode

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"resolution": 33}, "resolution has a side of 33, which does not fit this model. Use a multiple of 4.\n"),
        ({"resolution": 34}, "set encoders.e.patch_size = 1"),
        ({"fit": "bucket", "buckets": "[[16, 16], [12, 18]]"}, "buckets has a side of 18"),
        ({"fit": "bucket", "buckets": "[[12, 16]]", "patch_size": 4}, "Use a multiple of 8."),
    ],
)
def test_sides_that_are_not_whole_patches_are_refused(tmp_path, keys, message):
    models.random_vae("AutoencoderKL").save_pretrained("model")
    assert message in cli("run", *job(tmp_path, ["mean"], type="vae", model="model", **keys), code=2).err


def test_a_denoiser_without_patches_takes_any_whole_latents(tmp_path):
    models.random_vae("AutoencoderKL").save_pretrained("model")
    keys = {"fit": "bucket", "buckets": "[[10, 18]]", "patch_size": 1}
    assert encoded(tmp_path, ["mean"], type="vae", model="model", **keys)["mean"].shape == (6, 4, 5, 9)


@pytest.mark.hub
@pytest.mark.may_be_withheld
def test_latents_decode_back_to_their_pictures(tmp_path):
    import diffusers
    from PIL import ImageOps

    name = "stabilityai/sd-vae-ft-mse"
    skip_if_withheld(name, "config.json", "diffusion_pytorch_model.safetensors")
    means = encoded(tmp_path, ["mean"], type="vae", model=name, resolution=96)["mean"]
    with torch.no_grad():
        decoded = diffusers.AutoencoderKL.from_pretrained(name).decode(means).sample.permute(0, 2, 3, 1) / 2 + 0.5
    originals = torch.tensor(np.stack([ImageOps.fit(image, (96, 96), Image.Resampling.LANCZOS) for image in images()]))
    errors = (decoded[:, None] - originals[None] / 255).abs().mean((2, 3, 4))
    assert errors.diagonal().max() < 0.07 and errors.argmin(1).tolist() == list(range(6))
    assert shardencode.Dataset("out").encoders["e"]["scaling_factor"] == 0.18215
