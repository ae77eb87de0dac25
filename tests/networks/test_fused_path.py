"""`run.kernels`, through the command line: what runs, what is stored, and what the rank says."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.cases import picture, saved
from support.commands import cli, sets
from support.data import GOLDEN, MODELS, PHOTOS, data_files, read_tar, receipts, write_tar
from support.kernels import DEVICE, needs_kernels

from benchmarks import plain
from shardencode import Dataset
from shardencode.demo.untrained import write_vq
from shardencode.encoders.vq import LoadedVq
from shardencode.ledger.state import Ledger
from shardencode.networks.plain import Plain
from shardencode.pipeline.fused import self_check, verdicts
from shardencode.pipeline.fused.withdrawal import Withdrawal
from shardencode.pipeline.runtime.device import Device, open_device
from shardencode.storage.null import NullStore

pytestmark = needs_kernels
faults = pytest.importorskip("support.kernel_faults")

SHARDS, EACH, SIDE = 3, 3, 16
FROM_THE_MIDDLE_OF_SHARD_1 = range(1 + EACH + 1, 100)  # Batch 0 is the warm-up.


@pytest.fixture(autouse=True)
def no_earlier_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path.parent / "triton"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {"_class_name": "PaellaVQModel", "levels": 1, "c_hidden": 16, "codebook_size": 64}
    return write_vq(tmp_path_factory.mktemp("paella"), config)


@pytest.fixture
def run(tmp_path, model):
    """Runs a small job, one sample a batch."""
    for shard in range(SHARDS):
        numbers = range(shard * EACH, (shard + 1) * EACH)
        write_tar(tmp_path / f"in/{shard}.tar", [(f"{n}.png", saved(picture(n, (SIDE, SIDE)))) for n in numbers])
    encoder = f'[encoders.e]\ntype = "vq"\nmodel = "{model}"\nresolution = {SIDE}\nprecision = "fp32"\n'
    Path("job.toml").write_text(encoder)
    start = ["run", "job.toml", "--input", "in", "--device", DEVICE, "--batch-size", 1]
    return lambda *more, output="out", code=0: cli(*start, "--output", output, *more, code=code)


@pytest.fixture
def in_child(tmp_path, monkeypatch):
    """The self-check's process finds a sitecustomize module."""

    def install(fault):
        (tmp_path / "site").mkdir(exist_ok=True)
        code = f"import support.kernel_faults as f\nf.launching.launch = f.faulty_launch({fault!r})"
        (tmp_path / "site/sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


@pytest.fixture
def in_self_check(monkeypatch):
    """Without a process of its own. `plainly` changes what the plain path gives under test, and not the reference."""

    def install(fault, plainly=lambda results: results):
        def check(trial, _):
            calls, encode = [], LoadedVq.encode

            def changed(encoder, batch):
                calls.append(batch.shape)
                return plainly(encode(encoder, batch)) if calls.count(batch.shape) > 1 else encode(encoder, batch)

            with monkeypatch.context() as patch:
                patch.setattr(faults.launching, "launch", faults.faulty_launch(fault))
                patch.setattr(LoadedVq, "encode", changed)
                return self_check.check(trial)

        monkeypatch.setattr(verdicts, "_check_in_child", check)

    return install


@pytest.fixture
def passes_self_check(monkeypatch):
    """For tests of what follows it, which need no process."""
    monkeypatch.setattr(verdicts, "_check_in_child", lambda *_: verdicts.Verdict(None, 0, 0, 2, 1))


def assert_right(model, paths):
    script, torch.backends.cudnn.allow_tf32 = plain.Quantiser(model), False
    for shard, receipt in enumerate(receipts(Path("out"))):
        samples = read_tar(Path(f"out/{shard}.tar"))
        assert list(samples) == [str(shard * EACH + at) for at in range(EACH)]
        for key, sample in samples.items():
            expected = script(plain.preprocess(picture(int(key), (SIDE, SIDE)).convert("RGB"), SIDE)[None])[0]
            assert len(expected.unique()) > 3 and (sample["e.codes.npy"] == expected.numpy()).mean() > 0.98
        assert receipt["kernels"]["e"] in paths[shard].split("|")
        assert bool(receipt["spot_checks"]) == (receipt["kernels"]["e"] == "fused")
    assert len(receipts(Path("out"))) == SHARDS and "sound" in cli("verify", "out", "--deep").out


def the_warning(result):
    (line,) = (line for line in result.err.splitlines() if line.startswith("warning"))
    return line


def test_auto_takes_sound_and_faster_kernels_and_checks_them_once(run, model, in_self_check):
    in_self_check("sound", lambda results: time.sleep(2 if DEVICE == "cpu" else 0.05) or results)
    assert "encoders.e takes the fused path" in run().err
    assert_right(model, ["fused"] * SHARDS)
    check = receipts(Path("out"))[0]["spot_checks"]["e"]
    assert check["samples"] == 1 and 0 < check["distance"] < check["limit"] and check["equal"] > 0.98

    in_self_check("wrong")
    assert "kernels    e fused" in run("--skip-upload").out
    cli("report", "out")
    page = Path("shardencode-report.html").read_text()
    assert "e, fused" in page and "3 samples were spot-checked" in page


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crashes", "crashed with SIGSEGV" if DEVICE == "cpu" else "illegal memory access"),
        ("lacks_a_header", "absent/Python.h"),
    ],
)
def test_auto_goes_on_without_kernels_that_cannot_run(run, model, in_child, fault, cause):
    in_child(fault)
    assert cause in the_warning(run())
    assert_right(model, ["plain"] * SHARDS)


@pytest.mark.parametrize(
    ("factor", "cause"),
    [(1, "the fused results were 0.0"), (float("inf"), "nothing to compare with"), (9, "nothing to compare with")],
)
def test_a_wrong_kernel_is_caught_whatever_the_plain_path_gives(run, model, in_self_check, factor, cause):
    in_self_check("wrong", lambda results: results | {"latents": results["latents"] * factor})
    assert cause in the_warning(run())
    assert_right(model, ["plain"] * SHARDS)


@pytest.mark.parametrize("shows_in", ["the kernel", "a later call"])
def test_after_a_cuda_error_the_next_run_takes_the_plain_path(run, model, passes_self_check, monkeypatch, shows_in):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nmore lines")

    def lose_the_card(*_):
        device = type(open_device(torch.device(DEVICE), False))
        for owner, name in [(Plain, "enter"), (device, "copy_out"), (device, "copy_in")]:
            card.setattr(owner, name, fail)
        return shows_in == "the kernel" and fail()

    monkeypatch.setattr(faults, "sound", lose_the_card)
    for exit_code in (1, 0):
        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp())  # As on another node.
        with monkeypatch.context() as card:
            card.setattr(faults.launching, "launch", faults.faulty_launch("sound", FROM_THE_MIDDLE_OF_SHARD_1))
            result = run(*sets(run__open_writers=1), code=exit_code)
        if exit_code:
            (line,) = (line for line in result.err.splitlines() if "illegal memory access" in line)
            assert "Running again resumes without them" in line and "plain path" not in result.err
    assert "an earlier run failed on the fused path" in the_warning(result)
    assert_right(model, ["fused|plain", "plain", "plain"])


def test_an_abort_withdraws_the_verdict_and_a_workers_crash_does_not(tmp_path):
    code = f"""
import os, resource, tempfile
from {Withdrawal.__module__} import Withdrawal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
tempfile.tempdir = {str(tmp_path)!r}
Withdrawal("worker", None).record_an_abort()
os.wait() if os.fork() else os.abort()
Withdrawal("rank", None).record_an_abort()
os.abort()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGABRT
    ledger = Ledger(NullStore("nowhere"))
    assert Withdrawal("rank", ledger).exists() and not Withdrawal("worker", ledger).exists()


@pytest.mark.parametrize("own", [None, "TRITON_CACHE_DIR", "TRITON_HOME"])
def test_tritons_cache_is_on_the_node_unless_the_user_set_one(run, tmp_path, passes_self_check, monkeypatch, own):
    import triton

    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setenv(own or "UNRELATED", str(tmp_path / "mine"))
    run("--skip-upload", *sets(run__sample_limit=1))
    expected = tmp_path / ("mine" if own else f"shardencode-triton-{os.getuid()}")
    assert Path(triton.knobs.cache.dir).is_relative_to(expected)


@pytest.fixture
def computed(monkeypatch):
    """The shape of each batch on either path, and whether cuDNN would time it. The values do not matter."""
    shapes, timed, encode, computing = [], [], LoadedVq.encode, Device.computing
    for name in ("encode", "encode_fused"):
        monkeypatch.setattr(LoadedVq, name, lambda self, batch: shapes.append(batch.shape) or encode(self, batch))
    monkeypatch.setattr(Device, "computing", lambda *a, **k: timed.append(k["is_usual"]) or computing(*a, **k))
    return shapes, timed


def test_buckets_are_neither_padded_nor_timed_by_cudnn(run, passes_self_check, computed):
    chance = random.Random(0)
    sizes = [(round(16 * 2 ** chance.uniform(-2, 2)), 16) for _ in range(300)]
    write_tar(Path("mixed/0.tar"), [(f"{n}.png", saved(picture(n, size))) for n, size in enumerate(sizes)])
    job = ["job.toml", "--input", "mixed", "--output", "out", "--device", DEVICE, "--resolution", 32]
    cli("run", *job, *sets(encoders__e__fit="bucket", encoders__e__batch_size=64))
    shapes, timed = computed
    assert receipts(Path("out"))[0]["kernels"] == {"e": "fused"} and len({shape[1:] for shape in shapes}) > 10
    assert 300 <= sum(shape[0] for shape in shapes) <= 1.05 * 300 and not any(timed)


def test_the_self_check_takes_the_jobs_buckets(run, computed, monkeypatch):
    monkeypatch.setattr(verdicts, "_check_in_child", lambda trial, _: self_check.check(trial))
    keys = sets(encoders__e__fit="bucket", encoders__e__buckets="[[32,8],[8,32],[24,16]]", encoders__e__batch_size=8)
    run("--skip-upload", "--batch-size", 8, *keys)
    assert {(1, 32, 8, 3), (4, 8, 32, 3), (8, 24, 16, 3)} <= set(computed[0])


@pytest.mark.parametrize("keys", [{"run__kernels": "fused"}, {"run__kernels": "plain", "run__compile": True}])
def test_no_piece_is_larger_than_a_halved_batch(run, passes_self_check, computed, monkeypatch, keys):
    def copy_in(device, tensor):
        if len(tensor) > 1:
            computed[0].clear()
            raise torch.OutOfMemoryError("out of memory")
        return tensor.to(DEVICE)

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(type(open_device(torch.device(DEVICE), False)), "copy_in", copy_in)
    assert "goes on 1 samples" in run("--batch-size", 4, *sets(encoders__e__batch_size=4, **keys)).err
    assert {shape[0] for shape in computed[0]} == {1}


def test_slow_kernels_run_only_when_asked_for(run, model, in_self_check):
    in_self_check("slow")
    assert "was not 10% faster" in the_warning(run())
    assert_right(model, ["plain"] * SHARDS)
    run("--end-shard", 0, *sets(run__kernels="fused"), output="forced")
    assert receipts(Path("forced"))[0]["kernels"] == {"e": "fused"}


def test_without_triton_auto_says_so_and_fused_fails(run, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    refused = run(*sets(run__kernels="fused"), code=1).err
    assert "Triton cannot be imported" in refused and 'Set run.kernels = "auto"' in refused
    assert not data_files(Path("out"))
    assert "Triton cannot be imported" in the_warning(run())
    assert_right(model, ["plain"] * SHARDS)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong", "in shard 1, a spot check of encoders.e"),
        ("wrong_search", "in shard 1, a spot check of encoders.e"),
        ("not_finite", "encoders.e was not finite in shard"),
        ("raises", "encoders.e failed on the fused path (Failed to find C compiler.)"),
    ],
)
def test_a_shard_in_which_a_kernel_goes_wrong_is_encoded_again(
    run, model, passes_self_check, monkeypatch, fault, cause
):
    monkeypatch.setattr(faults.launching, "launch", faults.faulty_launch(fault, FROM_THE_MIDDLE_OF_SHARD_1))
    result = run(*sets(run__open_writers=1))
    assert cause in the_warning(result) and "3 shards" in result.out and "9 samples written" in result.out
    assert_right(model, ["fused", "plain", "plain"])


def test_fused_fails_and_keeps_nothing_of_a_shard_that_disagrees(run, passes_self_check, monkeypatch):
    monkeypatch.setattr(faults.launching, "launch", faults.faulty_launch("wrong", FROM_THE_MIDDLE_OF_SHARD_1))
    assert "a spot check" in run(*sets(run__kernels="fused", run__open_writers=1), code=1).err
    assert list(data_files(Path("out"))) == ["0.tar"] and len(receipts(Path("out"))) == 1


def test_a_fault_that_passes_is_caught_in_a_long_shard(run, model, passes_self_check, monkeypatch):
    monkeypatch.setattr(faults.launching, "launch", faults.faulty_launch("wrong", [1]))
    monkeypatch.setattr("shardencode.pipeline.fused.spot_checks._SPOT_INTERVAL", 1)
    assert "in shard 0" in the_warning(run(*sets(run__open_writers=1)))
    assert_right(model, ["plain"] * SHARDS)


def test_ranks_that_start_together_share_a_failed_check_and_a_later_one_tries_again(monkeypatch):
    checks = []

    def fail_slowly(*_):
        checks.append(os.getpid())
        verdicts.time.sleep(0.5)
        return verdicts.Verdict("no compiler")

    monkeypatch.setattr(verdicts, "key_of", lambda *_: "key")
    monkeypatch.setattr(verdicts, "_check_in_child", fail_slowly)
    with ThreadPoolExecutor(4) as ranks:
        found = list(ranks.map(lambda _: verdicts.verdict_on(None, float).failure, range(4)))
    assert found == ["no compiler"] * 4 and len(checks) == 1
    verdicts.time.sleep(0.05)
    verdicts.verdict_on(None, float)
    assert len(checks) == 2


def test_another_shape_or_network_is_checked_anew(run, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(verdicts, "_check_in_child", lambda *_: checked.append(1) or verdicts.Verdict(None, 0, 0, 1, 2))
    other = write_vq(tmp_path / "other", {"_class_name": "PaellaVQModel", "levels": 1, "c_hidden": 8})
    changes = [[], ["--resolution", 8], sets(encoders__e__precision="tf32"), sets(encoders__e__model=other), []]
    for change in changes:
        run("--skip-upload", *change)
    assert len(checked) == 4


def test_the_main_job_gives_the_plain_paths_values_on_photographs(passes_self_check):
    job = ["run", "coyo", "--input", GOLDEN / "input", *MODELS, "--device", DEVICE, "--resolution", 32]
    job += sets(encoders__f16__batch_size=8, encoders__f8__batch_size=8)
    job += sets(encoders__f16__precision="fp32", encoders__f8__precision="fp32")
    for kernels in ("fused", "plain"):
        cli(*job, "--output", kernels, *sets(run__kernels=kernels))
    assert receipts(Path("fused"))[0]["kernels"] == {"f16": "fused", "f8": "fused", "clip": "plain"}
    for name in (plain.F16, plain.F8):
        ours, theirs = (
            torch.stack([s[name] for s in read_tar(Path(k, "00000.tar")).values()]) for k in ("fused", "plain")
        )
        assert (ours == theirs).float().mean() >= 0.99 and len(theirs.unique()) > 3


def test_a_vae_without_buckets_warms_up_although_it_stores_sizes(passes_self_check):
    pytest.importorskip("diffusers")
    from support import models

    Path("vae.toml").write_text(
        'input.type = "folder"\n[encoders.v]\ntype = "vae"\nresolution = 16\nbatch_size = 1\n'
        '[output.fields]\nmean = "v.mean"\nsize = "v.original_size"\noffset = "v.crop_offset"'
    )
    Path("one").mkdir()
    picture(0, (32, 16)).save("one/a.png")
    keys = sets(encoders__v__model=models.vae(Path("vae")), run__kernels="fused")
    cli("run", "vae.toml", "--input", "one", "--output", "out", "--device", DEVICE, *keys)
    (sample,) = Dataset("out")
    assert receipts(Path("out"))[0]["kernels"] == {"v": "fused"}
    assert (sample["size"].tolist(), sample["offset"].tolist()) == ([16, 32], [0, 8])


def test_a_flux_cache_with_buckets_passes_the_self_check_and_has_the_plain_paths_values(monkeypatch):
    pytest.importorskip("diffusers")
    from benchmarks import caches

    monkeypatch.setattr(verdicts, "_check_in_child", lambda trial, _: self_check.check(trial))
    vae = {"block_out_channels": [4] * 4, "norm_num_groups": 2, "layers_per_block": 1, "latent_channels": 16}
    caches.write_flux(Path("flux"), vae, caches.SMALL_T5, caches.SMALL_CLIP, "cpu")
    job = ["run", "flux", "--input", PHOTOS, "--model", "flux", "--device", DEVICE, "--resolution", 32]
    job += sets(input__captions=PHOTOS / "captions.json", encoders__vae__precision="fp32")
    job += sets(encoders__vae__buckets="[[32,32],[32,48]]")
    for kernels in ("fused", "plain"):
        cli(*job, "--output", kernels, *sets(run__kernels=kernels))
    (receipt,) = receipts(Path("fused"))
    assert receipt["kernels"]["vae"] == "fused" and len(receipt["buckets"]["vae"]) == 2
    for ours, theirs in zip(Dataset("fused"), Dataset("plain"), strict=True):
        for name in ("latent_mean.npy", "latent_std.npy"):
            torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=0)
