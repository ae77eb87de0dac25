import os
import re
import shutil

import pytest
from support.commands import cli, status
from support.data import data_files, flat_png, members, probe, read_tar, write_shards, write_tar
from support.plans import written


def test_a_changed_input_is_stale_and_a_moved_one_is_not(tmp_path, source, out):
    cli("run", *probe(source, out))
    size = (source / "00001.tar").stat().st_size
    write_tar(source / "00001.tar", [m for number in range(5) for m in members(f"new{number}", number)])
    assert (source / "00001.tar").stat().st_size == size and status(out)["shards"]["stale"] == 1
    assert "1 shard stale: 1" in cli("verify", out, code=1).out
    assert "Encoded 1 shard" in cli("run", *probe(source, out)).out and "new0" in read_tar(out / "00001.tar")

    moved, moved_out = tmp_path / "moved", tmp_path / "moved-out"
    shutil.copytree(source, moved, copy_function=shutil.copy)
    shutil.move(out, moved_out)
    assert "Nothing to encode" in cli("run", *probe(moved, moved_out)).out
    write_tar(moved / "00002.tar", members("smaller", 1))
    write_tar(moved / "00001.tar", [m for number in range(5) for m in members(f"now{number}", number)])
    assert (moved / "00001.tar").stat().st_size == size and status(moved_out)["shards"]["stale"] == 2
    assert "Encoded 2 shards" in cli("run", *probe(moved, moved_out)).out


def test_an_input_may_move_back_and_forth_but_another_is_refused(tmp_path, source, out):
    cli("run", *probe(source, out))
    before = data_files(out)
    shutil.copytree(source, "second", copy_function=shutil.copy)
    shutil.copytree(source, "third", copy_function=shutil.copy)
    for place in ("second", "third", source, "second"):
        assert "Nothing to encode" in cli("run", *probe(place, out)).out
    os.utime(source / "00000.tar", (1, 1))  # As after a copy back to the first place.
    assert "Nothing to encode" in cli("run", *probe(source, out)).out
    other = write_shards(tmp_path / "other", each=20)
    for more in ([], ["--start-shard", 0]):
        assert "from another input" in cli("run", *probe(other, out, *more), code=2).err
    assert data_files(out) == before and status(out)["shards"]["done"] == 3


@pytest.mark.parametrize("pattern", ["", "/00000.tar", "/{00000..00001}.tar"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_smaller_input_does_not_replace_the_first_shards(tmp_path, out, pattern, count):
    cli("run", *probe(write_shards(tmp_path / "train", shards=5), out))
    before, other = data_files(out), write_shards(tmp_path / "val", shards=count, each=20)
    assert "from another input" in cli("run", *probe(f"{other}{pattern}", out), code=2).err
    assert data_files(out) == before


@pytest.mark.parametrize("pattern", ["", "/{00000..00001}.tar"])
def test_an_input_repacked_into_fewer_tars_is_not_stored_twice(tmp_path, out, pattern):
    cli("run", *probe(write_shards(tmp_path / "in", shards=3, each=12), out))
    before = data_files(out)
    shutil.rmtree("in")
    write_shards(tmp_path / "in", shards=2, each=18)
    assert "repacked" in cli("run", *probe(f"in{pattern}", out), code=2).err and data_files(out) == before
    assert "stored twice" in cli("run", *probe(f"in{pattern}", out, input__allow_missing=True), code=2).err


@pytest.mark.parametrize("has_moved", [False, True])
def test_one_mended_tar_may_be_encoded_alone(source, out, has_moved):
    cli("run", *probe(source, out))
    place = source.rename(source.with_name("moved")) if has_moved else source
    write_tar(place / "00001.tar", members("mended", 1))
    assert "stored twice" not in cli("run", *probe(place / "00001.tar", out)).err
    assert list(read_tar(out / "00001.tar")) == ["mended"]


def test_a_folder_that_lost_most_pictures_keeps_its_output(tmp_path, out):
    for name in ("in/a.png", "disk/b.png", "disk/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(flat_png(1))
    os.rename("disk", "in/big")
    arguments = probe("in", out, input__type="folder", input__missing_text="empty")
    cli("run", *arguments)
    os.rename("in/big", "unmounted")
    os.mkdir("in/big")  # An empty mount point cannot be told from a folder whose pictures were deleted.
    log = cli("run", *arguments, code=2).err
    assert "lacks 2 of the 3" in log and len(read_tar(out / "00000.tar")) == 3
    assert "1 shard stale" in cli("verify", out, code=1).out
    cli("run", *arguments, *log.removesuffix(".\n").split()[-2:])
    assert len(read_tar(out / "00000.tar")) == 1


def test_bad_pictures_that_failed_their_shard_may_be_deleted(tmp_path, out):
    (tmp_path / "in").mkdir()
    for number in range(10):
        (tmp_path / f"in/{number}.png").write_bytes(b"junk" if number else flat_png(1))
    arguments = probe("in", out, input__type="folder", input__missing_text="empty")
    cli("run", *arguments, code=1)
    for number in range(1, 10):
        os.unlink(f"in/{number}.png")
    assert "1 sample written" in cli("run", *arguments).out


def test_a_link_to_an_absent_folder_of_tars_is_named(source, out):
    (source / "more").symlink_to("unmounted")
    assert "links to nothing: more" in cli("prepare", *probe(source, out)).err


def test_a_bad_tar_that_is_left_out_has_a_way_to_a_whole_output(source, out):
    (source / "00002.tar").write_bytes(b"junk")
    cli("run", *probe(source, out), code=1)
    rest = f"{source}/{{00000..00001}}.tar"
    cli("run", *probe(rest, out))
    for command in (["verify", out], ["export", out, "arrays"]):
        assert re.search("lacks the shards 2. Give one that has them .*allow_missing", cli(*command, code=1).err)
    cli("run", *probe(rest, out, input__allow_missing=True))
    cli("export", out, "arrays")


def test_an_output_prepared_for_a_wrong_input_says_how_to_start_anew(tmp_path, source, out):
    cli("prepare", *probe(write_shards(tmp_path / "wrong", shards=5), out))
    assert f"delete {out}/_shardencode" in cli("run", *probe(source, out), code=2).err
    shutil.rmtree(out / "_shardencode")
    assert "Encoded 3 shards" in cli("run", *probe(source, out)).out


@pytest.mark.parametrize(
    ("old", "new"),
    [("00000", "train/00000"), ("a-00000-of-00001", "a-00000-of-00002"), ("cats", "kittens")],
)
def test_input_under_a_new_name_is_not_stored_twice(tmp_path, out, old, new):
    path = write_tar(tmp_path / f"in/{old}.tar", members("a", 1))
    cli("run", *probe("in", out))
    os.renames(path, f"in/{new}.tar")
    assert "be stored twice" in cli("run", *probe("in", out), code=2).err
    assert len(written(out)) == 1


def test_a_plan_that_lost_a_finished_shard_is_not_whole(source, out):
    cli("run", *probe(source / "00000.tar", out))
    state = {name: (out / f"_shardencode/{name}.json").read_bytes() for name in ("plan", "manifest")}
    cli("run", *probe(source / "00001.tar", out))
    for name, data in state.items():  # As if the first run had written them a moment after the second.
        (out / f"_shardencode/{name}.json").write_bytes(data)
    assert "its plan lacks" in cli("verify", out, code=1).err
    assert "2 done before" in cli("run", *probe(source, out)).out
