"""A shard is known by its content: after a move, under another name, and beside another input of equal sizes."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.cases import saved
from support.commands import cli, sets, status
from support.data import ROOT, data_files, members, receipts, write_shards, write_tar

import shardencode
from shardencode.storage.local import LocalStore

KINDS = ["webdataset", "parquet", "folder", "manifest", "csv", "named in parquet"]


def picture(number):
    """All have one size."""
    return saved(Image.new("RGB", (4, 4), (number, 0, 0)), "BMP")


def write_input(kind, folder, numbers, caption="c{}", note="n"):
    """Three shards of two samples, whose keys and sizes do not depend on `numbers`. Returns the arguments."""
    Path(folder).mkdir(exist_ok=True)
    rows = [{"image": f"{at}.bmp", "text": caption.format(at), "note": note} for at in range(6)]
    pictures = [picture(number) for number in numbers]
    for at, row in enumerate(rows if kind not in ("webdataset", "parquet") else ()):
        Path(folder, row["image"]).write_bytes(pictures[at])
        if kind == "folder":
            Path(folder, f"{at}.txt").write_text(row["text"])
            Path(folder, f"{at}.json").write_text(json.dumps({"note": note}))
    for shard, places in enumerate([(0, 1), (2, 3), (4, 5)]):
        if kind == "webdataset":
            parts = [{"bmp": pictures[at], "txt": rows[at]["text"].encode(), "note": note.encode()} for at in places]
            entries = [
                (f"{at}.{name}", data) for at, part in zip(places, parts, strict=True) for name, data in part.items()
            ]
            write_tar(Path(folder, f"{shard}.tar"), entries)
        elif "parquet" in kind:
            table = [rows[at] | ({"image": pictures[at]} if kind == "parquet" else {}) for at in places]
            plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
            pq.write_table(pa.Table.from_pylist(table), f"{folder}/{shard}.parquet", **plain)
    if kind == "manifest":
        Path(folder, "list.json").write_text(json.dumps(rows))
    if kind == "csv":
        Path(folder, "list.csv").write_text("\n".join(["image,text,note", *(",".join(row.values()) for row in rows)]))
    return at_place(kind, folder)


def at_place(kind, folder):
    path = {"manifest": f"{folder}/list.json", "csv": f"{folder}/list.csv"}.get(kind, folder)
    more = sets(input__shard_size=2) if kind in ("folder", "manifest", "csv") else []
    return ["--input", path, *sets(input__type=kind.split()[-1], run__workers=0), *more]


@pytest.fixture(autouse=True)
def jobs(in_own_folder):
    Path("both.toml").write_text('[output.fields]\nbmp = "input.image"\ntxt = "input.text"')
    Path("pictures.toml").write_text('[output.fields]\nbmp = "input.image"')
    Path("captions.toml").write_text('[output]\nextends = "out"\n[output.fields]\nnew = "input.text"')


def run(job, arguments, output="out", code=0):
    return cli("run", f"{job}.toml", "--output", output, *arguments, code=code)


@pytest.fixture
def bytes_read(monkeypatch):
    """By file name."""
    counts, read_range = {}, LocalStore.read_range

    def counted(store, entry, start, end):
        counts[store.url(entry.name)] = counts.get(store.url(entry.name), 0) + end - start
        return read_range(store, entry, start, end)

    monkeypatch.setattr(LocalStore, "read_range", counted)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_another_input_of_equal_sizes_is_refused_and_a_copy_resumes(kind):
    run("both", write_input(kind, "first", range(6)))
    before, other = data_files(Path("out")), write_input(kind, "other", range(10, 16))
    sizes = [sorted(path.stat().st_size for path in Path(folder).iterdir()) for folder in ("first", "other")]
    assert sizes[0] == sizes[1]
    assert "from another input" in run("both", other, code=2).err
    assert "3 shards stale" in cli("verify", "out", *other[:2], code=1).out
    assert "could get the fields of others" in run("captions", other, "more", code=2).err
    assert data_files(Path("out")) == before and not Path("more").exists()

    shutil.copytree("first", "copy", copy_function=shutil.copy)
    shutil.rmtree("first")
    assert "3 of 3 shards sound" in cli("verify", "out", *at_place(kind, "copy")[:2]).out
    assert "6 samples written" in run("captions", at_place(kind, "copy"), "more").out
    result = run("both", at_place(kind, "copy"))
    assert "Nothing to encode" in result.out and "warning" not in result.err

    numbers = [0, 1, 2, 3, 4, 99]
    assert "Encoded 1 shard" in run("both", write_input(kind, "mended", numbers)).out
    assert [sample["bmp"] for sample in shardencode.Dataset("out")] == list(map(picture, numbers))


def large_tars(folder, caption=lambda shard: b"old"):
    """A glimpse sees nothing of their captions."""
    for shard in range(8):
        noise = np.random.default_rng(shard).bytes(2_000_000)
        entries = [("a.bmp", noise[:300_000]), ("a.txt", caption(shard)), ("b.txt", b""), ("b.bmp", noise)]
        write_tar(Path(folder, f"{shard}.tar"), entries)
    return at_place("webdataset", folder)


def test_a_move_reads_little_and_new_captions_in_the_same_tars_are_no_move(bytes_read):
    run("both", large_tars("first"))
    assert "from another input" in run("both", large_tars("new", lambda shard: b"new"), code=2).err
    bytes_read.clear()
    assert "Nothing to encode" in run("both", large_tars("copy")).out
    assert sorted(count > 200_000 for name, count in bytes_read.items() if "/copy/" in name) == [False] * 6 + [True] * 2
    bytes_read.clear()
    assert "Nothing to encode" in run("both", at_place("webdataset", "copy")).out and not bytes_read


def test_a_deep_verify_finds_what_a_glimpse_has_missed():
    run("both", large_tars("first"))
    moved = large_tars("moved", lambda shard: b"new" if shard == 3 else b"old")
    for shard in range(8):
        os.utime(f"moved/{shard}.tar", (5, 5))
    run("both", moved)
    assert "shard 3 is damaged: it was encoded from other" in cli("verify", "out", "--deep", "--repair", code=1).out
    assert "Encoded 1 shard" in run("both", moved).out
    assert [sample["txt"] for sample in shardencode.Dataset("out")].count("new") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_field_that_nothing_reads_makes_nothing_stale(kind):
    run("pictures", arguments := write_input(kind, "in", range(6)))
    run("both", arguments, "captioned")
    before = receipts(Path("out"))
    write_input(kind, "in", range(6), note="a longer note" * 999)
    assert status("captioned")["shards"]["done"] == 3 and "Nothing to encode" in run("both", arguments, "captioned").out
    write_input(kind, "in", range(6), caption="a longer caption {}")
    assert "Nothing to encode" in run("pictures", arguments).out and receipts(Path("out")) == before
    assert status("captioned")["shards"]["stale"] == 3


@pytest.mark.parametrize("kind", KINDS)
def test_an_extension_takes_new_captions_of_the_same_pictures(kind):
    run("both", write_input(kind, "in", range(6)))
    run("captions", write_input(kind, "in", range(6), caption="better {}"), "more")
    assert [(s["bmp"], s["new"]) for s in shardencode.Dataset("more")] == [
        (picture(n), f"better {n}") for n in range(6)
    ]


@pytest.mark.parametrize("kind", ["folder", "manifest", "named in parquet"])
def test_an_extension_of_text_fetches_no_picture(kind, bytes_read):
    run("pictures", arguments := write_input(kind, "in", range(6)))
    if kind == "folder":
        Path("in/3.txt").write_text("edited")
    bytes_read.clear()
    assert "6 samples written" in run("captions", arguments, "more").out
    assert not [name for name in bytes_read if name.endswith(".bmp")]


@pytest.mark.parametrize("kind", ["webdataset", "parquet"])
def test_a_renamed_file_is_not_stored_twice_and_a_new_one_is_encoded(kind):
    run("both", arguments := write_input(kind, "in", range(6)))
    old = min(Path("in").iterdir())
    renamed = old.rename(old.with_stem("7"))
    assert "stored twice" in run("both", [*arguments, *sets(input__allow_missing=True)], code=2).err
    write_input(kind, "other", range(10, 16))
    Path("other", old.name).replace(renamed)
    renamed.rename(old.with_stem("3"))
    result = run("both", arguments)
    assert "Encoded 1 shard" in result.out and "1 finished shard" in result.out and "warning" not in result.err
    assert status("out")["input"]["gone"] == 1 and "1 finished shard" in cli("status", "out").out


def test_samples_that_were_repacked_under_new_names_are_not_stored_twice():
    run("both", arguments := ["--input", write_shards(Path("in"), shards=2, each=3)])
    shutil.rmtree("in")
    write_tar(Path("in/all.tar"), [member for n in (9, 4, 3, 1) for member in members(f"{n:06d}", n)])
    assert "all.tar holds samples of 00001" in run("both", arguments, code=2).err


@pytest.mark.parametrize("release", ["e708754", "d6001d0"])
def test_an_output_of_a_release_tells_its_input_from_another(release):
    with tarfile.open(ROOT / f"tests/data/released/{release}.tar.gz") as archive:
        archive.extractall(filter="data")
    assert "3 of 3 shards sound" in cli("verify", "npy", "--input", "tars").out
    assert "3 shards stale" in cli("verify", "npy", "--input", "latin", *sets(input__encoding="cp1252"), code=1).out
    job = ["run", "job.toml", "--output", "npy", *sets(output__type="npy", input__apply_icc=False)]
    assert "Nothing to encode" in cli(*job).out
    os.rename("tars/00001.tar", "tars/00003.tar")
    assert "holds samples of 00001" in cli(*job, code=2).err
