import numpy as np
import pytest
import torch
from PIL import Image
from support import models
from support.commands import cli, sets
from support.comparing import CPU, close
from support.data import read_tar, write_pictures

import shardencode

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_sdxl(tmp_path, out):
    pipeline, captions = models.sdxl(tmp_path / "model"), {"a": "a red door", "b": "night," * 30}
    write_pictures(tmp_path / "in", ["a.png", "b.png"])
    for name, caption in captions.items():
        (tmp_path / f"in/{name}.txt").write_text(caption)
    more = sets(encoders__vae__model="model", encoders__text__model="model", encoders__text_2__model="model")
    cli("run", "sdxl", "--input", "in", "--output", out, "--resolution", 32, *more, *CPU)

    from torchvision import transforms

    for sample, (name, caption) in zip(read_tar(out / "00000.tar").values(), captions.items(), strict=True):
        states, _, pooled, _ = pipeline.encode_prompt(caption, device="cpu", do_classifier_free_guidance=False)
        close(np.concatenate([sample["text_states.npy"], sample["text_states_2.npy"]], 1), states[0])
        close(sample["pooled.npy"], pooled[0])
        image = Image.open(f"in/{name}.png")
        resized = transforms.Resize(32, transforms.InterpolationMode.LANCZOS)(image)
        latents = pipeline.vae.encode(
            transforms.ToTensor()(transforms.CenterCrop(32)(resized))[None] * 2 - 1
        ).latent_dist
        close(sample["latent_mean.npy"], latents.mean[0])
        close(sample["latent_std.npy"], latents.std[0])
        assert sample["original_size.npy"].tolist() == [image.height, image.width] and sample["txt"].decode() == caption
        assert sample["crop_offset.npy"].tolist() == [round((resized.height - 32) / 2), 0]
    recorded = shardencode.Dataset(out).encoders["vae"]
    assert (recorded["scaling_factor"], recorded["shift_factor"]) == (0.13025, 0.1)
