"""The weights of a user's encoder are part of the recipe."""

import shutil
from pathlib import Path

import pytest
from support.commands import cli, sets

ENCODER = """
import pathlib, numpy, shardencode

class Mine(shardencode.Encoder):
    {key}: {hint}

    def prepare(self, sample):
        return numpy.zeros(1)

    def encode(self, batch):
        return batch
"""


@pytest.fixture
def run(source):
    def run(key, hint, value, shard, code=0):
        Path("mine.py").write_text(ENCODER.format(key=key, hint=hint))
        Path("job.toml").write_text('encoders.e.type = "mine.py:Mine"\nrun.workers = 0')
        more = [*sets(**{f"encoders__e__{key}": value}), "--start-shard", shard, "--end-shard", shard]
        return cli("run", "job.toml", "--input", source, "--output", "out", *more, code=code)

    return run


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("key", "hint", "value"),
    [
        ("weights", "pathlib.Path", "{}/part/w.pt"),
        ("weights", "str | pathlib.Path", "{}"),
        ("weights", "list[pathlib.Path]", '["{}/part/w.pt"]'),
        ("model", "str", "{}"),
    ],
)
def test_changed_files_are_refused_and_moved_ones_are_not(run, key, hint, value):
    write("here/part/w.pt", "one")
    run(key, hint, value.format("here"), 0)
    shutil.copytree("here", "there")
    write("here/part/w.pt", "two")
    assert f"other content in encoders.e.{key}" in run(key, hint, value.format("here"), 1, code=2).err
    write("there/.cache/lock", "")
    assert "Encoded 1 shard" in run(key, hint, value.format("there"), 1).out
    assert f"encoders.e.{key}" in run(key, hint, value.format("nowhere"), 2, code=2).err


def test_files_that_come_after_the_first_run_are_hashed_by_the_next(run):
    run("weights", "pathlib.Path", "w.pt", 0)
    write("w.pt", "one")
    run("weights", "pathlib.Path", "w.pt", 1)
    write("w.pt", "two")
    run("weights", "pathlib.Path", "w.pt", 2, code=2)


def test_a_model_from_the_hub_is_known_by_the_weights_in_the_cache(run, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "cache")
    for shard, (weights, code) in enumerate([("one", 0), ("one", 0), ("two", 2)]):
        write("cache/models--owner--name/refs/main", f"commit{shard}")
        write(f"cache/models--owner--name/snapshots/commit{shard}/model.safetensors", weights)
        write(f"cache/models--owner--name/snapshots/commit{shard}/README.md", f"edit {shard}")
        result = run("model", "str", "owner/name", shard, code)
    assert "other weights" in result.err and "model.safetensors" in result.err
