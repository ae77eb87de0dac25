import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import cli, sets, status
from support.data import data_files, flat_png
from support.outputs import flip

import shardencode
from shardencode.storage.local import LocalStore

SCORER = """
import numpy, shardencode

class Scorer(shardencode.Encoder):
    outputs = ("score",)

    def prepare(self, sample):
        return numpy.array(len(sample.text), "float32")

    def encode(self, batch):
        return batch
"""
SCORES = [[5, 1, 9, 3], [2, 2, 8, 2], [7, 6, 4, 10]]


def write_shard(number, scores, **more):
    keys = [f"{number}-{row}" for row in range(len(scores))]
    Path("in").mkdir(exist_ok=True)
    pq.write_table(pa.table({"key": keys, "txt": ["x" * n for n in scores], **more}), f"in/{number}.parquet")


def score(*more, kind="parquet", **settings):
    Path("scorer.py").write_text(SCORER)
    Path("score.toml").write_text('encoders.e.type = "scorer.py:Scorer"\nrun.workers = 0')
    keys = {"input__key": "key"} if kind == "parquet" else {}
    cli("run", "score.toml", "--input", "in", "--output", "scored", *sets(input__type=kind, **keys, **settings), *more)


@pytest.fixture
def scored():
    for number, scores in enumerate(SCORES):
        write_shard(number, scores)
    score()


def selection(output="kept", base="scored", field="e.score", join=None, **conditions):
    Path("empty.toml").write_text("")
    keys = {f"filters__good__{key}": value for key, value in {"field": field, **conditions}.items()}
    return [
        "empty.toml",
        "--output",
        output,
        *sets(output__extends=base, **keys, **({"input__join": join} if join else {})),
    ]


def scores_in(output, **more):
    return [int(sample["e.score"]) for sample in shardencode.Dataset(output, **more)]


def test_a_selection_needs_no_input_copies_nothing_and_suits_every_reader(scored):
    shutil.move("in", "away")
    assert "3 samples written, 0 skipped, 9 filtered" in cli("run", *selection(top=0.25)).out
    assert data_files(Path("kept")) == {}
    assert scores_in("kept") == scores_in("kept", allow_unfinished=True) == [9, 8, 10]
    assert sorted(next(iter(shardencode.Loader("kept", 3)))["e.score"].tolist()) == [8, 9, 10]
    state = status("kept")
    assert (state["shards"]["done"], state["samples"]["filtered_by_name"], state["input"]["gone"]) == (
        3,
        {"good": 9},
        0,
    )
    assert "0\t0-1\tgood" in cli("status", "kept", "--filtered").out
    assert cli("verify", "kept", "--deep").out.count("3 of 3 shards sound") == 2
    cli("export", "kept", "arrays")
    assert np.load("arrays/e.score.npy").tolist() == [9, 8, 10]
    assert list(json.loads(Path("arrays/index.json").read_text())) == ["0-2", "1-2", "2-3"]
    cli("report", "kept")
    assert "Nothing to encode" in cli("run", *selection(top=0.25)).out

    cli("run", *selection("fewer", "kept", max=9))
    shutil.move("away", "in")
    Path("more.toml").write_text('encoders.again.type = "scorer.py:Scorer"\noutput.extends = "fewer"\nrun.workers = 0')
    assert "2 samples written, 0 skipped," in cli("run", "more.toml", "--output", "more").out
    assert [(int(s["e.score"]), int(s["again.score"])) for s in shardencode.Dataset("more")] == [(9, 9), (8, 8)]


def test_a_selection_imports_no_torch(scored):
    code = "import sys, shardencode.cli as c; sys.exit(c.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "run", *selection(top=0.5)], check=True)
    assert scores_in("kept") == [5, 9, 8, 7, 6, 10]


def test_top_is_of_the_whole_for_any_ranks_and_follows_a_growing_base(scored):
    cli("prepare", *selection(top=0.25))
    for rank in (2, 0, 1):
        cli("run", *selection(top=0.25), "--rank", f"{rank}/3")
    assert scores_in("kept") == [9, 8, 10]
    write_shard(3, [20, 1, 1, 30])
    score()
    with pytest.raises(Exception, match="unfinished"):
        scores_in("kept")
    cli("run", *selection(top=0.25), "--start-shard", 3)
    with pytest.raises(Exception, match="1 of 4 shards are not done"):
        scores_in("kept")
    assert "Encoded 1 shard" in cli("run", *selection(top=0.25)).out
    assert scores_in("kept") == [9, 10, 20, 30]


def test_a_selection_takes_another_threshold_in_place(scored):
    for conditions, scores in [({"top": 0.5}, [5, 9, 8, 7, 6, 10]), ({"top": 0.1}, [10]), ({"max": 1}, [1])]:
        cli("run", *selection(**conditions))
        assert scores_in("kept") == scores
    cli("run", *selection(top=0.25))
    assert scores_in("kept") == [9, 8, 10] and status("kept")["shards"]["done"] == 3


def test_a_selection_on_s3_by_two_ranks(bucket, scored):
    base = bucket.upload(Path("scored"), "scored")
    cli("launch", *selection(kept := f"{bucket.url}/kept", base, top=0.25), "--device", "cpu,cpu")
    assert scores_in(kept) == [9, 8, 10] and not bucket.data_files("kept")


@pytest.mark.parametrize(("missing", "kept"), [("drop", "0-0 1-0 1-3"), ("keep", "0-0 0-2 1-0 1-1 1-3")])
def test_ties_are_shared_out_and_nan_is_missing(missing, kept):
    write_shard(0, [1] * 4, rating=[3.0, 3.0, None, 1.0])
    write_shard(1, [1] * 4, rating=[3.0, float("nan"), 3.0, 9.0])
    write_shard(2, [1] * 2, rating=[0.0, -1.0])
    score(output__fields__rating="input.rating", output__fields__n="e.score")
    cli("run", *selection(field="rating", top=0.3, missing=missing))
    keys = [sample["__key__"] for sample in shardencode.Dataset("kept")]
    assert keys == kept.split()


def test_an_extension_fetches_only_what_its_stored_filters_keep(monkeypatch):
    Path("in").mkdir()
    for number in range(1, 7):
        Path(f"in/{number}.png").write_bytes(flat_png(number))
        Path(f"in/{number}.txt").write_text("x" * number)
    score(kind="folder", input__shard_size=2)
    fetched, read = set(), LocalStore.read_range
    monkeypatch.setattr(LocalStore, "read_range", lambda s, e, *a: fetched.add(e.name) or read(s, e, *a))
    monkeypatch.setattr("shardencode.planning.checksums.glimpse", lambda *_: "")
    job = [*selection(top=0.5), *sets(encoders__again__type="scorer.py:Scorer", run__workers=0)]
    cli("run", *job)
    assert sorted(name for name in fetched if name.endswith(".txt")) == ["4.txt", "5.txt", "6.txt"]
    assert [int(sample["again.score"]) for sample in shardencode.Dataset("kept")] == [4, 5, 6]
    Path("in/5.txt").touch()
    assert status("kept")["shards"]["done"] == 3
    assert "Nothing to encode" in cli("run", *job).out


def test_a_selection_takes_a_table_without_the_input_and_the_inputs_fields_with_it(scored):
    cli("run", *selection("long", field="text.length", min=9))
    assert scores_in("long") == [9, 10]
    shutil.rmtree("in")
    Path("t.csv").write_text("key,verdict\n0-0,yes\n0-1,no\n2-1,yes\n")
    job = selection(field="verdict", include="yes", join="t.csv")
    cli("run", *job)
    assert scores_in("kept") == [5, 6]
    Path("t.csv").write_text("key,verdict\n0-0,no\n0-1,no\n1-2,yes\n2-1,yes\n")
    assert status("kept")["shards"]["stale"] == 2
    cli("run", *job)
    assert scores_in("kept") == [8, 6]


def test_mistakes_are_named(scored):
    def refusal(*more, **settings):
        shutil.rmtree("kept", ignore_errors=True)
        return cli("run", *selection(**settings), *more, code=None).err

    assert "write 0.3" in refusal(top=30)
    assert "Did you mean e.score?" in refusal(field="e.scor", top=0.5)
    assert "Did you mean e.score?" in refusal(field="e.scor", min=1)
    assert (
        "has no output.extends"
        in cli("run", "score.toml", "--input", "in", "--output", "x", *selection(top=1)[5:], code=2).err
    )
    assert "2 samples written" in cli("run", *selection(min=4), "--skip-upload").out
    write_shard(3, [1])
    score("--start-shard", 0)
    assert "top is a share of all of it" in refusal(top=0.5)
    shutil.rmtree("in")
    assert "Did you mean e.score?" in refusal(field="e.scor", min=1)


def test_a_damaged_selection_gives_no_other_samples(scored):
    cli("run", *selection(min=5))
    path = Path("kept/_shardencode/accounts/00000.json")
    flip(path, path.read_bytes().rindex(b"[1") + 1, 1)
    with pytest.raises(Exception, match="json has a wrong checksum"):
        scores_in("kept")
    cli("verify", "kept", "--deep", "--repair", code=1)
    cli("run", *selection(min=5))
    assert scores_in("kept") == [5, 9, 8, 7, 6, 10]
