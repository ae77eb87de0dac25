"""A stale shard encodes what has changed, and is then what a fresh run makes."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import models
from support.cases import picture, saved
from support.commands import cli, finish, sets, start, status
from support.counting import counted, job
from support.data import GOLDEN_MODELS, MODELS, ROOT, colour, data_files, flat_png, members, receipts, write_tar
from support.outputs import flip
from support.videos import video

import shardencode
from shardencode import sinks
from shardencode.pipeline.reuse import OldFiles
from shardencode.sources import fetching

SIX = {str(number): (number, f"caption {number}") for number in range(6)}
CHANGED = {key: SIX[key] for key in "5034"} | {"3": (33, "caption 3"), "0": (0, "new"), "6": (6, "caption 6")}
CHANGED_COUNTS = {"picture": 2, "text": 2, "decoded": 2}  # Moved, edited, another picture, the same, and added.
EDITED = SIX | {"2": (2, "edited")}
MAIN = [*MODELS, *sets(encoders__f16__resolution=16, encoders__f8__resolution=16, run__workers=0)]


def write_tars(samples):
    entries = [[(f"{key}.png", flat_png(n)), (f"{key}.txt", text.encode())] for key, (n, text) in samples.items()]
    write_tar(Path("in/0.tar"), [entry for pair in entries for entry in pair])


def write_folder(samples):
    shutil.rmtree("in", ignore_errors=True)
    Path("in").mkdir()
    for key, (number, text) in samples.items():
        Path(f"in/{key}.png").write_bytes(flat_png(number))
        Path(f"in/{key}.txt").write_text(text)


def write_parquet(samples):
    Path("in").mkdir(exist_ok=True)
    rows = [{"key": key, "image": flat_png(number), "text": text} for key, (number, text) in samples.items()]
    pq.write_table(pa.Table.from_pylist(rows), "in/0.parquet")


def write_list(samples):
    write_folder(samples)
    rows = (json.dumps({"key": key, "image": f"{key}.png", "text": text}) for key, (_, text) in samples.items())
    Path("in/list.jsonl").write_text("\n".join(rows))


def assert_is_fresh(arguments, output="out"):
    """For models, which agree within rounding."""
    shutil.rmtree("fresh", ignore_errors=True)
    cli("run", *arguments, "--output", "fresh")
    for ours, fresh in zip(shardencode.Dataset(output), shardencode.Dataset("fresh"), strict=True):
        assert ours.keys() == fresh.keys()
        for name, value in fresh.items():
            if hasattr(value, "shape"):
                assert ours[name].dtype == value.dtype and ours[name].shape == value.shape
                assert np.allclose(ours[name], value, atol=1e-4), name
            else:
                assert ours[name] == value
    ours, fresh = receipts(Path(output))[0], receipts(Path("fresh"))[0]
    for name in ("notes", "buckets", "cropped", "amounts", "fields"):
        assert ours.get(name) == fresh.get(name)


def test_of_a_thousand_samples_the_main_job_encodes_only_what_has_changed(monkeypatch):
    samples = {f"{n:04d}": members(f"{n:04d}", n) for n in range(1000)}
    arguments = ["coyo", "--input", "in", "--output", "out", *MAIN, *sets(encoders__clip__max_length=16)]

    def run(least):
        write_tar(Path("in/00000.tar"), [member for key in sorted(samples) for member in samples[key]])
        return counted(monkeypatch, *arguments, *sets(filters__n__field="json.n", filters__n__min=least))

    assert run(3)[0]["f16"] == 997
    samples["0500"][1] = ("0500.txt", b"a cat")
    counts, result = run(3)
    assert counts == {"clip": 1} and "clip: 1 encoded, 996 copied" in result.out
    samples["0100a"] = members("0100a", 5000)
    samples["0200"][0] = ("0200.png", flat_png(6000))
    del samples["0300"]
    assert run(3)[0] == {"f16": 2, "f8": 2, "decoded": 2, "clip": 1}
    assert run(0)[0] == {"f16": 3, "f8": 3, "decoded": 3, "clip": 3}
    assert_is_fresh(arguments)


@pytest.mark.parametrize("dtype", ["float32", "q8"])
@pytest.mark.parametrize("sink", sinks.TYPES)
def test_every_sink_gets_the_bytes_of_a_fresh_run(monkeypatch, out, sink, dtype):
    settings = {"output__type": sink, "encoders__text__dtype": dtype}
    write_tars(SIX)
    cli("run", *job(**settings))
    write_tars(CHANGED)
    assert counted(monkeypatch, *job(**settings))[0] == CHANGED_COUNTS
    cli("run", *job("fresh", **settings))
    assert data_files(out) == data_files(Path("fresh"))
    assert [(s["colour"].tolist(), s["caption"]) for s in shardencode.Dataset(out)] == [
        (colour(number), text) for number, text in CHANGED.values()
    ]
    assert dtype != "q8" or receipts(out)[0]["q8_errors"]["letters"] > 1e-3
    write_tars(CHANGED | {"4": (4, "again")})
    assert counted(monkeypatch, *job(**settings))[0] == {"text": 1}


@pytest.mark.parametrize(
    ("write", "source", "settings"),
    [
        (write_folder, "in", {"input__type": "folder"}),
        (write_parquet, "in", {"input__type": "parquet", "input__key": "key"}),
        (write_list, "in/list.jsonl", {"input__type": "manifest", "input__key": "key"}),
    ],
)
def test_every_source(monkeypatch, write, source, settings):
    write(SIX)
    cli("run", *(arguments := job(source=source, **settings)))
    write(CHANGED)
    assert counted(monkeypatch, *arguments)[0] == CHANGED_COUNTS
    assert_is_fresh(arguments)


def test_rows_that_get_other_numbers_for_keys_keep_their_values(monkeypatch):
    arguments = ["coyo", "--input", "in", "--output", "out", *MAIN]
    arguments += sets(input__type="parquet", output__type="parquet", output__key_column="")
    for samples, counts in ((SIX, None), ({key: SIX[key] for key in "12345"}, {})):
        write_parquet(samples)
        pq.write_table(pq.read_table("in/0.parquet").drop_columns("key"), "in/0.parquet")
        assert counts in (counted(monkeypatch, *arguments)[0], None)
    assert_is_fresh(arguments)


def test_an_own_encoder_may_use_the_key_or_any_field(monkeypatch):
    arguments = job(encoders__text__type="support.probe:Probe", output__fields__json="input.meta")
    write_tar(Path("in/0.tar"), members("a", 1) + members("b", 2) + members("c", 3))
    cli("run", *arguments)
    write_tar(Path("in/0.tar"), [*members("a", 1), ("a.cls", b"1"), *members("d", 2), *members("c", 3)])
    assert counted(monkeypatch, *arguments)[0] == {"picture": 1, "text": 2, "decoded": 2}


def test_a_joined_caption(monkeypatch):
    write_tars(SIX)
    for edited, counts in (("old", None), ("a longer one", {"text": 1})):
        Path("better.csv").write_text("key,better\n" + "".join(f"{k},{edited if k == '3' else k}\n" for k in SIX))
        arguments = job(input__join="better.csv", input__text="better")
        assert counts in (counted(monkeypatch, *arguments)[0], None)
    assert_is_fresh(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("sink", ["webdataset", "parquet"])
def test_buckets_trimmed_rows_and_a_view_that_follows_another(monkeypatch, tmp_path, sink):
    vae = f'type = "vae"\nmodel = "{models.vae(tmp_path / "model")}"'
    Path("edit.toml").write_text(
        f'[encoders.target]\n{vae}\nimage = "png"\nfit = "bucket"\nresolution = 16\nbuckets = [[16, 16], [8, 32]]\n'
        f'[encoders.source]\n{vae}\nimage = "source"\nsame_view_as = "target"\n'
        f'[encoders.clip]\ntype = "text"\nmodel = "{GOLDEN_MODELS["clip"]}"\ntrim = true\n'
        f'[output]\ntype = "{sink}"\n[run]\nworkers = 0\nbatch_size = 2'
    )
    arguments, files = ["edit.toml", "--input", "in", "--output", "out"], {}
    for n, size in enumerate([(40, 40), (80, 20), (30, 32), (90, 20), (64, 24)]):
        files |= {f"{n}.png": saved(picture(n, size)), f"{n}.source.png": saved(picture(n + 10, size))}
        files[f"{n}.txt"] = b"w o " * 99 * (n == 4) + b"ab" * n

    def run(**changes):
        files.update(changes)
        write_tar(Path("in/0.tar"), list(files.items()))
        return counted(monkeypatch, *arguments)[0]

    run()
    assert run(**{"1.txt": b"much longer than it was"}) == {"clip": 1}
    assert run(**{"2.source.png": saved(picture(20, (30, 32)))}).keys() == {"source", "decoded"}
    assert run(**{"0.png": saved(picture(21, (42, 42)))}) == {"target": 1, "source": 1, "decoded": 2}
    assert receipts(Path("out"))[0]["notes"].keys() == {"empty caption", "caption cut to the model's length"}
    assert_is_fresh(arguments)


def test_clips_of_a_large_file_keep_their_values_and_their_seconds(monkeypatch):
    monkeypatch.setattr(fetching, "_WORTH_SEEKING", 100)
    Path("in").mkdir()
    arguments = job(input__type="folder", input__frames=[5], input__fps=10, input__clips="all")
    arguments += sets(encoders__picture__type="support.counting:Frames", output__fields__sha="input.start")
    shutil.copy(video("clips.mp4", 2), "in/a.mp4")
    for caption, counts in (("old", {"picture": 4, "text": 4}), ("edited", {"text": 4})):
        Path("in/a.txt").write_text(caption)
        assert counted(monkeypatch, *arguments)[0] == counts
    assert receipts(Path("out"))[0]["amounts"]
    assert_is_fresh(arguments)


@pytest.mark.parametrize("commit", ["e708754", "d6001d0"])
def test_a_shard_of_an_older_release_is_encoded_whole_once(monkeypatch, commit):
    with tarfile.open(ROOT / f"tests/data/released/{commit}.tar.gz") as packed:
        packed.extractall(filter="data")
    for excluded, count in (("nothing", 6), ("none", None)):
        filters = sets(filters__some__field="key", filters__some__exclude=excluded, run__workers=0)
        assert counted(monkeypatch, "job.toml", "--output", "webdataset", *filters)[0].get("own") == count
        assert status("webdataset")["samples"]["written"] == 6


def test_an_extension_whose_base_has_changed(monkeypatch):
    Path("more.toml").write_text('encoders.more.type = "support.counting:Letters"\nrun.workers = 0')
    more = ["more.toml", "--output", "more", *sets(output__extends="out")]
    for samples, counts in ((SIX, {"more": 6}), (CHANGED, {"more": 2})):
        write_tars(samples)
        cli("run", *job())
        assert counted(monkeypatch, *more)[0] == counts
    assert [s["more.length"].item() for s in shardencode.Dataset("more")] == [len(t) for _, t in CHANGED.values()]


def test_a_retried_shard_encodes_what_it_had_skipped(monkeypatch):
    write_tars(SIX | {"3": (3, "x" * 30)})
    assert "1 skipped" in cli("run", *job(run__max_caption_chars=20)).out
    assert counted(monkeypatch, *job())[0] == {"picture": 1, "text": 1, "decoded": 1}
    assert_is_fresh(job())


@pytest.mark.parametrize(
    ("sink", "pattern", "offset"),
    [
        ("webdataset", "0.tar", 1700),
        ("webdataset", "0.tar", None),
        ("webdataset", "_shardencode/index/*", 40),
        ("webdataset", "_shardencode/index/*", None),
        ("webdataset", "_shardencode/receipts/*", 0),
        ("parquet", "0.parquet", 100),
        ("npy", "0.colour.npy", -1),
        ("csv", "0.colour.csv", 0),
        ("files", "colour/0/5.npy", -1),
    ],
)
def test_a_damaged_old_file_means_encoding_again(monkeypatch, out, sink, pattern, offset):
    write_tars(SIX)
    cli("run", *job(output__type=sink))
    (path,) = out.glob(pattern)
    path.unlink() if offset is None else flip(path, offset)
    write_tars(EDITED)
    counts, result = counted(monkeypatch, *job(output__type=sink))
    assert counts["picture"] == 6 and path.name in result.err
    cli("run", *job("fresh", output__type=sink))
    assert data_files(out) == data_files(Path("fresh"))


@pytest.mark.parametrize("other", [{"manifest": "2020-01-01"}, {"precision": {"picture": "fp16", "text": "fp32"}}])
def test_values_of_another_recipe_are_not_copied(monkeypatch, out, other):
    write_tars(SIX)
    cli("run", *job())
    (path,) = out.glob("_shardencode/receipts/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | other))
    write_tars(EDITED)
    assert counted(monkeypatch, *job())[0] == {"picture": 6, "text": 6, "decoded": 6}


@pytest.mark.parametrize(
    ("place", "theirs"), [("folder", None), ("seaweed", SIX | {"0": (50, "theirs")})], indirect=["place"]
)
def test_a_rival_replaces_the_old_files_meanwhile(monkeypatch, place, theirs):
    write_tars(SIX)
    cli("run", *job(place))
    write_tars(CHANGED)
    read, rivals = OldFiles.read, []

    def after_a_rival(*arguments):
        if not rivals:
            theirs and write_tars(theirs)
            rivals.append(finish(start("run", *job(place))))
        return read(*arguments)

    monkeypatch.setattr(OldFiles, "read", after_a_rival)
    error = cli("run", *job(place), code=1 if theirs else 0).err
    assert rivals == [0] and ("from a changed input" if theirs else "another rank has finished shard 0") in error
    assert [s["colour"].tolist() for s in shardencode.Dataset(place)] == [
        colour(n) for n, _ in (theirs or CHANGED).values()
    ]
    assert status(place)["shards"]["done"] == 1 and "cannot be copied" not in error
