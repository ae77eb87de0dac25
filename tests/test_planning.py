import json
import os
import re
import shutil

import pytest
from support.commands import cli, finish, sets, start, status
from support.data import PROBE, data_files, flat_png, members, probe, read_tar, receipts, write_shards, write_tar


def written(out):
    return sorted(data_files(out))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["00000", "00001", "00002", "deep/00000"]),
        ("/00001.tar", ["00001"]),
        ("/*[02].tar", ["00000", "00002"]),
        ("/**/00000.tar", ["00000", "deep/00000"]),
        ("/{00001..00002}.tar", ["00001", "00002"]),
    ],
)
@pytest.mark.parametrize("on_s3", [False, True])
def test_the_forms_of_an_input(request, source, out, pattern, expected, on_s3):
    write_tar(source / "deep/00000.tar", members("deep", 99))
    (source / "00000.parquet").write_bytes(b"beside")
    (source / "._00000.tar").write_bytes(b"litter")
    root = request.getfixturevalue("bucket").upload(source) if on_s3 else source
    cli("run", *probe(f"{root}{pattern}", out))
    assert written(out) == [f"{name}.tar" for name in expected]
    assert "deep/00000" not in expected or list(read_tar(out / "deep/00000.tar")) == ["deep"]


def test_a_range_is_inclusive_and_counts_by_name_or_else_by_position(tmp_path):
    for name in ("part-10", "part-11", "part-12", "part-13"):
        write_tar(tmp_path / f"numbered/{name}.tar", members("a", 1))
    cli("run", *probe("numbered", "a", "--start-shard", 11, "--end-shard", 12))
    assert written(tmp_path / "a") == ["part-11.tar", "part-12.tar"]
    assert "its numbers are 10-13" in cli("run", *probe("numbered", "a", "--start-shard", 0), code=2).err
    for name in ("cats", "dogs", "eels"):
        write_tar(tmp_path / f"named/{name}.tar", members("a", 1))
    cli("run", *probe("named", "b", "--start-shard", 1))
    write_tar(tmp_path / "named/ants.tar", members("a", 1))
    cli("run", *probe("named", "b", "--start-shard", 3))
    assert [(r["number"], r["shard"]) for r in receipts(tmp_path / "b")] == [(1, "dogs"), (3, "ants")]


def test_missing_shards_are_listed_and_need_a_setting(source, out):
    pattern = f"{source}/{{00000..00005}}.tar"
    (source / "00001.tar").unlink()
    assert "lacks 4 of the shards asked for: 1, 3-5" in cli("prepare", *probe(pattern, out), code=2).err
    assert "1" in cli("run", *probe(source, out, "--start-shard", 0, "--end-shard", 2), code=2).err
    assert not out.exists()
    cli("run", *probe(pattern, out, input__allow_missing=True))
    assert status(out)["shards"] == {"total": 2, "done": 2, "failed": 0, "stale": 0, "pending": 0, "missing": 4}
    assert "4 shards missing: 1, 3-5" in cli("verify", out).out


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


def test_a_move_that_is_trusted_by_sizes_says_so_once(source, out):
    cli("run", *probe(source, out))
    source.rename("moved")
    assert "3 finished shards" in cli("run", *probe("moved", out)).err
    assert "has moved" not in cli("run", *probe("moved", out)).err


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
    assert "stored twice" in cli("run", *probe(f"in{pattern}", out, input__allow_missing=True)).err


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
    ("old", "new", "code"),
    [("00000", "train/00000", 2), ("a-00000-of-00001", "a-00000-of-00002", 2), ("cats", "kittens", 0)],
)
def test_input_under_a_new_name_is_not_stored_twice_without_a_word(tmp_path, out, old, new, code):
    path = write_tar(tmp_path / f"in/{old}.tar", members("a", 1))
    cli("run", *probe("in", out))
    os.renames(path, f"in/{new}.tar")
    assert "be stored twice" in cli("run", *probe("in", out), code=code).err
    assert len(written(out)) == (1 if code else 2)


def test_a_gap_in_a_folders_numbers_is_listed(source, out):
    (source / "00002.tar").rename(source / "900000000000.tar")
    assert "no shard numbered 2-899999999999" in cli("prepare", *probe(source, out)).err


def test_ranks_for_other_schedulers_need_a_plan(source, out):
    assert "shardencode prepare" in cli("run", *probe(source, out, "--rank", "0/2"), code=2).err
    cli("prepare", *probe(source, out))
    cli("run", *probe(source, out, "--rank", "1/2"))
    assert written(out) == ["00002.tar"]
    write_shards(source, shards=4)
    assert "shardencode prepare" in cli("run", *probe(source, out, "--rank", "0/2"), code=2).err


def test_an_older_recipe_takes_defaults_and_a_newer_format_is_refused(source, out):
    cli("run", *probe(source, out, "--start-shard", 0))
    path = out / "_shardencode/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["recipe"]["input.apply_exif"]
    path.write_text(json.dumps(manifest))
    assert "input.apply_exif = true" in cli("run", *probe(source, out, input__apply_exif=False), code=2).err
    cli("run", *probe(source, out))
    path.write_text(json.dumps(manifest | {"format": 2}))
    for command in (["run", *probe(source, out)], ["status", out]):
        assert "has format 2" in cli(*command, code=2).err


def test_an_edited_encoder_is_another_recipe_unless_vouched_for(tmp_path, source, out):
    for name in ("probe.toml", "probe.py"):
        shutil.copy(PROBE.with_name(name), tmp_path)
    cli("run", *probe(source, out, "--start-shard", 0))
    own, code = ["probe.toml", "--input", source, "--output", out], (tmp_path / "probe.py").read_text()
    (tmp_path / "probe.py").write_text(f"{code}\n# A comment changes nothing.\n")
    cli("run", *own, "--start-shard", 1)
    (tmp_path / "probe.py").write_text(code.replace("* 20", "* 21"))
    log = cli("run", *own, code=2).err
    cli("run", *own, *log.split()[-2:])
    assert "encoders.probe.code_hash" in log and len(written(out)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rum"], "Did you mean run?"),
        (["run"], "give one job"),
        (["status"], "give one job or output"),
        (["run", "coyo", "--dry-run"], "A dry run is --skip-upload"),
        (["report", "encoded", "--output", "r.html"], "shardencode report encoded r.html"),
        (["run", "coyoo"], "Did you mean coyo?"),
        (["run", "coyo", "--batch", "3"], "--batch is not understood"),
        (["run", "coyo", "--input", "mine"], "needs --output too"),
        (["run", "coyo", "--set", "input.path=mine"], "needs --output too"),
        (["run", "coyo", "in", "out"], "Locations go after --input"),
        (["run", "coyo", "--output", __file__], "an output is a folder"),
        (["run", "sdxl"], "input.path is not set. Give --input"),
        (["run", "coyo", "--set", "run.batchsize=3"], "Did you mean batch_size?"),
        (["run", "coyo", "--set", "runs.batch_size=3"], "Did you mean run?"),
        (["run", "coyo", "--set", "encoders.f61.model=x"], "Did you mean f16?"),
        (["run", "coyo", "--set", "encoders.f16.precision=half"], 'one of "auto"'),
        (["run", "coyo", "--set", "output.fields.x=clip.state"], "Did you mean clip.states?"),
        (["run", "coyo", "--set", 'output.fields."../x"=clip.states'], "cannot be part of a file name"),
        (["run", "coyo", "--set", "input.secret_key=abc"], "credentials do not belong"),
        (["run", "coyo", "--output", "s3://key:hunter2@bucket/x"], "holds a password"),
        (["run", "coyo", "--input", "pipe:cat x.tar", "--output", "o"], "must be a path or a URL"),
        (["run", "coyo", "--set", "output.fields.x={value='input.x', default=2020-01-01}"], "Put it in quotes"),
        (["run", "coyo", "--batch_size", "0"], "at least 1"),
        (["run", "coyo", "--start-shard", "5", "--end-shard", "2"], "no range"),
        (["run", "coyo", "--start-shard", "5", "--rank", "0/2"], "Give --end-shard too"),
        (["run", "coyo", "--rank", "2/2"], "is not I/N"),
        (["run", "coyo", "--slurm"], "outside a Slurm job"),
        (["run", "coyo", "--input", "nowhere", "--output", "o"], "empty or does not exist"),
        (["run", "csv_chunks"], "imagenet_train.csv is not in"),
        (["status", "nowhere"], "is not an output"),
        (["export", "nowhere"], "needs a destination"),
    ],
)
def test_wrong_usage_is_named(arguments, message):
    result = cli(*arguments, code=2)
    assert message in result.err and "Traceback" not in result.err and "hunter2" not in result.err
    assert not result.out and not os.listdir()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"# café\n{text}".encode("cp1252"),
    ],
)
def test_job_files_as_editors_save_them(tmp_path, source, save):
    (tmp_path / "JOB.TOML").write_bytes(save(PROBE.read_text().replace("probe.py", str(PROBE.with_suffix(".py")))))
    cli("run", "JOB.TOML", "--input", source, "--output", "odd")
    cli("run", *probe(source, "clean"))
    assert data_files(tmp_path / "odd") == data_files(tmp_path / "clean")


def test_endless_times_and_a_nan_default_are_values_like_any_other(tmp_path, source, out):
    odd = ["--set", "run.stall_seconds=inf", "--set", "output.fields.x={value='input.x', default=nan}"]
    arguments = probe(source, out, *odd, output__fields__colour="probe.colour")
    assert finish(start("run", *arguments, log="log")) == 0 and "Traceback" not in (tmp_path / "log").read_text()
    assert "Nothing to encode" in cli("run", *arguments).out


def test_an_output_may_have_its_jobs_name(source):
    cli("run", *probe(source, "coyo"))
    assert status("coyo")["shards"]["done"] == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("filler: int = 0", "filler = 0", "`filler: int = ...`"), ("import time", "import timme", "line 5")],
)
def test_a_slip_in_an_own_encoder_is_named(tmp_path, source, out, old, new, message):
    (tmp_path / "mine.py").write_text(PROBE.with_suffix(".py").read_text().replace(old, new))
    arguments = probe(source, out, encoders__probe__type="mine.py:Probe", encoders__probe__filler=1)
    assert message in cli("run", *arguments, code=2).err


def test_a_broken_job_file_is_named_with_its_line(tmp_path):
    (tmp_path / "job.toml").write_text("[input]\npath = “data”\n")
    assert "line 2" in cli("run", "job.toml", code=2).err


def test_a_model_that_is_not_there_is_never_replaced(source, out, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    absent = sets(encoders__f16__model="nobody/no-such-model")
    log = cli("run", "coyo", "--input", source, "--output", out, *absent, code=1).err
    assert "nobody/no-such-model" in log and "shardencode prepare" in log and not data_files(out)


def test_a_plan_that_lost_a_finished_shard_is_not_whole(source, out):
    cli("run", *probe(source / "00000.tar", out))
    state = {name: (out / f"_shardencode/{name}.json").read_bytes() for name in ("plan", "manifest")}
    cli("run", *probe(source / "00001.tar", out))
    for name, data in state.items():  # As if the first run had written them a moment after the second.
        (out / f"_shardencode/{name}.json").write_bytes(data)
    assert "its plan lacks" in cli("verify", out, code=1).err
    assert "2 done before" in cli("run", *probe(source, out)).out


def test_a_whole_number_is_the_same_setting_as_its_float(tmp_path, source, out):
    (tmp_path / "mine.py").write_text(PROBE.with_suffix(".py").read_text().replace("filler: int", "filler: float"))
    cli("run", *probe(source, out, encoders__probe__type="mine.py:Probe"))
    again = probe(source, out, encoders__probe__type="mine.py:Probe", encoders__probe__filler=0.0)
    assert "Nothing to encode" in cli("run", *again).out


@pytest.mark.parametrize("name", ["started/00001", "commits/00001.1"])
def test_a_damaged_mark_or_commit_does_not_block_its_shard(source, out, name):
    cli("run", *probe(source, out, "--start-shard", 0))
    (out / "_shardencode/started").mkdir()
    (out / f"_shardencode/{name}.json").write_text("{")
    assert "Encoded 2 shards" in cli("run", *probe(source, out)).out
