"""An editing set, in each layout that people keep one in."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import models
from support.commands import cli, sets, status
from support.layouts import BLUE, GREEN, RED, TABLES, as_base64, flat, photo, skipped, tar_of, write

import shardencode
from shardencode.storage.local import LocalStore

ENCODER = """
import shardencode, numpy as np

class Colour(shardencode.Encoder):
    reads, outputs = ("image",), ("colour",)

    def prepare(self, sample):
        return np.array(sample.image.getpixel((0, 0)))

    def encode(self, batch):
        return {"colour": batch}
"""
JOB = """
run.workers = 0
encoders.before = {type = "colour.py:Colour", image = "source"}
encoders.after = {type = "colour.py:Colour"}
output.fields = {before = "before.colour", after = "after.colour", txt = "input.text"}
"""
PAIRS = {"a": (RED, GREEN, "greener"), "b": (GREEN, BLUE, "bluer")}
TARGET = {"encoders__after__image": "target"}


def run(kind, path, code=0, **settings):
    write({"colour.py": ENCODER, "job.toml": JOB}, ".")
    return cli("run", "job.toml", "--input", path, "--output", "out", *sets(input__type=kind, **settings), code=code)


def pairs(**options):
    samples = shardencode.Dataset("out", **options)
    return [(tuple(s["before"].tolist()), tuple(s["after"].tolist()), s["txt"]) for s in samples]


def write_folders(folder="in"):
    for name, (before, after, text) in PAIRS.items():
        files = {f"control/{name}.bmp": flat(before, "BMP"), f"target/{name}.png": flat(after)}
        write(files | {f"captions/{name}.txt": text, f"control/{name}.txt": "not read"}, folder)


FOLDERS = {"input__folders__source": "control", "input__folders__txt": "captions"}


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        ("in/target", {}),
        ("in/target", {"input__folders__source": "../control", "input__folders__txt": "in/captions/"}),
        ("in", {}),
        ("in", {"input__folders__target": "target"} | TARGET),
        ("in", {"input__folders__target": "target", "input__image": "target"}),
    ],
)
def test_sibling_folders(path, settings):
    write_folders()
    write({"control/lone.png": flat(RED), "target/single.png": flat(RED), "captions/single.txt": "text"})
    run("folder", path, **FOLDERS | settings)
    assert pairs() == list(PAIRS.values())
    reasons = {Path(key).stem: reason for key, reason in skipped().items()}
    assert reasons.keys() == {"lone", "single"} and all("missing image" in reason for reason in reasons.values())


def test_a_half_that_is_added_or_edited_is_encoded_and_splits_have_their_own_folders():
    write_folders("in/train")
    write({"target/a.png": flat(RED), "captions/a.txt": "held out"}, "in/test")
    run("folder", "in", **FOLDERS)
    assert skipped() == {"test/target/a.png": "missing image source: control has no file for test/target/a.png"}
    write({"test/control/a.png": flat(BLUE), "train/control/a.bmp": flat(BLUE, "BMP")})
    run("folder", "in", **FOLDERS)
    assert (pairs(split="test"), pairs(split="train")[0]) == ([(BLUE, RED, "held out")], (BLUE, GREEN, "greener"))


def test_sibling_folders_in_a_bucket(bucket):
    write_folders()
    run("folder", f"{bucket.upload(Path('in'), 'set')}/target", **FOLDERS)
    assert pairs() == list(PAIRS.values()) and status("out")["shards"]["done"] == 1


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({}, {}, 'input.folders = { source = "control" }'),
        ({}, {"input__folders__source": "contrl"}, "input.folders.source names contrl, and no such folder"),
        ({"masks/a.png": flat(RED)}, FOLDERS, "fits both masks/a.png and target/a.png"),
    ],
)
def test_folders_that_do_not_pair_are_refused(files, settings, message):
    write_folders()
    write(files)
    assert message in run("folder", "in", code=2, **settings).err


@pytest.mark.parametrize(
    ("kind", "form", "cells"),
    [
        ("manifest", "jsonl", "paths"),
        ("manifest", "jsonl", "base64"),
        ("csv", "csv", "paths"),
        ("parquet", "parquet", "paths"),
        ("parquet", "parquet", "bytes"),
        ("parquet", "parquet", "objects"),
        ("folder", "csv", "paths"),
    ],
)
def test_two_columns(kind, form, cells):
    def cell(colour):
        write({(name := f"{colour[0]}-{colour[1]}.png"): (data := flat(colour))})
        return {"paths": name, "base64": as_base64(data), "bytes": data, "objects": {"bytes": data}}[cells]

    ending, name = ("_file_name", f"metadata.{form}") if kind == "folder" else ("", f"set.{form}")
    rows = [(cell(before), cell(after), text) for before, after, text in PAIRS.values()]
    rows.append(("gone.png" if cells == "paths" else None, cell(BLUE), "half"))
    write({name: TABLES[form]([{f"source{ending}": a, f"target{ending}": b, "text": text} for a, b, text in rows])})
    run(kind, "in" if kind == "folder" else f"in/{name}", **TARGET)
    assert sorted(pairs()) == sorted(PAIRS.values())
    assert ["missing image" in reason for reason in skipped().values()] == [True]
    assert not status("out")["samples"].get("filtered")


def test_a_column_named_image_is_not_taken_for_the_one_that_input_names():
    write({"r.png": flat(RED), "g.png": flat(GREEN), "set.csv": "image,edited,text\nr.png,g.png,greener\n"})
    run("csv", "in/set.csv", input__image="edited", encoders__before__image="image")
    assert pairs() == [PAIRS["a"]]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["{}.source.png", "{}.target.png", "{}.txt"], TARGET),
        (["{}.source.png", "{}.target.png", "{}.txt"], {"input__image": "target.png"}),
        (["{}.source.png", "{}.png", "{}.txt"], {}),
        (["{}/source.png", "{}/target.png", "{}/prompt.txt"], TARGET),
    ],
)
def test_tars(names, settings):
    files = {}
    for key, (before, after, text) in (PAIRS | dict.fromkeys("cd", PAIRS["a"])).items():
        files |= zip((name.format(key) for name in names), (flat(before), flat(after), text), strict=True)
    del files[names[0].format("c")], files[names[1].format("d")]
    write({"0.tar": tar_of(files)})
    run("webdataset", "in", **settings)
    assert pairs() == list(PAIRS.values())
    assert {key: "missing image" in reason for key, reason in skipped().items()} == {"c": True, "d": True}


@pytest.mark.slow
def test_two_vaes_give_both_latents_from_each_layout_and_loader_batches_them(tmp_path):
    import torch
    from diffusers import AutoencoderKL

    rows = [{"source": photo(n), "target": photo(n + 2)} for n in range(2)]
    write({f"{name}/{n}.png": data for n, row in enumerate(rows) for name, data in row.items()})
    members = {f"{n}.{name}.png": data for n, row in enumerate(rows) for name, data in row.items()}
    write({"set.parquet": TABLES["parquet"](rows), "set.tar": tar_of(members)}, "packed")
    model = models.vae(tmp_path / "vae")
    vae = f'type = "vae", model = "{model}", resolution = 48, dtype = "float32"'
    Path("job.toml").write_text(f'run.workers = 0\n[encoders]\nbefore = {{{vae}, image = "source"}}\nafter = {{{vae}}}')
    pixels = torch.tensor(np.stack([Image.open(io.BytesIO(data)) for row in rows for data in row.values()]))
    with torch.no_grad():
        encoded = AutoencoderKL.from_pretrained(model).encode(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
    expected = encoded.latent_dist.mean.unflatten(0, (2, 2))
    layouts = {"folder": {"input__folders__source": "source"}, "parquet": TARGET, "webdataset": TARGET}
    for kind, settings in layouts.items():
        path = "in/target" if kind == "folder" else "packed"
        cli("run", "job.toml", "--input", path, "--output", kind, *sets(input__type=kind, **settings))
        [batch] = shardencode.Loader(kind, batch_size=2)
        got = torch.stack([batch["before.mean"], batch["after.mean"]], 1)[np.argsort(batch["__key__"])]
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["folder", "parquet"])
def test_a_job_that_reads_only_captions_fetches_no_picture(kind, monkeypatch):
    fetched, read_range, picture = [], LocalStore.read_range, flat(RED) + bytes(1 << 20)
    rows = [{"key": "a", "image": picture, "text": "red"}]
    write({"a.png": picture, "a.txt": "red", "a.parquet": TABLES["parquet"](rows, compression="none")})
    Path("job.toml").write_text(f'input.type = {json.dumps(kind)}\nrun.workers = 0\noutput.fields.txt = "input.text"')
    monkeypatch.setattr(LocalStore, "read_range", lambda *all: fetched.append(all[3] - all[2]) or read_range(*all))
    cli("run", "job.toml", "--input", "in", "--output", "out")
    assert [sample["txt"] for sample in shardencode.Dataset("out")] == ["red"] and 0 < sum(fetched) < len(picture) / 4
