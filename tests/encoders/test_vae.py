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


def test_a_resolution_that_a_vae_cannot_divide_is_refused(tmp_path):
    model = models.vae(tmp_path / "model")
    assert (
        "Use a multiple of 2."
        in cli("run", *job(tmp_path, ["mean"], type="vae", model=model, resolution=33), code=2).err
    )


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
