"""Whole networks on the fused path, against implementations that share no code with them."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.data import PHOTOS
from support.kernels import DEVICE, DTYPES, needs_kernels

from benchmarks import plain
from shardencode.demo.untrained import write_vq
from shardencode.networks.paella import Paella
from shardencode.networks.vqgan import Vqgan

pytestmark = needs_kernels
Fused = pytest.importorskip("shardencode.networks.fused").Fused

VQGAN = {"_class_name": "VQGANModel", "hidden_channels": 32, "num_embeddings": 64, "z_channels": 8}
PAELLA = {"_class_name": "PaellaVQModel", "codebook_size": 64}
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def without_tf32_and_gradients():
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.no_grad():
        yield


def photographs(count):
    """Not square."""
    images = [plain.preprocess(Image.open(PHOTOS / name), 40, DEVICE) for name in ("cat.jpg", "coffee.jpg")]
    return torch.stack(images)[:count, :, :24]


def assert_fused_gives(network, images, expected):
    for dtype in DTYPES:
        assert (network(Fused(dtype), images) - expected).norm() / expected.norm() < TOLERANCE[dtype], dtype


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (VQGAN | {"channel_mult": [2, 1, 3], "num_res_blocks": 1, "resample_with_conv": False}, 1),
        (VQGAN | {"channel_mult": [1, 3], "num_res_blocks": 2, "resolution": 32, "attn_resolutions": [32, 16]}, 2),
        (VQGAN | {"channel_mult": [1, 2], "num_res_blocks": 1, "no_attn_mid_block": True}, 2),
        (PAELLA | {"levels": 3, "c_hidden": 88, "c_latent": 6}, 2),
        (PAELLA | {"levels": 1, "c_hidden": 16}, 1),
    ],
)
def test_a_vq_network_gives_the_scripts_latents(tmp_path, config, count):
    is_vqgan = config["_class_name"] == "VQGANModel"
    script, images = plain.Quantiser(write_vq(tmp_path, config), DEVICE), photographs(count)
    for name, tensor in script.w.items():  # A new network's norms scale by 1 and shift by 0, which would hide a fault.
        if tensor.ndim == 1 and not name.endswith("running_var"):
            tensor += 0.3 * torch.randn_like(tensor)
    network = (Vqgan if is_vqgan else Paella)(config).eval().to(DEVICE)
    network.load_state_dict({name: script.w[name] for name in load_file(tmp_path / "model.safetensors")})
    assert_fused_gives(network, images, script.vqgan(images) if is_vqgan else script.paella(images))
