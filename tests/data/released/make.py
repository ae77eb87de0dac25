"""Runs the release that is on the PYTHONPATH in /data, and packs what it wrote."""

import io
import os
import shutil
import socket
import sys
import tarfile
from pathlib import Path

import diffusers
import safetensors.torch
import torch
import transformers
from PIL import Image, ImageCms

import shardencode
from shardencode.cli import main

HERE = Path(__file__).resolve().parent
CAPTIONS = ["a cat", "=1+1", "'=quoted", "-5 °C", "@home", "a dog"]
OWN = """import numpy, pathlib, shardencode

class Colour(shardencode.Encoder):
    dsn: str = ""
    weights: pathlib.Path = pathlib.Path("weights.txt")

    def prepare(self, sample):
        return numpy.array(sample.image.getpixel((0, 0)), "float32") * float(self.weights.read_text())

    def encode(self, batch):
        return batch
"""
JOB = """[input]
path = "tars"
[encoders.own]
type = "own.py:Colour"
dsn = "postgres://ann:hunter2@db.example/x"
[output.fields]
colour = "own.features"
txt = "input.text"
"""
EXTENSION = """[input]
path = "tars"
[filters.late]
field = "json.n"
min = 1
[output]
extends = "webdataset"
[output.fields]
n = "input.json.n"
"""
DINO = """[input]
path = "tars"
[encoders.dino]
type = "image"
model = "dino"
resolution = 28
"""
CLIP = """input = { type = "folder", shard_size = 1 }
encoders.clip = { type = "text", model = "models/clip", max_length = 8 }
"""
VAE = """input.path = "tars"
encoders.vae = { type = "vae", model = "vae.safetensors", resolution = 8 }
"""
ORIGINAL_NAMES = {"_blocks.0.resnets": ".0.block", "conv_norm_out": "norm_out", "mid_block.attentions.0": "mid.attn_1"}
ORIGINAL_NAMES |= {f"mid_block.resnets.{at}": f"mid.block_{at + 1}" for at in (0, 1)}
ORIGINAL_NAMES |= {"group_norm": "norm", "to_out.0": "proj_out", ".to_": "."}


def write_tars(folder, caption=lambda number: CAPTIONS[number].encode(), **saving):
    os.mkdir(folder)
    for shard in range(3):
        with tarfile.open(f"{folder}/{shard:05d}.tar", "w") as archive:
            for number in (2 * shard, 2 * shard + 1):
                Image.new("RGB", (12, 8), (number, 0, 7)).save(png := io.BytesIO(), "PNG", **saving)
                for kind, data in {
                    "png": png.getvalue(),
                    "txt": caption(number),
                    "json": b'{"n": %d}' % number,
                }.items():
                    member = tarfile.TarInfo(f"{number:06d}.{kind}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def write_models():
    torch.manual_seed(0)
    shutil.copytree(HERE.parent / "golden/models", "models")  # Tests link to these.
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 2}
    transformers.Dinov2Model(transformers.Dinov2Config(**tower, image_size=28, patch_size=14)).save_pretrained("dino")
    transformers.BitImageProcessor(size={"shortest_edge": 64}, crop_size=56).save_pretrained("dino")
    diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2).save_pretrained("xl/vae")
    tokenizer = transformers.AutoTokenizer.from_pretrained("models/clip")
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.CLIPTextConfig(**tower, **ends, vocab_size=len(tokenizer), projection_dim=4)
    for end, model in {"": transformers.CLIPTextModel, "_2": transformers.CLIPTextModelWithProjection}.items():
        model(config).half().save_pretrained(f"xl/text_encoder{end}")
        tokenizer.save_pretrained(f"xl/tokenizer{end}")


def run(job, output, *settings, last_shard=0):
    flags = [word for setting in ("run.workers=0", *settings) for word in ("--set", setting)]
    assert main(["run", job, "--output", output, "--end-shard", str(last_shard), *flags]) == 0


def write_outputs():
    write_tars("tars")
    write_tars("latin", lambda number: f"café {number}".encode("cp1252"))
    linear = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    at = linear.index(b"para") + 12
    linear[at : at + 4] = (1 << 16).to_bytes(4, "big")  # The exponent of its curves.
    write_tars("profiled", icc_profile=bytes(linear))
    write_models()
    texts = {"own.py": OWN, "weights.txt": "1", "job.toml": JOB, "extension.toml": EXTENSION, "dino.toml": DINO}
    for name, text in texts.items():
        Path(name).write_text(text)

    for sink in ("webdataset", "parquet", "npy", "files", "csv"):
        run("job.toml", sink, f"output.type={sink}", last_shard=2)
        run("job.toml", f"begun-{sink}", f"output.type={sink}", last_shard=1)
    run("job.toml", "safetensors", 'output.fields."colour.safetensors"=own.features', last_shard=2)
    run("job.toml", "begun-latin", "input.path=latin")
    run("job.toml", "begun-profiled", "input.path=profiled")
    run("dino.toml", "begun-dino")
    run("dino.toml", "begun-dino-crop", "encoders.dino.fit=crop")
    models = {"f16": "vqgan", "f8": "paella", "clip": "clip"}
    run("coyo", "begun-coyo", "input.path=tars", *(f"encoders.{name}.model=models/{m}" for name, m in models.items()))
    if shardencode.__version__ != "1.0.0":
        run("extension.toml", "chain", last_shard=2)
        run("extension.toml", "begun-chain")
        small = [f"encoders.{name}.model=xl" for name in ("vae", "text", "text_2")] + ["encoders.vae.resolution=8"]
        run("sdxl", "sdxl", "input.type=webdataset", "input.path=tars", *small, last_shard=2)


def write_defaults():
    """Begun outputs whose input d6001d0 took in a way that later releases do not."""
    write_tars("tars")
    write_models()
    for folder, names in {"rivals": ["a", "b"], "splits": ["4_test/a", "train/b", "train/c"]}.items():
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8)).save(f"{folder}/{name}.png")
            Path(f"{folder}/{name}.txt").write_text("a cat")
    Path("rivals/a.caption").write_text("a dog")
    Path("clip.toml").write_text(CLIP)
    for name in ("rivals", "splits"):
        run("clip.toml", f"begun-{name}", f"input.path={name}")
    vae = diffusers.AutoencoderKL(block_out_channels=[32], scaling_factor=0.25)
    for parameter in vae.parameters():  # Few distinct values, so that the archive is small.
        parameter.data = (torch.arange(parameter.numel()) % 7 - 3).view_as(parameter) / 64
    vae.save_config("config")
    tensors = vae.state_dict()
    for ours, original in ORIGINAL_NAMES.items():
        tensors = {name.replace(ours, original): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, "vae.safetensors")
    Path("vae.toml").write_text(VAE)
    run("vae.toml", "begun-vae")
    for name in ("xl", "dino"):
        shutil.rmtree(name)


socket.gethostname = lambda: "node"
os.mkdir("/data")
os.chdir("/data")
(write_defaults if sys.argv[1].endswith("-defaults") else write_outputs)()
shutil.rmtree("models")
shutil.rmtree("__pycache__", ignore_errors=True)
with tarfile.open(HERE / f"{sys.argv[1]}.tar.gz", "w:gz") as packed:
    for name in sorted(os.listdir()):
        packed.add(name)
shutil.rmtree("/data")
