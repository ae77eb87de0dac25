import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support import models, videos
from support.commands import cli, sets
from support.data import PHOTOS, flat_png, members, probe, write_tar

import shardencode
from shardencode.curate import search
from shardencode.curate.vectors import usual_threshold

UNIQUE = '[filters.unique]\nfield = "duplicate_of"\ninclude = ""\n[output]\nextends = "out"'


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def crowded(count, originals, noise, seed=0):
    random = np.random.default_rng(seed)
    which = random.integers(originals, size=count)
    return unit(unit(random.normal(size=(originals, 32)))[which] + noise * unit(random.normal(size=(count, 32)))), which


def found(vectors, threshold):
    done = search.Search(vectors.astype(np.float32), threshold, torch.device("cpu")).run()
    return np.where(done.is_duplicate, done.nearest, -1), done.similarity


@pytest.mark.parametrize("is_held", [True, False])
def test_a_small_search_is_that_of_a_plain_loop(monkeypatch, is_held):
    if not is_held:
        monkeypatch.setattr(search, "_TILE", 50)
        monkeypatch.setattr(search, "_HELD_BYTES", 0)
    vectors, kept, expected = crowded(900, 120, 0.33)[0], [0], [-1]
    for row in range(1, len(vectors)):
        cosines = vectors[kept] @ vectors[row]
        expected.append(kept[cosines.argmax()] if round(cosines.max(), 4) >= 0.9 else -1)
        kept += [row] * (expected[-1] < 0)
    assert 150 < len(kept) < 600
    assert found(vectors, 0.9)[0].tolist() == expected


def test_clusters_find_the_groups_and_repeat_themselves(monkeypatch):
    monkeypatch.setattr(search, "EXACT_UP_TO", 100)
    vectors, which = crowded(3000, 1000, 0.1)
    vectors[::3], which[::3] = vectors[0], which[0]
    firsts = [which.tolist().index(each) for each in which]
    assert found(vectors, 0.95)[0].tolist() == [first if first < row else -1 for row, first in enumerate(firsts)]

    vectors = crowded(3000, 40, 0.36)[0]  # Near the threshold, where groups meet in several clusters.
    leaders, similarity = found(vectors, 0.9)
    rows = np.flatnonzero(leaders >= 0)
    assert len(rows) > 1000 and (leaders[leaders[rows]] == -1).all() and (leaders[rows] < rows).all()
    np.testing.assert_allclose(similarity[rows], (vectors[rows] * vectors[leaders[rows]]).sum(1), atol=1e-5)
    assert similarity[rows].min() > 0.8999
    assert (found(vectors, 0.9)[0] == leaders).all()


def test_the_usual_threshold_follows_how_alike_unrelated_samples_are():
    apart = unit(np.random.default_rng(0).normal(size=(500, 512)))
    assert [usual_threshold(unit(apart + shared * apart[0])) for shared in (0, 1, 100)] == [0.85, 0.92, 0.98]


def encode(files, **fields):
    Path("in").mkdir()
    for name, rows in files.items():
        pq.write_table(pa.table({"key": list(rows), "v": list(rows.values())}), f"in/{name}.parquet")
    fields = dict.fromkeys(fields or ["v"], '{value = "input.v", dtype = "float32"}')
    stored = "".join(f"{name} = {value}\n" for name, value in fields.items())
    Path("job.toml").write_text(
        f'input = {{type = "parquet", key = "key"}}\nrun.workers = 0\n[output.fields]\n{stored}'
    )
    cli("run", "job.toml", "--input", "in", "--output", "out")


def unique_keys(table):
    Path("unique.toml").write_text(UNIQUE)
    cli("run", "unique.toml", "--output", output := f"unique-{Path(table).suffix}", *sets(input__join=table))
    return [sample["__key__"] for sample in shardencode.Dataset(output)]


def test_the_table_joins_back_in_every_format_and_a_test_set_keeps_its_samples(bucket):
    first = {"=1+1": [1.0, 0, 0], "007": [0, 2.0, 0], 'a,"b"\n': [3.0, 0.1, 0], "leak": [0, 0, 1.0], "zero": [0.0] * 3}
    second = {"7": [0, 1.0, 0], "007": [-1.0, 0, 0], "-x": [0, -1.0, 0], "zero": [0.0] * 3}
    encode({"train-0": first, "train-1": second, "test-0": {"t": [0, 0, 5.0]}})
    for table in ("t.csv", "t.tsv", "t.jsonl", "t.parquet", f"{bucket.url}/t.csv"):
        assert "3 of 10 samples are duplicates, in 3 groups" in cli("dedup", "out", table, "--threshold", 0.99).out
        assert sorted(unique_keys(table)) == ["-x", "007", "007", "=1+1", "t", "zero", "zero"]
    rows = pd.read_parquet("t.parquet").query("duplicate_of != ''").values.tolist()
    assert rows == [
        ['a,"b"\n', "train-0", "train-0/=1+1", 0.9994],
        ["leak", "train-0", "test-0/t", 1.0],
        ["7", "train-1", "train-0/007", 1.0],
    ]
    assert "\n'=1+1,train-0,," in Path("t.csv").read_text()


@pytest.mark.parametrize("kind", ["folder", "webdataset"])
def test_the_keys_of_an_export_join_back(kind):
    Path("pics/sub").mkdir(parents=True)
    for number, name in enumerate(["cat", "sub/cat", "dog"] if kind == "folder" else []):
        Path(f"pics/{name}.png").write_bytes(flat_png(number))
        Path(f"pics/{name}.txt").write_text("a")
    for number in range(3 if kind == "webdataset" else 0):
        write_tar(Path(f"pics/{number}.tar"), members("same", number))
    cli("run", *probe("pics", "out", input__type=kind, run__workers=0))
    cli("export", "out", "arrays")
    index, colours = json.loads(Path("arrays/index.json").read_text()), np.load("arrays/probe.colour.npy")
    assert ("pics/cat.png" if kind == "folder" else "0/same") in index
    pd.DataFrame(
        {"key": list(index), "duplicate_of": ["x" * int(colours[row, 0] == 1) for row in index.values()]}
    ).to_csv("t.csv")
    unique_keys("t.csv")
    assert [int(sample["probe.colour"][0]) for sample in shardencode.Dataset("unique-.csv")] == [0, 2]


def test_clips_are_compared_and_dropped_one_by_one(tmp_path):
    Path("in").mkdir()
    for name, seconds in (("a", 0.1), ("b", 0.2)):
        shutil.copy(videos.video("v.mkv", seconds, options="-c:v ffv1"), f"in/{name}.mkv")
    Path("job.toml").write_text('input = {type = "folder", frames = 3, clips = "all"}\nencoders.e.type = "image"')
    cli(
        "run",
        "job.toml",
        "--input",
        "in",
        "--output",
        "out",
        *sets(encoders__e__model=models.vit(tmp_path / "vit"), run__workers=0),
    )
    cli("dedup", "out", "t.csv", "--threshold", 1)
    assert unique_keys("t.csv") == ["a.mkv", "b.mkv#2"]


@pytest.mark.hub
def test_dinov2_groups_the_copies_of_photographs_and_nothing_else():
    Path("in").mkdir()
    for path in PHOTOS.glob("*.jpg"):
        image = Image.open(path)
        image.save(f"in/{path.stem}.whole.jpg", quality=95)
        image.save(f"in/{path.stem}.recompressed.jpg", quality=30)
        image.reduce(2).save(f"in/{path.stem}.halved.jpg")
        image.crop([round(side * share) for share in (0.1, 0.9) for side in image.size]).save(
            f"in/{path.stem}.cropped.jpg"
        )
    Path("job.toml").write_text('input.type = "folder"\nencoders.e = {type = "image", model = "facebook/dinov2-small"}')
    cli("run", "job.toml", "--input", "in", "--output", "out", *sets(run__workers=0))
    assert "18 of 24 samples are duplicates, in 6 groups" in cli("dedup", "out", "t.csv").out
    rows = pd.read_csv("t.csv").dropna()
    assert (rows.key.str.partition(".")[0] == rows.duplicate_of.str.partition(".")[0]).all()


def test_mistakes_are_named_and_no_other_file_is_replaced():
    encode({"0": {"a": [1.0, 0], "b": [0, 1.0]}}, one=1, two=2)
    Path("mine.csv").write_text("key,caption\n")
    for arguments, words in {
        (): "needs a table",
        ("t.xlsx",): "End its name in one of .csv",
        ("mine.csv",): "dedup did not write it",
        ("t.csv",): "Choose one, as in --field one",
        ("t.csv", "--field", "tow"): "Did you mean two?",
        ("t.csv", "--threshold", 95): "between 0 and 1",
    }.items():
        assert words in cli("dedup", "out", *arguments, code=2).err
    assert Path("mine.csv").read_text() == "key,caption\n" and not Path("t.csv").exists()
    for _ in range(2):
        assert "0 of 2 samples" in cli("dedup", "out", "t.csv", "--field", "two").out
