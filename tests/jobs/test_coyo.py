import importlib.metadata
import io
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from support.commands import cli, sets, status
from support.data import (
    GOLDEN,
    GOLDEN_MODELS,
    MODELS,
    PHOTOS,
    ROOT,
    data_files,
    members,
    probe,
    read_tar,
    receipts,
    write_shards,
    write_tar,
)

from benchmarks import plain
from benchmarks.plain import CLIP, F8, F16
from shardencode.demo.untrained import write_vq
from shardencode.encoders.vq import VqSettings
from shardencode.networks.paella import Paella
from shardencode.networks.vqgan import Vqgan
from shardencode.sinks.members import serialise

EXPECTED = GOLDEN / "expected/00000.tar"


def coyo(output, *more, source=GOLDEN / "input", code=0):
    return cli("run", "coyo", "--input", source, "--output", output, *MODELS, *more, code=code)


def assert_golden(actual, expected):
    actual, expected = read_tar(actual), read_tar(expected)
    assert [(key, sorted(fields)) for key, fields in actual.items()] == [(k, sorted(f)) for k, f in expected.items()]
    assert [sample["json"] for sample in actual.values()] == [sample["json"] for sample in expected.values()]
    for name in (F16, F8, CLIP):
        ours, theirs = (torch.stack([sample[name] for sample in tar.values()]) for tar in (actual, expected))
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours - theirs).abs().max() < 1e-4 if name == CLIP else (ours == theirs).float().mean() >= 0.99


@pytest.mark.parametrize("settings", [[], sets(run__resize_on_device=True), sets(run__workers=0, run__batch_size=3)])
def test_gives_the_scripts_output(out, settings):
    coyo(out, "--device", "cpu", *settings)
    assert_golden(out / "00000.tar", EXPECTED)


def test_gives_the_scripts_output_with_attention(out):
    coyo(out, "--device", "cpu", *sets(encoders__f16__model=GOLDEN / "attention/vqgan"))
    assert_golden(out / "00000.tar", GOLDEN / "attention/expected/00000.tar")


def test_the_plain_baseline_gives_the_scripts_output(out):
    models = GOLDEN_MODELS | {"f16": GOLDEN / "attention/vqgan"}
    plain.encode_shards([GOLDEN / "input/00000.tar"], out, plain.real_models(models, "cpu"), 8)
    assert_golden(out / "00000.tar", GOLDEN / "attention/expected/00000.tar")


VQGAN = {"_class_name": "VQGANModel", "hidden_channels": 32, "num_embeddings": 64, "z_channels": 8}
PAELLA = {"_class_name": "PaellaVQModel", "codebook_size": 64}


@pytest.mark.parametrize(
    "config",
    [
        VQGAN | {"channel_mult": [2, 1, 3], "num_res_blocks": 1, "resolution": 32, "resample_with_conv": False},
        VQGAN | {"channel_mult": [1, 2], "num_res_blocks": 3, "resolution": 64, "attn_resolutions": [32]},
        VQGAN | {"channel_mult": [4, 4], "num_res_blocks": 2, "attn_resolutions": [], "no_attn_mid_block": True},
        PAELLA | {"levels": 2, "c_hidden": 48, "c_latent": 6},
        PAELLA | {"levels": 1, "c_hidden": 16},
    ],
)
def test_other_configs_match_the_plain_implementation(tmp_path, out, config):
    model = write_vq(tmp_path / "model", config)
    coyo(out, "--device", "cpu", "--resolution", 48, *sets(encoders__f16__model=model))
    photo = plain.preprocess(Image.open(PHOTOS / "cat.jpg"), 48)
    expected = plain.Quantiser(model)(photo[None])[0]
    assert len(expected.unique()) > 3
    assert (read_tar(out / "00000.tar")["000000002"][F16] == expected).float().mean() >= 0.99


@pytest.mark.parametrize(("name", "network"), [("vqgan", Vqgan), ("paella", Paella)])
def test_the_published_tensors_are_the_ones_that_load(name, network):
    with torch.device("meta"):
        tensors = network(json.loads((ROOT / f"benchmarks/configs/{name}.config.json").read_text())).state_dict()
    listed = dict(line.split("\t") for line in (GOLDEN / f"full-size/{name}.tensors.tsv").read_text().splitlines())
    assert {name: "x".join(map(str, tensor.shape)) for name, tensor in tensors.items()} == listed


def test_a_clip_checkpoint_in_the_older_published_form_loads(tmp_path, out):
    from safetensors.torch import load_file

    model = shutil.copytree(GOLDEN_MODELS["clip"], tmp_path / "model")
    weights = {
        f"text_model.{k.removeprefix('text_model.')}": v for k, v in load_file(model / "model.safetensors").items()
    }
    torch.save(weights | {"text_model.embeddings.position_ids": torch.arange(77)[None]}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"eos_token_id": 2})
    )
    coyo(out, "--device", "cpu", *sets(encoders__clip__model=model))
    assert_golden(out / "00000.tar", EXPECTED)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("quant_conv.bias"), "lacks the tensors quant_conv.bias"),
        (lambda weights: weights.update({"quant_conv.bias": torch.zeros(3)}), "quant_conv.bias as (3,)"),
        (lambda weights: weights.update(extra=RunsCode()), "pickled objects"),
    ],
)
def test_a_wrong_checkpoint_is_named(tmp_path, out, change, message):
    model = shutil.copytree(GOLDEN_MODELS["f16"], tmp_path / "model")
    weights = torch.load(model / "pytorch_model.bin")
    change(weights)
    torch.save(weights, model / "pytorch_model.bin")
    result = coyo(out, *sets(encoders__f16__model=model), code=None)
    assert result.code and message in result.err and str(model) in result.err
    assert not data_files(out) and not os.path.exists("ran")


def test_running_again_loads_no_model_and_another_recipe_is_refused(tmp_path, source, out, monkeypatch):
    coyo(out, "--resolution", 32, source=source)
    written = {path: path.stat().st_mtime_ns for path in out.glob("*.tar")}
    monkeypatch.setattr(VqSettings, "load", lambda *_: pytest.fail("a model was loaded"))
    moved = shutil.copytree(GOLDEN_MODELS["f8"], tmp_path / "moved")
    again = coyo(out, "--resolution", 32, "--batch-size", 7, *sets(encoders__f8__model=moved), source=source)
    assert "Nothing to encode" in again.out

    refused = coyo(out, "--resolution", 64, source=source, code=2).err
    assert "encoders.f16.resolution = 32, and this run has 64" in refused
    other = sets(encoders__f16__model=GOLDEN / "attention/vqgan")
    assert "encoders.f16.model" in coyo(out, "--resolution", 32, *other, source=source, code=2).err
    assert (
        "input.fast_decode" in coyo(out, "--resolution", 32, *sets(input__fast_decode=True), source=source, code=2).err
    )
    assert written == {path: path.stat().st_mtime_ns for path in out.glob("*.tar")}


def test_the_scripts_command_line_is_a_dry_run_with_a_price(tmp_path):
    source = write_shards(tmp_path / "in", shards=10, each=4)
    line = "--dataset coyo --start_shard 3 --end_shard 7 --batch_size 160 --resolution 32 --num_writing_threads 40"
    result = cli("run", *line.split(), "--skip_upload", "--input", source, *MODELS)
    assert "5 shards" in result.out and "20 samples" in result.out and "about 40 in 10 shards" in result.out
    for words in ("GPU-hours", "on 8 nodes (64 ranks)", CLIP, "limit", "Not measured: uploading", "dtype=float16"):
        assert words in result.out
    assert os.listdir() == ["in"]


def test_the_dry_runs_size_is_the_real_size(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=4, each=60)
    arguments = ["coyo", "--input", source, "--resolution", 16, *MODELS]
    price = cli("launch", *arguments, "--skip-upload", *sets(run__sample_limit=30)).out
    cli("run", *arguments, "--output", out)
    estimate = float(price.partition("  output")[2].split()[0]) * 1e6
    assert "30 samples" in price and estimate == pytest.approx(sum(map(len, data_files(out).values())), rel=0.1)
    assert "--skip-upload" in cli("run", *arguments, "--output", out, *sets(run__sample_limit=3), code=2).err


def test_compact_storage_holds_the_real_rows(out):
    compact = sets(encoders__clip__trim=True, encoders__clip__dtype="float16", encoders__f8__dtype="int16")
    coyo(out, "--device", "cpu", *compact)
    for ours, theirs in zip(read_tar(out / "00000.tar").values(), read_tar(EXPECTED).values(), strict=True):
        assert ours["json"] == theirs["json"] and (ours[CLIP].dtype, ours[F8].dtype) == (torch.float16, torch.int16)
        real_rows = theirs[CLIP][: theirs["json"]["attention_mask_length"]]
        torch.testing.assert_close(ours[CLIP].float(), real_rows, atol=3e-3, rtol=0)
        assert (ours[F8] == theirs[F8]).float().mean() > 0.98


def test_fast_decoding_gives_close_values(out):
    coyo(out, "--device", "cpu", *sets(input__fast_decode=True))
    ours, theirs = (torch.cat([s[F8] for s in read_tar(tar).values()]) for tar in (out / "00000.tar", EXPECTED))
    assert 0.85 < (ours == theirs).float().mean() < 1


@pytest.mark.parametrize("server", ["bucket", "seaweed_bucket"])
def test_s3_to_s3_with_a_multipart_upload(request, tmp_path, server):
    bucket = request.getfixturevalue(server)
    source = write_shards(tmp_path / "in", shards=1, each=400)
    coyo(f"{bucket.url}/out", "--resolution", 16, *sets(output__part_mb=5), source=bucket.upload(source))
    assert bucket.client.head_object(Bucket=bucket.name, Key="out/00000.tar")["ETag"].endswith('-2"')
    (tmp_path / "copy.tar").write_bytes(bucket.data_files()["00000.tar"])
    samples = list(webdataset.WebDataset(str(tmp_path / "copy.tar"), shardshuffle=False).decode())
    assert [sample["json"]["n"] for sample in samples] == list(range(400))
    assert samples[-1][CLIP.lower()].shape == (77, 32)
    cli("verify", f"{bucket.url}/out", "--deep")


def test_gives_the_scripts_output_from_s3_to_s3(bucket):
    coyo(f"{bucket.url}/golden", "--device", "cpu", source=bucket.upload(GOLDEN / "input", "photos"))
    assert_golden(bucket.data_files("golden")["00000.tar"], EXPECTED)
    assert status(f"{bucket.url}/golden")["samples"]["written"] == 8


def test_the_fused_path_is_refused_where_it_cannot_run(source, out):
    fused = sets(run__kernels="fused")
    assert "it needs an NVIDIA GPU" in coyo(out, "--device", "cpu", *fused, source=source, code=1).err
    assert "this job has none" in cli("run", *probe(source, "other", *fused), code=2).err


def test_a_receipt_accounts_for_the_shard(source, out):
    coyo(out, "--resolution", 16, "--start-shard", 1, "--device", "cpu", source=source)
    (receipt,) = receipts(out)
    assert (receipt["shard"], receipt["read"], receipt["written"], receipt["skipped"]) == ("00001", 5, 5, [])
    assert receipt["files"][0]["size"] == (out / "00001.tar").stat().st_size
    assert receipt["input"]["size"] == (source / "00001.tar").stat().st_size
    assert receipt["kernels"] == {"f16": "plain", "f8": "plain", "clip": "plain"}
    assert receipt["versions"]["torch"] == importlib.metadata.version("torch")


@pytest.mark.parametrize("dtype", ["float16", "float32", "int16", "uint16", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (7, 3)])
def test_a_pth_member_is_a_sound_torch_file(dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)
    data = serialise(array, "pth")
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    np.testing.assert_array_equal(torch.load(io.BytesIO(data), weights_only=True).numpy(), array, strict=True)


def test_a_tar_has_the_bytes_that_webdataset_would_write(tmp_path, out):
    keys = ["a", "n" * 83, "n" * 84, "été", "dir/b"]
    write_tar(tmp_path / "0.tar", [member for number, key in enumerate(keys) for member in members(key, number)])
    cli("run", *probe(tmp_path / "0.tar", out))
    with webdataset.TarWriter(theirs := io.BytesIO(), mtime=0, format="PAX_FORMAT") as writer:
        for key, sample in read_tar(out / "0.tar").items():
            writer.write({"__key__": key, **sample})
    assert (out / "0.tar").read_bytes() == theirs.getvalue() and list(read_tar(out / "0.tar")) == keys
