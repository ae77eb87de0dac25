import contextlib
import gc
import re

import numpy as np
import pytest
import torch
from support import models
from support.commands import cli, finish, sets, start
from support.data import GOLDEN, MODELS, read_tar, receipts, write_shards
from support.encoding import encoded

from benchmarks.plain import CLIP, F8, F16

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]

JOB = ["run", "coyo", "--input", GOLDEN / "input", *MODELS, "--device", "cuda", "--batch-size", 3]


@contextlib.contextmanager
def card_of(gigabytes):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(gigabytes * 1e9 / total, 1.0) if gigabytes else 1.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def precision(name):
    return sets(encoders__f16__precision=name, encoders__f8__precision=name, encoders__clip__precision=name)


@pytest.mark.parametrize("kernels", ["plain", "fused"])
@pytest.mark.parametrize(
    ("settings", "codes", "states"),
    [
        (precision("fp32"), 0.99, 1e-4),
        (precision("fp32") + sets(run__copy_stream=True), 0.99, 1e-4),
        (precision("fp32") + sets(run__resize_on_device=True), 0.99, 1e-4),
        ([], 0.9, 0.03),
        (precision("bf16"), 0.6, 0.3),
    ],
)
def test_the_gpu_gives_the_golden_values(out, kernels, settings, codes, states):
    cli(*JOB, "--output", out, *settings, *sets(run__kernels=kernels))
    assert receipts(out)[0]["kernels"] == {"f16": kernels, "f8": kernels, "clip": "plain"}
    ours, theirs = read_tar(out / "00000.tar"), read_tar(GOLDEN / "expected/00000.tar")
    for name in (F16, F8, CLIP):
        a, b = (torch.stack([sample[name] for sample in tar.values()]) for tar in (ours, theirs))
        assert a.dtype == b.dtype and a.is_cpu
        assert (a - b).abs().max() < states if name == CLIP else (a == b).float().mean() >= codes


def forbid_synchronising():
    from shardencode.pipeline.stages.encoding import Encoding

    encode = Encoding.__call__

    def strictly(self, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return encode(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    Encoding.__call__ = strictly


@pytest.mark.parametrize("text", ["clip", "t5", "gemma", "llama"])
def test_a_batch_is_queued_without_waiting_for_the_gpu(tmp_path, out, text):
    model = getattr(models, text)(tmp_path / "model")
    settings = sets(encoders__clip__model=model, run__kernels="fused" if text == "clip" else "plain")
    settings += sets(encoders__clip__prefix="A picture of", encoders__clip__drop_prefix=True) * (text == "gemma")
    code = finish(start(*JOB, "--output", out, *settings, log=tmp_path / "log", before=forbid_synchronising), 300)
    assert code == 0, (tmp_path / "log").read_text()


@pytest.mark.parametrize("kernels", ["plain", "fused"])
def test_a_batch_that_does_not_fit_is_halved(tmp_path, out, kernels):
    source = write_shards(tmp_path / "in", shards=1, each=128)
    with card_of(1.5):
        log = cli("run", "coyo", "--input", source, "--output", out, *MODELS, *sets(run__kernels=kernels)).err
    assert "ran out of memory" in log and len(read_tar(out / "00000.tar")) == 128


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """FLUX's VAE and CLIP and half of T5-XXL, with pictures and the trainers' loop's values in bf16 and fp32."""
    from benchmarks import caches, inputs

    folder = tmp_path_factory.mktemp("flux")
    sizes = (caches.FLUX_VAE, caches.T5_XXL | {"num_layers": 12}, inputs.config("clip"))
    model, pictures = caches.write_flux(folder / "model", *sizes, "cuda"), caches.write_pictures(folder / "in", 8, 1024)
    _, library, exact = caches.flux_loop(model, pictures, folder / "loop", 1024, "cuda")
    return model, pictures, library, exact


@pytest.mark.parametrize("gigabytes", [None, 9], ids=["the whole card", "a card that the weights do not fit"])
def test_a_flux_cache_is_as_close_to_fp32_as_the_librarys_bf16(flux, out, gigabytes):
    from benchmarks import caches

    model, pictures, library, exact = flux
    with card_of(gigabytes):
        log = cli("run", *caches.cache_job("flux", pictures, out, model, 1024)).err
    assert ("in host memory" in log) == bool(gigabytes)
    if torch.cuda.is_bf16_supported(including_emulation=False):
        assert set(receipts(out)[0]["precision"].values()) == {"bf16"}
    for ours, theirs, right in zip(caches.stored_values(out), library, exact, strict=True):
        assert np.linalg.norm(ours - right) <= 1.25 * np.linalg.norm(theirs - right)


def test_a_dry_run_measures_the_cards_memory():
    assert re.search(r"GPU memory .* measured", cli(*JOB, "--skip-upload").out)


@pytest.mark.parametrize(
    ("model", "keys", "error"),
    [
        ("t5", {"precision": "fp16"}, 0.01),
        ("t5", {"precision": "fp32", "offload": True}, 1e-4),
        ("gemma", {"precision": "fp32", "prefix": "A picture of", "drop_prefix": True}, 1e-4),
        ("llama", {"precision": "fp32", "prefix": "A picture of", "drop_tokens": 6, "trim": True}, 1e-4),
    ],
)
def test_text_states_are_the_cpus(tmp_path, model, keys, error):
    keys = keys | {"type": "text", "model": getattr(models, model)(tmp_path / "model"), "max_length": 40}
    exact = encoded(tmp_path, ["states"], **keys | {"precision": "fp32"})["states"]
    ours = encoded(tmp_path, ["states"], "--device", "cuda", **keys)["states"]
    assert (ours - exact).norm() <= error * exact.norm()
