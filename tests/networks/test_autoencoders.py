"""Our descriptions of the VAEs' encoders, on both paths, against diffusers' own classes."""

import copy

import pytest
import torch
from PIL import Image
from support import models
from support.data import PHOTOS
from support.kernels import DEVICE, needs_kernels
from torch.nn import functional as F

from benchmarks import plain
from shardencode.networks import attention, winograd
from shardencode.networks.autoencoder_dc import AutoencoderDc
from shardencode.networks.autoencoder_kl import AutoencoderKl
from shardencode.networks.autoencoder_wan import AutoencoderWan
from shardencode.networks.plain import Plain

pytestmark = pytest.mark.slow

ATTENDING = {"down_block_types": ["DownEncoderBlock2D", "AttnDownEncoderBlock2D"], "block_out_channels": [12, 36]}
ATTENDING |= {"norm_num_groups": 4, "mid_block_add_attention": False, "use_quant_conv": False, "layers_per_block": 2}
WAN_2_2 = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True, "dim_mult": [2, 2]}
CASES = {
    "kl": ("AutoencoderKL", {}, AutoencoderKl),
    "kl attending": ("AutoencoderKL", ATTENDING, AutoencoderKl),
    "qwen": ("AutoencoderKLQwenImage", {}, AutoencoderWan),
    "wan 2.2": ("AutoencoderKLWan", WAN_2_2, AutoencoderWan),
    "dc": ("AutoencoderDC", {"downsample_block_type": "Conv", "attention_head_dim": 8}, AutoencoderDc),
    "dc folding": ("AutoencoderDC", {"encoder_out_shortcut": False, "attention_head_dim": 8}, AutoencoderDc),
    "dc folding first": ("AutoencoderDC", {"encoder_layers_per_block": [0, 1], "attention_head_dim": 8}, AutoencoderDc),
}


@pytest.fixture(autouse=True)
def without_tf32_and_gradients():
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.no_grad():
        yield


def library(vae, images):
    is_video = "z_dim" in vae.config
    latents = vae.encode((images[:, :, None] if is_video else images).to(vae.dtype))[0]
    return getattr(latents, "parameters", latents).float()


def on_path(path, network, images, dtype):
    if path == "fused":
        return network(pytest.importorskip("shardencode.networks.fused").Fused(dtype), images)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
        return network(Plain(), images).float()


@pytest.mark.parametrize("path", ["plain", pytest.param("fused", marks=needs_kernels)])
@pytest.mark.parametrize("case", CASES)
def test_a_vae_gives_diffusers_latents_in_fp32_and_is_as_near_to_them_in_bf16(case, path):
    kind, changes, described = CASES[case]
    vae = models.random_vae(kind, **changes).to(DEVICE)
    for name, tensor in vae.named_parameters():  # A new network's norms scale by 1 and shift by 0, which hides faults.
        if tensor.ndim == 1 or name.endswith("gamma"):
            tensor += 0.3 * torch.randn_like(tensor)
    squares = [plain.preprocess(Image.open(PHOTOS / name), 40, DEVICE) for name in ("cat.jpg", "coffee.jpg")]
    images = torch.stack(squares)[:, :, :24] * 2 - 1
    expected, network = library(vae, images), described(vae)
    torch.testing.assert_close(on_path(path, network, images, torch.float32), expected, atol=1e-4, rtol=0)
    theirs = library(copy.deepcopy(vae).bfloat16(), images)
    assert 0 < (on_path(path, network, images, torch.bfloat16) - expected).norm() <= 1.25 * (theirs - expected).norm()


def test_the_wide_convolutions_of_a_cpu_give_diffusers_latents():
    vae = models.random_vae("AutoencoderKLQwenImage", base_dim=96, dim_mult=[1, 1])
    images = torch.rand(1, 3, 18, 34) * 2 - 1
    torch.testing.assert_close(AutoencoderWan(vae)(Plain(), images), library(vae, images), atol=1e-4, rtol=0)


def test_the_group_norm_of_a_large_smooth_map_is_exact():
    torch.manual_seed(0)
    ops, layer = Plain(), torch.nn.GroupNorm(2, 8)
    x = ops.enter(F.interpolate(torch.randn(1, 8, 3, 3), (1024, 1024), mode="bilinear").clamp(min=0) + 3)
    torch.testing.assert_close(ops.norm(layer, x, silu=False).double(), F.group_norm(x.double(), 2), atol=2e-5, rtol=0)


@pytest.mark.parametrize("strip", [1, 200, 1 << 21])
@pytest.mark.parametrize("height", [1, 4, 7, 13, 18])
def test_winograds_convolution_is_torchs_for_any_strip(monkeypatch, height, strip):
    monkeypatch.setattr(winograd, "_STRIP", strip)
    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(5, 3, 3, padding=1), torch.randn(2, 5, height, 4)
    torch.testing.assert_close(winograd.conv(x, winograd.prepare(layer.weight), layer.bias), layer(x))


@pytest.mark.parametrize("scores", [1, 500, 1 << 25])
def test_attention_by_products_is_torchs_for_any_chunk(monkeypatch, scores):
    monkeypatch.setattr(attention, "_SCORES_AN_IMAGE", scores)
    parts = 3 * torch.randn(3, 2, 70, 24, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(*parts.double())
    torch.testing.assert_close(attention.by_products(*parts).double(), expected, atol=1e-4, rtol=0)
