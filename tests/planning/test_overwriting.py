"""A file that shardencode did not write is never overwritten, and one that it wrote is never input by accident."""

import os
import shutil
import signal

import numpy as np
import pytest
from support.commands import cli, finish, start, status, until
from support.data import colour, data_files, flat_png, members, probe, read_tar, write_tar

import shardencode

FOLDER_TO_FILES = {"input__type": "folder", "input__missing_text": "empty", "output__type": "files"}
FOLDER_TO_FILES |= {"output__fields__colour": "probe.colour"}


def add_picture(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(flat_png(1))


def test_a_tar_in_the_way_is_refused_before_anything_is_written(source, out):
    write_tar(out / "00001.tar", members("theirs", 1))
    log = cli("run", *probe(source, out), code=2).err
    assert str(out / "00001.tar") in log and "--adopt" in log and os.listdir(out) == ["00001.tar"]


@pytest.mark.parametrize("output", ["in", "link"])
def test_the_input_is_no_output_under_any_name(tmp_path, source, output):
    (tmp_path / "link").symlink_to(source)
    before = data_files(source)
    for command in (["run"], ["verify", "--adopt", "--repair"]):
        assert "among the input's files" in cli(*command, *probe(source, output), code=2).err
    assert data_files(source) == before


@pytest.mark.parametrize("theirs", ["other fields", "other keys"])
def test_repair_releases_no_tar_of_another_job(tmp_path, source, out, theirs):
    cli("run", *probe(source, "sound"))
    out.mkdir()
    other = source / "00000.tar" if theirs == "other fields" else tmp_path / "sound/00001.tar"
    (out / "00000.tar").write_bytes(other.read_bytes())
    assert "is no output of this job" in cli("verify", *probe(source, out), "--adopt", "--repair", code=1).out
    cli("run", *probe(source, out), code=2)
    assert data_files(out) == {"00000.tar": other.read_bytes()}


@pytest.mark.parametrize("theirs", ["fewer fields", "other keys, cut", "other keys, not finite"])
def test_a_flaw_does_not_make_another_jobs_tar_ours(tmp_path, source, out, theirs):
    cli("run", *probe(source, "sound"))
    cli("run", *probe(source, "fewer", **{'output__fields__"probe.colour"': "probe.colour"}))
    data = (tmp_path / ("fewer/00000.tar" if theirs == "fewer fields" else "sound/00001.tar")).read_bytes()
    if theirs.endswith("cut"):
        data = data[: len(data) // 2 + 100]
    elif theirs.endswith("finite"):
        data = data.replace(np.float32(colour(5)).tobytes(), np.float32([np.nan] * 3).tobytes())
        assert data != (tmp_path / "sound/00001.tar").read_bytes()
    out.mkdir()
    (out / "00000.tar").write_bytes(data)
    assert "is no output of this job" in cli("verify", *probe(source, out), "--adopt", "--repair", code=1).out
    cli("run", *probe(source, out), code=2)
    assert data_files(out) == {"00000.tar": data}


def test_repair_releases_only_the_very_tar_that_was_found_short(tmp_path, source, out):
    cli("run", *probe(source, "sound"))
    out.mkdir()
    (out / "00000.tar").write_bytes((tmp_path / "sound/00000.tar").read_bytes()[:5000])
    assert "is short" in cli("verify", *probe(source, out), "--adopt", code=1).out
    (out / "00000.tar").write_text("mine")
    assert "Marked 0 shards" in cli("verify", out, "--repair", code=1).out
    cli("run", *probe(source, out), code=2)
    assert data_files(out) == {"00000.tar": b"mine"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_or_killed_run_has_no_claim_on_the_name_it_began(tmp_path, source, out, number):
    held = {"PROBE_HOLD_AT": "000000", "PROBE_GATE": str(tmp_path / "gate")}
    process = start("run", *probe(source, out), env=held)
    until(lambda: (tmp_path / "gate.waiting").exists() and list(out.glob("_shardencode/working/00000.*")))
    os.kill(process.pid, number)
    finish(process)
    (out / "00000.tar").write_text("mine")
    assert "did not write" in cli("run", *probe(source, out), code=2).err
    assert data_files(out) == {"00000.tar": b"mine"}


def test_a_failed_adoption_hides_no_input(tmp_path, source, out):
    write_tar(source / "more/00000.tar", members("more", 1))
    assert "Adopted 0" in cli("verify", *probe(source, source / "more"), "--adopt", code=1).out
    assert "is not taken for input" not in cli("run", *probe(source, out)).err
    assert list(read_tar(out / "more/00000.tar")) == ["more"]


@pytest.mark.parametrize("edit", [("split: train", "split: mine"), ("Encoded", "Made")])
def test_an_edited_parquet_card_stays(source, out, edit):
    cli("run", *probe(source, out, output__type="parquet"))
    card = (out / "README.md").read_text().replace(*edit)
    (out / "README.md").write_text(card)
    cli("run", *probe(source, out, output__type="parquet"))
    assert edit[1] in card and (out / "README.md").read_text() == card


@pytest.mark.parametrize("shard", ["new", "stale"])
def test_a_refusal_in_the_middle_of_a_shard_holds_every_time(tmp_path, source, out, shard):
    if shard == "new":
        add_picture(tmp_path / "pictures/a.png")
        arguments, theirs = probe("pictures", out, **FOLDER_TO_FILES), out / "colour/b.png.npy"
        cli("run", *arguments)
        add_picture(tmp_path / "pictures/b.png")
    else:
        arguments, theirs = probe(source, out, output__type="files"), out / "probe.colour/00000/b.npy"
        cli("run", *arguments)
        write_tar(source / "00000.tar", [*members("a", 1), *members("b", 2)])
    theirs.write_text("mine")
    for _ in range(2):
        assert str(theirs) in cli("run", *arguments, code=2).err and theirs.read_text() == "mine"
    theirs.unlink()
    cli("run", *arguments)
    cli("verify", out, "--deep")


def test_new_settings_inherit_no_claim_from_a_failed_first_try(tmp_path, out):
    write_tar(tmp_path / "in/00000.tar", [("a.png", flat_png(1))])
    cli("run", *probe("in", out), code=1)
    (out / "00000.parquet").write_text("mine")
    cli("run", *probe("in", out, output__type="parquet", input__missing_text="empty"), code=2)
    assert (out / "00000.parquet").read_text() == "mine"


@pytest.mark.parametrize("filler", [0, 2], ids=["resuming", "starting over"])
def test_a_cut_off_attempt_leaves_no_file_in_the_way(source, out, monkeypatch, filler):
    monkeypatch.setenv("PROBE_ENCODE_BUG_AT", "000004")
    monkeypatch.setenv("PROBE_SECONDS", "0.2")
    cli("run", *probe(source, out, output__type="files", run__batch_size=1), code=1)
    assert not data_files(out)
    monkeypatch.delenv("PROBE_ENCODE_BUG_AT")
    monkeypatch.delenv("PROBE_SECONDS")
    write_tar(source / "00000.tar", [*members("000001", 1), *members("000004", 4)])
    cli("run", *probe(source, out, output__type="files", encoders__probe__filler=filler))
    assert [len(sample["probe.filler"]) for sample in shardencode.Dataset(out)] == [filler + 1] * 12
    assert len(data_files(out)) == 3 * 12


def test_an_output_inside_the_input_is_not_read_as_input(source):
    for _ in range(2):
        cli("run", *probe(source, source / "encoded"))
    assert status(source / "encoded")["shards"]["total"] == 3


def test_an_old_output_inside_the_input_is_adopted_and_not_planned(source):
    cli("run", *probe(source, "first", "--end-shard", 1))
    shutil.copytree("first", source / "encoded", ignore=shutil.ignore_patterns("_shardencode"))
    assert "Adopted 2 tars" in cli("verify", *probe(source, source / "encoded"), "--adopt", code=1).out
    assert "Encoded 1 shard" in cli("run", *probe(source, source / "encoded")).out


def test_a_tar_in_the_way_of_an_inner_output_is_not_planned(source):
    write_tar(source / "encoded/00002.tar", members("theirs", 1))
    assert "0 of 3 shards" in cli("verify", *probe(source, source / "encoded"), "--adopt", code=1).out
    cli("run", *probe(source, source / "encoded", "--start-shard", 0))
    (source / "encoded/00002.tar").unlink()
    assert "Encoded 2 shards" in cli("run", *probe(source, source / "encoded")).out


def test_pictures_beside_an_inner_output_are_still_input(tmp_path, out):
    for name in ("cats/a.png", "dogs/b.png"):
        add_picture(tmp_path / "pictures" / name)
    copies = FOLDER_TO_FILES | {"output__fields__png": "input.image"}
    assert "among the input's files" in cli("run", *probe("pictures", "pictures", **copies), code=2).err
    cli("run", *probe("pictures/dogs", "pictures/cats", **copies))
    assert (tmp_path / "pictures/cats/png/b.png.png").exists()
    cli("run", *probe("pictures", out, **FOLDER_TO_FILES))
    assert [sample["__key__"] for sample in shardencode.Dataset(out)] == ["cats/a.png", "dogs/b.png"]
