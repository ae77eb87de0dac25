"""examples/train_lora.py, with a small FLUX."""

import runpy
import socket
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import pipelines
from support.cases import picture
from support.commands import cli, sets
from support.comparing import CPU, close
from support.data import ROOT

from shardencode import Loader

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/train_lora.py"
CAPTIONS = ["a red door", "a cat on a mat", "night and day", "a dog", "a red cat"]
FLAGS = ["--batch-size", "2", "--learning-rate", "0.02", "--steps"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    (folder / "in").mkdir()
    for number, caption in enumerate(CAPTIONS):
        picture(number, (64, 64)).save(folder / f"in/{number}.png")
        (folder / f"in/{number}.txt").write_text(caption)
    flags = ["--resolution", 64, *sets(run__workers=0, encoders__prompt__max_sequence_length=16), *CPU]
    cli(
        "run",
        "diffusers",
        "--model",
        pipelines.saved("Flux"),
        "--input",
        folder / "in",
        "--output",
        folder / "cache",
        *flags,
    )
    return folder


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@torch.no_grad()
def loss_on_all(example, folder, lora=None):
    pipeline, (batch,) = pipelines.loaded("Flux"), Loader(folder / "cache", len(CAPTIONS), latents="mean")
    if lora:
        pipeline.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    return example["flow_loss"](pipeline.transformer, batch, torch.Generator().manual_seed(7), True), batch["__key__"]


@torch.no_grad()
def test_the_loss_on_a_cached_batch_is_that_of_the_pictures_and_captions(example, folder):
    ours, keys = loss_on_all(example, folder)
    pipeline, generator = pipelines.loaded("Flux"), torch.Generator().manual_seed(7)
    pixels = pipeline.image_processor.preprocess([Image.open(folder / "in" / key) for key in keys])
    config = pipeline.vae.config
    latents = (pipeline.vae.encode(pixels).latent_dist.mean - config.shift_factor) * config.scaling_factor
    latents = pipeline._pack_latents(latents, len(keys), 4, 8, 8)
    states, pooled, text_ids = pipeline.encode_prompt([CAPTIONS[int(key[0])] for key in keys], max_sequence_length=16)
    noise, sigma = torch.randn(latents.shape, generator=generator), torch.randn(5, generator=generator).sigmoid()
    noisy = (1 - sigma[:, None, None]) * latents + sigma[:, None, None] * noise
    image_ids = pipeline.prepare_latents(len(keys), 4, 64, 64, torch.float32, "cpu", None)[1]
    predicted = pipeline.transformer(noisy, states, pooled, sigma, image_ids, text_ids, torch.ones(5)).sample
    close(ours, ((predicted - (noise - latents)) ** 2).mean(), atol=1e-5)


def test_the_loss_falls_and_a_resumed_run_ends_with_the_same_weights(example, folder):
    for output, steps in (("whole", 20), ("resumed", 7), ("resumed", 20)):
        example["main"]([str(folder / "cache"), output, *FLAGS, str(steps)])
    whole, resumed = (load_file(f"{output}/pytorch_lora_weights.safetensors") for output in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert loss_on_all(example, folder, "whole")[0] < 0.95 * loss_on_all(example, folder)[0]


def test_the_loss_falls_on_two_processes(example, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launch, EXAMPLE, folder / "cache", "lora", *FLAGS, "20"]
    subprocess.run(command, check=True, timeout=200)
    assert loss_on_all(example, folder, "lora")[0] < 0.95 * loss_on_all(example, folder)[0]
