"""What becomes of finished shards when their input changes."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import cli, status
from support.data import colour, data_files, flat_png, members, probe, read_tar, receipts, write_shards, write_tar

import shardencode
from shardencode.audit import survey

NAMES = [f"{number}.png" for number in range(4)]
LOOSE = {"input__shard_size": 2, "input__missing_text": "empty"}


def on_a_disk(kind, out):
    """Arguments for two shards of two samples, whose files are in the folder `disk` and are named in `in`."""
    os.mkdir("in")
    if kind == "tars":
        write_shards(Path("disk"), shards=2, each=2)
    else:
        os.mkdir("disk")
        for number, name in enumerate(NAMES):
            Path("disk", name).write_bytes(flat_png(number))
    if kind in ("tars", "images"):
        for path in Path("disk").iterdir():
            Path("in", path.name).symlink_to(path.absolute())
        return probe("in", out) if kind == "tars" else probe("in", out, input__type="folder", **LOOSE)
    if kind == "linked folder":
        Path("in/pictures").symlink_to(Path("disk").absolute())
        return probe("in", out, input__type="folder", **LOOSE)
    if kind == "manifest":
        Path("in/list.json").write_text(json.dumps(NAMES))
        return probe("in/list.json", out, input__type="manifest", input__root="disk", **LOOSE)
    for shard in range(2):
        paths = [str(Path("disk", name).absolute()) for name in NAMES[2 * shard :][:2]]
        pq.write_table(pa.table({"image": paths, "text": ["a", "b"]}), f"in/{shard}.parquet")
    return probe("in", out, input__type="parquet")


def colours(out):
    return [sample["probe.colour"].tolist() for sample in shardencode.Dataset(out)]


KINDS = ["tars", "images", "linked folder", "manifest", "parquet"]


@pytest.mark.parametrize("lost", ["the disk", "one file"])
@pytest.mark.parametrize("kind", KINDS)
def test_input_out_of_reach_leaves_its_shards_finished(out, kind, lost):
    arguments = on_a_disk(kind, out)
    cli("run", *arguments)
    before, gone = (data_files(out), receipts(out)), "disk" if lost == "the disk" else max(Path("disk").iterdir())
    os.rename(gone, "away")
    if (kind, lost) == ("linked folder", "one file"):  # Nothing names it any more, so it was deleted.
        assert "Encoded 1 shard" in cli("run", *arguments).out and len(colours(out)) == 3
        return
    for more in ([], ["--set", "input.allow_missing=true"]):
        result = cli("run", *arguments, *more)
        assert "cannot be reached" in result.err and "Nothing to encode: 2 shards" in result.out
    assert "out of reach" in cli("verify", out, "--deep").out and colours(out) == [colour(n) for n in range(4)]
    os.rename("away", gone)
    assert "warning" not in cli("run", *arguments).err and (data_files(out), receipts(out)) == before


def test_a_cut_copy_of_an_input_costs_neither_the_output_nor_a_second_encoding(source, out):
    cli("run", *probe(source, out))
    before, whole = (data_files(out), receipts(out)), (source / "00001.tar").read_bytes()
    (source / "00001.tar").write_bytes(whole[:3000])
    assert "00001.tar is damaged" in cli("run", *probe(source, out), code=1).err
    assert (data_files(out), receipts(out)) == before
    assert status(out)["shards"]["stale"] == 1 and "is damaged" in status(out)["failures"][0]["cause"]
    (source / "00001.tar").write_bytes(whole)
    assert "Nothing to encode" in cli("run", *probe(source, out)).out and not status(out)["failures"]


@pytest.mark.parametrize("kind", KINDS)
def test_touched_input_is_compared_once_and_stays_readable(out, kind, monkeypatch):
    arguments = on_a_disk(kind, out)
    cli("run", *arguments)
    before = receipts(out)
    for path in Path("disk").iterdir():
        os.utime(path, (5, 5))
    assert status(out)["shards"]["done"] == 2 and len(colours(out)) == 4
    monkeypatch.setattr(survey, "MOST_COMPARED", 0)  # As with an input that is too large for `status` to read.
    assert status(out)["input"] == {"gone": 0, "unchecked": 2} and "2 of 2 shards sound" in cli("verify", out).out
    assert "comparing the content of 2 shards" in cli("run", *arguments).err
    assert "comparing" not in cli("run", *arguments).err and receipts(out) == before and len(colours(out)) == 4


@pytest.mark.parametrize("kind", KINDS[1:])
def test_another_picture_of_the_same_size_is_encoded(out, kind):
    arguments = on_a_disk(kind, out)
    cli("run", *arguments)
    other = next(n for n in range(50, 999) if len(flat_png(n)) == len(flat_png(3)))
    Path("disk/3.png").write_bytes(flat_png(other))
    assert status(out)["shards"]["stale"] == 1 and "Encoded 1 shard" in cli("run", *arguments).out
    assert colours(out) == [colour(n) for n in (0, 1, 2, other)]


def test_a_picture_that_a_parquet_row_lacked_is_encoded_when_it_comes(out):
    arguments = on_a_disk("parquet", out)
    os.rename("disk/3.png", "late.png")
    assert "3 samples written, 1 skipped" in cli("run", *arguments).out
    shutil.move("late.png", "disk/3.png")
    assert "Encoded 1 shard" in cli("run", *arguments).out and colours(out) == [colour(n) for n in range(4)]


def test_emptying_a_finished_shard_needs_a_setting(out):
    arguments = on_a_disk("images", out)
    cli("run", *arguments)
    for name in NAMES[2:]:
        os.unlink(f"in/{name}")
    assert "empty the shards 1" in cli("run", *arguments, code=2).err and len(colours(out)) == 4
    cli("run", *arguments, "--set", "input.allow_missing=true")
    assert colours(out) == [colour(0), colour(1)]


@pytest.mark.parametrize("entries", [[], [("a.png", b"junk"), ("a.txt", b"")]], ids=["empty", "all bad"])
def test_a_tar_without_a_good_sample_does_not_empty_a_finished_shard(source, out, entries):
    write_tar(source / "00001.tar", members("kept", 1))
    cli("run", *probe(source, out))
    write_tar(source / "00001.tar", entries)
    assert "input.allow_missing" in cli("run", *probe(source, out), code=1).err
    assert list(read_tar(out / "00001.tar")) == ["kept"]
    cli("run", *probe(source, out, input__allow_missing=True))
    assert not read_tar(out / "00001.tar")
