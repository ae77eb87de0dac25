import hashlib
import json
import tomllib

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import models
from support.commands import cli, sets
from support.comparing import CPU, close
from support.data import ROOT, write_pictures
from torch.nn import functional as F

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_siglip_gemma(tmp_path, out):
    write_pictures(tmp_path / "images", ["b.jpg", "a/c.PNG", "d.jpg"])
    (tmp_path / "images/bad.jpg").write_bytes(b"junk")
    captions = {"images/a/c.PNG": "a cat", "images/b.jpg": "very " * 200, "images/d.jpg": ""}
    (tmp_path / "tags.json").write_text(json.dumps({str(tmp_path / k): v for k, v in captions.items() if v}))
    siglip, gemma = models.siglip(tmp_path / "siglip"), models.gemma(tmp_path / "gemma")
    more = sets(
        input__captions="tags.json", input__shard_size=2, encoders__siglip__model=siglip, encoders__gemma__model=gemma
    )
    assert "1: missing caption" in cli("run", "siglip_gemma", "--input", "images/", "--output", out, *more, *CPU).out
    cli("export", out, "arrays")

    assert json.loads((tmp_path / "arrays/index.json").read_text()) == dict(zip(captions, range(3), strict=True))
    pools, states = (np.load(f"arrays/{name}.npy", mmap_mode="r") for name in ("siglip_pools", "gemma_embs"))
    assert (pools.shape, states.shape, pools.dtype, states.dtype) == ((3, 256, 32), (3, 300, 32), "float16", "float16")
    pixels = transformers.AutoImageProcessor.from_pretrained(siglip)(
        list(map(Image.open, captions)), return_tensors="pt"
    )
    patches = transformers.SiglipVisionModel.from_pretrained(siglip)(**pixels).last_hidden_state
    close(pools, F.adaptive_avg_pool1d(patches.permute(0, 2, 1), 256).permute(0, 2, 1), 4e-3)

    prefix = tomllib.loads((ROOT / "jobs/siglip_gemma.toml").read_text())["encoders"]["gemma"]["prefix"]
    assert hashlib.sha256(prefix.encode()).hexdigest().startswith("62b9ab89eebb0ac5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gemma)
    length = len(tokenizer.encode(prefix)) + 300 - 2
    texts = [prefix + caption for caption in captions.values()]
    tokens = tokenizer(texts, max_length=length, padding="max_length", truncation=True, return_tensors="pt")
    decoder = transformers.AutoModelForCausalLM.from_pretrained(gemma, attn_implementation="eager").get_decoder()
    close(states, decoder(**tokens).last_hidden_state[:, [0, *range(-299, 0)]], 4e-3)
