"""Outputs that the released commits wrote. tests/data/released/make.py says what each is."""

import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.commands import cli, sets, status
from support.data import GOLDEN, ROOT, data_files, read_tar

import shardencode
from shardencode import sinks
from shardencode.export.hub_card import recipe_text
from shardencode.output import Chain, migration
from shardencode.storage import Location

FIRST, SECOND = "e708754", "d6001d0"
CAPTIONS = ["a cat", "=1+1", "'=quoted", "-5 °C", "@home", "a dog"]
WHOLE = [([number, 0, 7], caption) for number, caption in enumerate(CAPTIONS)]
COYO = {
    f"encoders__{name}__model": f"models/{m}" for name, m in {"f16": "vqgan", "f8": "paella", "clip": "clip"}.items()
}

both = pytest.mark.parametrize("commit", [FIRST, SECOND])


def unpack(archive, *outputs):
    """All but the outputs that are not named."""
    with tarfile.open(ROOT / f"tests/data/{archive}.tar.gz") as packed:
        others = {name.partition("/")[0] for name in packed.getnames() if "/_shardencode" in name} - set(outputs)
        packed.extractall(
            members=[m for m in packed if not outputs or m.name.split("/")[0] not in others], filter="data"
        )
    os.symlink(GOLDEN / "models", "models")


def run(job, output, *more, code=0, **settings):
    return cli("run", job, "--output", output, *sets(run__workers=0, **settings), *more, code=code)


def refusal(job, output, *more, **settings):
    def everything():
        return {path: path.read_bytes() for path in Path(output).rglob("*") if path.is_file()}

    before = everything()
    message = run(job, output, *more, code=2, **settings).err
    assert everything() == before
    return message


def pairs(output):
    return [(sample["colour"].tolist(), sample["txt"]) for sample in shardencode.Dataset(output)]


def manifest(output):
    return json.loads(Path(output, "_shardencode/manifest.json").read_text())


def edit_receipts(output, change):
    for path in Path(output).glob("_shardencode/receipts/*"):
        receipt = json.loads(path.read_text())
        path.write_text(json.dumps(receipt | change(receipt)))


def check_commands(output, count):
    assert (shards := status(output)["shards"])["done"] == shards["total"] == 3
    assert f"{count} samples written" in cli("verify", output, "--deep").out
    cli("export", output, "arrays")
    cli("report", output, "page.html")
    card = recipe_text(Chain(Location(path=output)))
    assert "hunter2" not in Path("page.html").read_text() + card and '"encoders.own.dsn": "(not stored)"' in card


@both
@pytest.mark.parametrize("output", [*sinks.TYPES, "safetensors"])
def test_it_opens_whole(commit, output):
    unpack(f"released/{commit}", output)
    assert pairs(output) == WHOLE
    batches = list(shardencode.Loader(output, batch_size=2))
    assert sorted(pair for b in batches for pair in zip(b["colour"].tolist(), b["txt"], strict=True)) == WHOLE
    check_commands(output, 6)
    assert np.load("arrays/colour.npy").tolist() == [colour for colour, _ in WHOLE]
    assert list(map(json.loads, Path("arrays/txt.jsonl").read_text().splitlines())) == CAPTIONS
    assert "hunter2" not in str(shardencode.Dataset(output).recipe)


def test_a_chain_opens_whole_and_goes_on():
    unpack(f"released/{SECOND}", "webdataset", "chain", "begun-chain")
    assert "Encoded 2 shards" in run("extension.toml", "begun-chain").out
    for output in ("chain", "begun-chain"):
        assert pairs(output) == WHOLE[1:] and [sample["n"] for sample in shardencode.Dataset(output)] == [1, 2, 3, 4, 5]
    assert sorted(n for batch in shardencode.Loader("chain", batch_size=1) for n in batch["n"]) == [1, 2, 3, 4, 5]
    check_commands("chain", 5)


@pytest.mark.slow
def test_an_sdxl_cache_gives_zeros_for_the_empty_prompt_and_goes_on():
    unpack(f"released/{SECOND}", "sdxl")
    names = ["text_states.npy", "text_states_2.npy", "pooled.npy"]
    (batch,) = shardencode.Loader("sdxl", batch_size=6, caption_dropout=1.0)
    for values in (shardencode.Dataset("sdxl").empty_prompt, batch):
        assert [name for name in names if values[name].any()] == []
    assert all(next(iter(shardencode.Dataset("sdxl")))[name].any() for name in names)
    min(Path("sdxl/_shardencode/receipts").iterdir()).unlink()
    models = {f"encoders__{name}__model": "xl" for name in ("vae", "text", "text_2")}
    result = run("sdxl", "sdxl", input__type="webdataset", input__path="tars", encoders__vae__resolution=8, **models)
    assert "Encoded 1 shard" in result.out


@both
@pytest.mark.parametrize("sink", sinks.TYPES)
def test_it_goes_on_and_forgets_the_password(commit, sink):
    unpack(f"released/{commit}", output := f"begun-{sink}")
    before, job = data_files(Path(output)), {"output__type": sink}
    before.pop("README.md", None)
    assert "another encoders.own.dsn" in (text := refusal("job.toml", output, **job, encoders__own__dsn="other"))
    assert "Encoded 1 shard" in run("job.toml", output, **job).out and pairs(output) == WHOLE
    assert before.items() <= data_files(Path(output)).items() and "hunter2" not in f"{text}{manifest(output)}"
    assert manifest(output)["format"] == 3 and manifest(output)["recipe"]["encoders.own.precision"] == "fp32"
    assert "6 samples written" in cli("verify", output, "--deep").out


@pytest.mark.slow
@both
def test_coyo_goes_on_with_the_values_of_a_new_output(commit):
    unpack(f"released/{commit}", "begun-coyo")
    assert "Encoded 1 shard" in run("coyo", "begun-coyo", "--end-shard", 1, input__path="tars", **COYO).out
    run("coyo", "new", "--end-shard", 0, input__path="tars", **COYO)
    old, new = (read_tar(Path(output, "00000.tar")) for output in ("begun-coyo", "new"))
    for key, sample in old.items():
        assert sample.keys() == new[key].keys() and sample.pop("json") == new[key]["json"]
        (states,) = (name for name in sample if "CLIP" in name)  # The codes of these flat pictures are ties.
        assert sample[states].allclose(new[key][states], atol=1e-4)


@both
@pytest.mark.parametrize(
    ("name", "way_on"), [("profiled", "input.apply_icc=false"), ("latin", "input.encoding=cp1252")]
)
def test_a_changed_default_is_refused_with_the_way_on(commit, name, way_on):
    unpack(f"released/{commit}", output := f"begun-{name}")
    job = {"input__path": name}
    assert refusal("job.toml", output, **job).endswith(f"--set {way_on}\n")
    assert "Encoded 2 shards" in run("job.toml", output, "--set", way_on, **job).out
    assert name != "latin" or [caption for _, caption in pairs(output)] == [f"café {n}" for n in range(6)]


@pytest.mark.slow
@both
def test_a_fit_that_kept_the_margin_is_refused(commit):
    unpack(f"released/{commit}", "begun-dino", "begun-dino-crop")
    message = refusal("dino.toml", "begun-dino-crop", encoders__dino__fit="crop")
    assert "short_side = 32, and this run has 28" in message and "leave encoders.dino.fit out" in message
    for output in ("begun-dino", "begun-dino-crop"):
        assert "Encoded 2 shards" in run("dino.toml", output).out


@both
def test_the_precision_that_ran_binds_the_rest(commit):
    """No release has run on a GPU here, so the receipts are edited to say so."""
    unpack(f"released/{commit}", output := "begun-npy")
    job = {"output__type": "npy"}
    edit_receipts(output, lambda receipt: {"precision": {"own": "bf16" if receipt["number"] else "fp32"}})
    assert "To have those encoded again" in refusal("job.toml", output, **job)
    for precision in ("tf32", "bf16"):  # The first is what `auto` comes to on a GPU.
        edit_receipts(output, lambda _, precision=precision: {"precision": {"own": precision}})
        assert refusal("job.toml", output, **job).endswith(f"--set encoders.own.precision={precision}\n")
    assert "Encoded 1 shard" in run("job.toml", output, **job, encoders__own__precision="bf16").out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "difference"),
    [("rivals", "a.png has two captions"), ("splits", "4_test/a.png was of the split test, and not of train")],
)
def test_a_reading_that_is_no_longer_the_default_is_refused(name, difference):
    unpack(f"released/{SECOND}-defaults", output := f"begun-{name}")
    message = refusal("clip.toml", output, input__path=name)
    assert difference in message and "finish it with that release" in message


@pytest.mark.slow
def test_a_vae_without_a_scale_goes_on_with_its_config_and_gains_one():
    unpack(f"released/{SECOND}-defaults", "begun-vae")
    assert "Set encoders.vae.config" in refusal("vae.toml", "begun-vae")
    assert "Encoded 2 shards" in run("vae.toml", "begun-vae", encoders__vae__config="config").out
    assert shardencode.Dataset("begun-vae").encoders["vae"]["scaling_factor"] == 0.25


def test_pictures_that_are_too_many_to_read_again_may_have_had_profiles(monkeypatch):
    monkeypatch.setattr("shardencode.planning.older.values._MOST_BYTES", 1)
    unpack(f"released/{FIRST}", "begun-webdataset")
    assert refusal("job.toml", "begun-webdataset").endswith("--set input.apply_icc=false\n")


def test_arrays_under_the_name_of_safetensors_are_refused():
    unpack(f"released/{FIRST}", "safetensors")
    named = 'output.fields."colour.safetensors"=own.features'
    assert "stored as an .npy file" in refusal("job.toml", "safetensors", "--set", named)


@pytest.mark.parametrize(
    ("case", "difference"),
    [
        ("folder", "of the split train, and not of test"),
        ("csv", "list of captions in a cell"),
        ("headers", "1.0.0 read it otherwise"),
        ("tars", "of the split part, and not of test"),
        ("parquet", "of the split part, and not of test"),
        ("numbers", "had 2 samples, and not 0"),
    ],
)
def test_an_input_that_the_first_release_misread_is_refused(case, difference, monkeypatch):
    unpack("format-1/layouts")
    monkeypatch.chdir(case)
    assert difference in refusal("job.toml", "out")


@pytest.mark.parametrize(
    ("config", "output", "difference"),
    [
        ({"model_type": "clip_text_model"}, "pooled", None),
        ({"model_type": "t5", "is_encoder_decoder": True}, "states", None),
        ({"model_type": "bert"}, "pooled", None),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "pooled", None),
        ({"model_type": "llama", "architectures": ["LlamaModel"]}, "states", None),
        ({"model_type": "llama", "architectures": ["LlamaModel"]}, "pooled", "pooling"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "states", "decoder"),
        ({"model_type": "siglip2"}, "states", "upper case"),
    ],
)
def test_text_models_that_the_first_release_got_wrong(config, output, difference):
    stored = manifest(ROOT / "tests/data/format-1/tars-output")
    stored["fields"][1]["value"] = f"clip.{output}"
    found = list(migration.other_values(stored, {"clip": {"model": config, "tokenizer": {}}}))
    assert [difference in each for each in found] == ([True] if difference else [])
