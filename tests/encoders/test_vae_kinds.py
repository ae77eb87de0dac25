"""Each class of VAE, from a folder and from one file."""

import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import models
from support.commands import sets
from support.encoding import close, encoded, images, job, refusal

from shardencode import Dataset
from shardencode.audit.report.latents import open_decoder
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import Range
from shardencode.output import Output
from shardencode.planning.setup import set_up_dry_run
from shardencode.storage import Location

pytestmark = pytest.mark.slow

COMMON = {"type": "vae", "resolution": 16, "fit": "squash"}
WAN_2_2 = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True, "dim_mult": [2, 2]}


def pixels(has_frames=False):
    squares = np.stack([image.resize((16, 16), Image.Resampling.LANCZOS) for image in images()])
    batch = torch.tensor(squares).permute(0, 3, 1, 2) / 127.5 - 1
    return batch[:, :, None] if has_frames else batch


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("AutoencoderKL", {"act_fn": "relu"}),
        ("AutoencoderKLFlux2", {}),
        ("AutoencoderDC", {}),
        ("AutoencoderKLQwenImage", {}),
        ("AutoencoderKLWan", {}),
        ("AutoencoderKLWan", WAN_2_2),
    ],
)
@pytest.mark.parametrize("is_one_file", [False, True])
def test_latents_are_the_librarys_and_decode_as_there(tmp_path, kind, changes, is_one_file):
    vae = models.random_vae(kind, **changes)
    vae.save_pretrained("model/vae")
    where = {"model": "model", "subfolder": "vae"}
    if is_one_file:
        where |= {"model": Path("model/vae/diffusion_pytorch_model.safetensors").rename("v.safetensors")}
        where |= {"config": "model"}
    ours, theirs = encoded(tmp_path, ["mean", "std"], **where, **COMMON), vae.encode(pixels("z_dim" in vae.config))[0]
    close(ours["mean"], theirs if kind == "AutoencoderDC" else theirs.mean)
    close(ours["std"], theirs * 0 if kind == "AutoencoderDC" else theirs.std)
    decoded = vae.decode(ours["mean"][:1]).sample.view(3, 16, 16).permute(1, 2, 0) / 2 + 0.5
    close(torch.tensor(open_decoder(Output(Location(path="out")))(ours["mean"][0].numpy())), decoded.clamp(0, 1))


def test_the_manifest_has_what_normalises_flux_2s_latents(tmp_path):
    vae = models.random_vae("AutoencoderKLFlux2").bfloat16()
    vae.save_pretrained("model")
    mean, facts = encoded(tmp_path, ["mean"], model="model", **COMMON)["mean"], Dataset("out").encoders["e"]
    patches = torch.nn.functional.pixel_unshuffle(mean, facts["patch_size"][0])
    shift, scale = (torch.tensor(facts[key])[:, None, None] for key in ("latents_mean", "latents_std"))
    pipeline = diffusers.Flux2Pipeline(None, vae.float(), None, None, None)
    close((patches - shift) / scale, pipeline._encode_vae_image(pixels(), None))


@pytest.mark.parametrize(
    ("kind", "changes", "precision"),
    [
        ("AutoencoderKL", {}, "tf32"),
        ("AutoencoderKL", {"latent_channels": 16}, "bf16"),
        ("AutoencoderDC", {}, "bf16"),
        ("AutoencoderKLQwenImage", {}, "bf16"),
        ("AutoencoderKLWan", {}, "tf32"),
    ],
)
def test_a_vae_computes_as_its_pipelines_do_where_the_card_can(tmp_path, monkeypatch, kind, changes, precision):
    models.random_vae(kind, **changes).save_pretrained("model")
    arguments = job(tmp_path, ["mean"], model="model", **COMMON)
    facts = set_up_dry_run(job_of(parse(["run", *map(str, arguments)])), Range()).encoders["e"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for has_bf16, expected in [(True, precision), (False, "tf32")]:
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda has_bf16=has_bf16, **_: has_bf16)
        assert facts.is_fusable and (facts.precision_on("cuda"), facts.precision_on("cpu")) == (expected, "fp32")


def in_the_original_layout(vae):
    """As Stable Diffusion's and FLUX.1's own code names the tensors."""
    renamed = {
        r"up_blocks\.(\d)": lambda match: f"up.{1 - int(match[1])}",
        "down_blocks": "down",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"samplers\.0": "sample",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
    }
    renamed |= {"resnets": "block", "conv_shortcut": "nin_shortcut", "group_norm": "norm", "conv_norm_out": "norm_out"}
    tensors = {}
    for name, tensor in vae.state_dict().items():
        for pattern, replacement in renamed.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor[..., None, None] if tensor.ndim == 2 else tensor
    return tensors


@pytest.mark.parametrize("prefix", ["", "first_stage_model."])
def test_a_file_in_the_original_layout_needs_the_config_for_its_scale(tmp_path, prefix):
    vae = models.random_vae("AutoencoderKL", use_quant_conv=bool(prefix), use_post_quant_conv=bool(prefix))
    others = {"model.diffusion_model.weight": torch.zeros(1)} if prefix else {}
    save_file(
        {prefix + name: tensor for name, tensor in in_the_original_layout(vae).items()} | others, "ae.safetensors"
    )
    assert "Set encoders.e.config" in refusal(tmp_path, ["mean"], model="ae.safetensors", **COMMON)
    vae.save_config(".")
    close(encoded(tmp_path, ["mean"], model="ae.safetensors", **COMMON)["mean"], vae.encode(pixels()).latent_dist.mean)
    assert Dataset("out").encoders["e"]["scaling_factor"] == 0.3611


def test_a_file_that_cannot_be_followed_is_refused(tmp_path):
    tensors, common = models.random_vae("AutoencoderKL").state_dict(), {"model": "v.safetensors", **COMMON}
    assert "is not a file on this machine" in refusal(tmp_path, ["mean"], **common)
    save_file(tensors, "v.safetensors")
    assert "Set encoders.e.config" in refusal(tmp_path, ["mean"], **common)
    models.random_vae("AutoencoderKL", use_quant_conv=False).save_config("other")
    assert "does not fit its config in quant_conv" in refusal(tmp_path, ["mean"], config="other", **common)
    save_file({name: tensor for name, tensor in tensors.items() if "t_conv" not in name}, "v.safetensors")
    assert "lacks the tensors" in refusal(tmp_path, ["mean"], config="other", **common)
    Path("v.safetensors").write_bytes(Path("v.safetensors").read_bytes()[:-9])
    assert "is not a whole .safetensors file" in refusal(tmp_path, ["mean"], config="other", **common)


def test_a_mirrored_encoder_shares_the_model(tmp_path, monkeypatch):
    vae = models.random_vae("AutoencoderKL").half()
    vae.save_pretrained("model", variant="fp16")
    loads, load = [], diffusers.AutoencoderKL.from_pretrained
    monkeypatch.setattr(diffusers.AutoencoderKL, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    mirrored = {f"encoders__m__{key}": value for key, value in (COMMON | {"model": "model", "flip": True}).items()}
    ours = encoded(tmp_path, ["mean"], *sets(output__fields__m="m.mean", **mirrored), model="model", **COMMON)
    close(ours["mean"], vae.float().encode(pixels()).latent_dist.mean)
    close(ours["m"], vae.encode(pixels().flip(-1)).latent_dist.mean, 0.02)
    assert len(loads) == 1


@pytest.mark.parametrize("side", [384, 640, 1024])
def test_the_usual_buckets_hold_whole_patches(tmp_path, side):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    models.random_vae("AutoencoderKL", block_out_channels=[32] * 4, **blocks).save_pretrained("model")
    arguments = job(tmp_path, ["mean"], type="vae", model="model", fit="bucket", resolution=side)
    buckets = set_up_dry_run(job_of(parse(["run", *map(str, arguments)])), Range()).encoders["e"].pixels.buckets
    assert len(buckets) > 10 and not (np.array(buckets) % 16).any()
