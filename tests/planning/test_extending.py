import shutil
import signal
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import cli, die_at_step, finish, sets, start, status
from support.data import GOLDEN, MODELS, ROOT, colour, flat_png, members, probe, read_tar, write_pictures, write_tar
from support.tables import write_table

import shardencode
from benchmarks.plain import F16
from shardencode import sinks
from shardencode.media import images

COUNTER = """
import numpy, shardencode

class Counter(shardencode.Encoder):
    def prepare(self, sample):
        return numpy.array(len(sample.text))

    def encode(self, batch):
        return batch
"""
SINKS = list(sinks.TYPES)


@pytest.fixture(autouse=True)
def second_job(in_own_folder):
    Path("counter.py").write_text(COUNTER)
    Path("more.toml").write_text('[encoders.e]\ntype = "counter.py:Counter"\n[output.fields]\nlength = "e.features"')


def extension(base, output, *more, **settings):
    return ["more.toml", "--output", output, *sets(output__extends=base, **settings), *more]


def recaptioned(base, output, numbers=range(14, -1, -1), **settings):
    table = write_table("t.parquet", numbers, key=int)
    return extension(base, output, input__join=table, input__join_key="key", input__text="better", **settings)


def pairs(output, **more):
    samples = shardencode.Dataset(output, **more)
    return [(s["__key__"], s["probe.colour"].tolist(), int(s["length"])) for s in samples]


def right(numbers):
    return [(f"{number:06d}", colour(number), number + 1) for number in numbers]


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(("first", "second"), list(zip(SINKS, SINKS[1:] + SINKS[:1], strict=True)))
def test_old_and_new_fields_stay_together_through_kills_and_on_s3(source, bucket, first, second):
    entries = [member for number in range(5, 10) for member in members(f"{number:06d}", number)]
    write_tar(source / "00001.tar", [(name, b"junk" if name == "000006.png" else data) for name, data in entries])
    base, more = f"{bucket.url}/base", f"{bucket.url}/more"
    cli("run", *probe(source, base, output__type=first, filters__good__field="json.n", filters__good__min=2))
    before = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="base/")["Contents"]
    job = recaptioned(base, more, [n for n in range(14, -1, -1) if n != 11], output__type=second)
    for step in (24, 33):
        assert finish(start("run", *job, before=partial(die_at_step, step))) == -signal.SIGKILL
    cli("run", *job)
    numbers = [2, 3, 4, 5, 7, 8, 9, 10, 12, 13, 14]
    assert pairs(more) == right(numbers)
    report = status(more)
    assert (report["samples"]["written"], report["samples"]["skipped_by_reason"]) == (11, {"no row in input.join": 1})
    assert (report["extends"]["path"], report["extends"]["samples"]["filtered"]) == (base, 2)
    assert cli("verify", more, "--deep", "--repair").out.count("3 of 3 shards sound") == 2
    cli("export", more, "arrays")
    assert np.load("arrays/probe.colour.npy").tolist() == [colour(number) for number in numbers]
    assert np.load("arrays/length.npy").tolist() == [number + 1 for number in numbers]
    assert bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="base/")["Contents"] == before


def test_only_the_new_fields_are_stored_and_no_image_is_decoded(source, out, monkeypatch):
    cli("run", *probe(source, out))
    before = state_of(out)
    with monkeypatch.context() as patch:
        patch.delattr(images, "decode_image")
        cli("run", *recaptioned(out, "more", run__workers=0))
    assert list(read_tar(Path("more/00000.tar"))["000003"]) == ["length.npy"]
    page = Path(cli("report", "more").out.strip()).read_text()
    assert f"which extends {out}" in page and "probe.colour" in page and "<code>000001</code>xx<" in page
    assert state_of(out) == before


def test_a_chain_of_three_with_a_filter_may_be_moved_and_the_newer_name_wins(source, tmp_path):
    cli("run", *probe(source, "here/a"))
    cli("run", *extension("here/a", "here/b", filters__odd__field="key", filters__odd__include="*[13579]"))
    cli("run", *recaptioned("here/b", "here/c", [n for n in range(15) if n != 5]))
    shutil.move("here", "there")
    shutil.rmtree(source)
    assert pairs("there/c") == right([1, 3, 7, 9, 11, 13])
    assert [length for _, _, length in pairs("there/b")] == [9] * 5 + [10] * 2
    shutil.move("there/a", "apart")
    assert "which has been moved or replaced" in cli("status", "there/c", code=2).err


def test_the_first_output_alone_may_move_if_the_job_says_where_and_no_other_takes_its_place(source):
    cli("run", *probe(source, "a"))
    cli("run", *(job := recaptioned("a", "more")))
    shutil.move("a", "b")
    cli("run", *probe(source, "a"))
    assert "made at another time" in cli("run", *job, code=2).err
    assert "Nothing to encode" in cli("run", *job, *sets(output__extends="b")).out
    assert pairs("more") == right(range(15))


@pytest.mark.parametrize("cause", ["changed input", "repair"])
def test_a_shard_that_is_encoded_again_makes_its_extension_stale(source, out, cause):
    cli("run", *probe(source, out))
    cli("run", *(job := recaptioned(out, "more")))
    numbers = [*range(6), *range(9 if cause == "changed input" else 6, 15)]
    if cause == "repair":
        (out / "00001.tar").unlink()
        assert f"{out} is not whole" in cli("verify", "more", "--repair", code=1).err
        cli("verify", out, "--repair", code=1)
    else:
        write_tar(source / "00001.tar", members("000005", 5) + members("000009", 9))
    cli("run", *probe(source, out))
    assert status("more")["shards"]["stale"] == 1
    with pytest.raises(Exception, match=r"is stale: the shards 1 of .* were encoded again"):
        shardencode.Dataset("more")
    assert "is stale" in cli("export", "more", "arrays", code=1).err
    assert pairs("more", allow_unfinished=True) == right([*range(5), *range(10, 15)])
    assert "Encoded 1 shard" in cli("run", *job).out and pairs("more") == right(numbers)


def test_it_follows_an_output_that_is_unfinished_or_grows(source, out):
    cli("run", *probe(source, out), "--end-shard", 1)
    job = recaptioned(out, "more", range(16))
    assert "has not finished the shards 2" in cli("run", *job, code=2).err
    cli("run", *job, "--end-shard", 1)
    cli("run", *probe(source, out))
    cli("run", *job)
    write_tar(source / "00003.tar", members("000015", 15))
    assert "Nothing to encode" in cli("run", *job).out
    cli("run", *probe(source, out))
    with pytest.raises(Exception, match="1 of 4 shards are not done"):
        shardencode.Dataset("more")
    cli("run", *job)
    assert pairs("more") == right(range(16))


def test_a_picture_that_was_deleted_since_is_left_out_of_the_chain(tmp_path, out):
    folder = write_pictures(tmp_path / "in", ["a.png", "b.png", "c.png"])
    cli("run", *probe(folder, out, input__type="folder", input__missing_text="empty"))
    (folder / "b.png").unlink()
    cli("run", *extension(out, "more"))
    assert [key for key, _, _ in pairs("more")] == ["a.png", "c.png"]
    assert cli("status", "more", "--skipped").out == "00000\tb.png\tnot in the input any more\n"


def test_a_folder_keeps_the_shards_that_it_had(tmp_path, out):
    folder = write_pictures(tmp_path / "in", ["b.png", "c.png", "d.png"])
    first = probe(folder, out, input__type="folder", input__shard_size=2, input__missing_text="empty")
    cli("run", *first)
    write_pictures(folder, ["b.png", "c.png", "d.png", "a.png"])
    cli("run", *first)
    for length, name in enumerate("abcd", 1):
        (folder / f"{name}.txt").write_text("x" * length)
    cli("run", *extension(out, "more"))
    assert [(key, length) for key, _, length in pairs("more")] == [
        ("b.png", 2),
        ("c.png", 3),
        ("d.png", 4),
        ("a.png", 1),
    ]
    assert "Ready: 3 of 3" in cli("prepare", *first).out


def test_row_numbers_pair_samples_only_in_an_unchanged_input(out):
    def write(numbers):
        rows = [{"image": flat_png(number), "text": "x" * (number + 1)} for number in numbers]
        pq.write_table(pa.Table.from_pylist(rows), "a.parquet", compression="none")

    write([1, 2, 3])
    cli("run", *probe("a.parquet", out, input__type="parquet"))
    write([3, 1, 2])
    assert "could get the fields of others" in cli("run", *extension(out, "more"), code=2).err
    write([1, 2, 3])
    cli("run", *extension(out, "more"))
    assert [pair[1:] for pair in pairs("more")] == [pair[1:] for pair in right([1, 2, 3])]


def test_it_inherits_how_to_read_the_input_but_not_the_table_or_the_empty_captions(tmp_path, out):
    write_pictures(tmp_path / "in", ["a.png", "b.png"])
    Path("scores.csv").write_text("id,score\na.png,1\nb.png,2\n")
    Path("captions.csv").write_text("key,better\nb.png,bb\n")
    keys = {
        "input__type": "folder",
        "input__missing_text": "empty",
        "input__join": "scores.csv",
        "input__join_key": "id",
    }
    cli("run", *probe("in", out, **keys))
    Path("scores.csv").unlink()
    shutil.move("in", "moved")
    cli("run", *extension(out, "more", "--input", "moved", input__join="captions.csv", input__text="better"))
    assert [(key, length) for key, _, length in pairs("more")] == [("b.png", 2)]
    cli("run", *extension(out, "same", "--input", "moved"))
    assert [length for _, _, length in pairs("same")] == [0, 0]


def test_an_output_of_the_first_release_is_extended():
    with tarfile.open(ROOT / "tests/data/format-1/killed.tar.gz") as archive:
        archive.extractall(filter="data")
    cli("run", *extension("npy", "more", "--input", "in", "--start-shard", 0))
    samples = shardencode.Dataset("more", allow_unfinished=True)
    assert [(s["colour"].tolist(), int(s["length"])) for s in samples] == [(colour(0), 9), (colour(1), 9)]


@pytest.mark.slow
def test_an_adopted_tar_in_an_order_of_its_own_is_extended(out):
    with tarfile.open(GOLDEN / "expected/00000.tar") as archive:
        entries = [(member.name, archive.extractfile(member).read()) for member in archive]
    write_tar(out / "00000.tar", sorted(entries, reverse=True))
    cli("verify", "coyo", "--input", GOLDEN / "input", "--output", out, *MODELS, "--adopt")
    cli("run", *extension(out, "more"))
    stored, given = read_tar(out / "00000.tar"), read_tar(GOLDEN / "input/00000.tar")
    samples = list(shardencode.Dataset("more"))
    assert [sample["__key__"] for sample in samples] == sorted(given, reverse=True)
    for sample in samples:
        key = sample["__key__"]
        assert sample[F16].equal(stored[key][F16]) and sample["length"] == len(given[key]["txt"].decode().rstrip())


def test_wrong_outputs_to_extend_are_named(source, out):
    assert "which is not an output" in cli("run", *extension(source, "more"), code=2).err
    cli("run", *probe(source, out))
    assert "cannot extend itself" in cli("run", *extension(out, out), code=2).err
    write_tar(Path("other/a.tar"), members("a", 1))
    assert "has none of the shards" in cli("run", *extension(out, "more", "--input", "other"), code=2).err
    assert status(*extension(out, "more"))["shards"]["pending"] == 3


def test_it_does_not_fall_back_to_the_old_captions_for_lack_of_the_first_outputs_table(source, out):
    table = write_table("t.parquet", range(15), key=int)
    cli("run", *probe(source, out, input__join=table, input__join_key="key", input__text=["better", "txt"]))
    pq.write_table(pa.table({"key": list(range(15)), "other": [1] * 15}), "other.parquet")
    refusal = cli("run", *extension(out, "more", input__join="other.parquet", input__join_key="key"), code=2).err
    assert "took its captions from the column better" in refusal
    cli("run", *extension(out, "more"))
    assert pairs("more") == right(range(15))
