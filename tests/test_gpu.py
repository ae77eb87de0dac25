import pytest
import torch
from support import models
from support.commands import cli, finish, sets, start
from support.data import GOLDEN, MODELS, read_tar, receipts

from benchmarks.plain import CLIP, F8, F16

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]

JOB = ["run", "coyo", "--input", GOLDEN / "input", *MODELS, "--device", "cuda", "--batch-size", 3]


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
    code = finish(start(*JOB, "--output", out, *settings, log=tmp_path / "log", before=forbid_synchronising), 300)
    assert code == 0, (tmp_path / "log").read_text()


@pytest.mark.parametrize("kernels", ["plain", "fused"])
def test_a_batch_that_does_not_fit_is_halved(tmp_path, out, kernels):
    from support.data import write_shards

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        source = write_shards(tmp_path / "in", shards=1, each=128)
        log = cli(
            "run",
            "coyo",
            "--input",
            source,
            "--output",
            out,
            *MODELS,
            "--device",
            "cuda:0",
            *sets(run__kernels=kernels),
        ).err
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in log and len(read_tar(out / "00000.tar")) == 128
