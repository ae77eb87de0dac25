import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import cli, status
from support.data import members, probe, read_tar, receipts, write_pictures, write_tar
from support.layouts import RED, TABLES, csv_of, flat, run, skipped, tar_of, texts, write, written
from support.tables import write_table

import shardencode
from shardencode.job.building import build_job
from shardencode.job.file import JobFile
from shardencode.planning.input import Input
from shardencode.sources.tars import TarSource

BACKWARDS = range(14, -1, -1)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def joined(source, out, table, **more):
    return probe(source, out, input__join=table, **{"input__text": "better", "run__workers": 0} | more)


def lengths(out):
    """By sample number, the length of the caption that was encoded."""
    samples = (sample for path in sorted(out.glob("*.tar")) for sample in read_tar(path).items())
    return {int(key): int(fields["probe.letters.npy"]) // 20 for key, fields in samples}


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("t.parquet", {}),
        ("t.parquet", {"key": int}),
        ("t.parquet", {"key": float}),
        ("t.jsonl", {"key": int}),
        ("t.csv", {}),
        ("t.tsv.gz", {"sep": "\t"}),
        ("t.csv", {"key": float, "sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}),
        ("t.TSV", {"key": int, "sep": "\t", "encoding": "utf-16", "header": ["Key", "Better", "Score"]}),
    ],
)
def test_each_sample_gets_its_own_row_however_the_table_is_saved(source, out, name, more):
    cli("run", *joined(source, out, write_table(name, BACKWARDS, **more), filters__g__field="score", filters__g__min=2))
    assert lengths(out) == {number: number + 1 for number in range(4, 15)}


def test_a_title_and_empty_rows_do_no_harm_and_a_column_may_be_stored(source, out):
    Path("t.csv").write_text("Scores\n\nid,score\n" + "".join(f"{n},{n}.5\n,\n" for n in range(15)))
    field = '{value = "input.score", dtype = "float32"}'
    Path("job.toml").write_text(f'[input]\njoin = "t.csv"\njoin_key = "id"\n[output.fields]\nscore = {field}')
    cli("run", "job.toml", "--input", source, "--output", out)
    assert [sample["score.npy"] for sample in read_tar(out / "00001.tar").values()] == [5.5, 6.5, 7.5, 8.5, 9.5]


@pytest.mark.parametrize("path", ["t", "t/*.parquet", "t/{00000..00002}.parquet", "t/{shard}.parquet"])
def test_a_table_for_each_shard_may_repeat_the_keys_of_others(tmp_path, out, path):
    for shard in range(3):
        write_tar(tmp_path / f"in/0000{shard}.tar", members("000000", shard))
        write_table(f"t/0000{shard}.parquet", [shard], key=lambda _: 0)
    cli("run", *joined("in", out, path))
    assert [read_tar(out / f"0000{n}.tar")["000000"]["probe.letters.npy"] for n in range(3)] == [20, 40, 60]


def test_files_with_other_names_are_the_parts_of_one_table(source, bucket, out):
    write_table("t/part-a.parquet", range(0, 15, 2))
    write_table("t/part-b.csv", range(1, 15, 2))
    cli("run", *joined(source, out, bucket.upload(Path("t"), "tables")))
    assert lengths(out) == {number: number + 1 for number in range(15)}


def test_a_sample_without_a_row_is_counted_and_keeps_no_old_caption(source, out):
    write_table("t.csv", [n for n in range(15) if n != 6], header=["key", "txt", "png"])
    cli("run", *joined(source, out, "t.csv", input__text="txt"))
    assert lengths(out) == {number: number + 1 for number in range(15) if number != 6}
    assert cli("status", out, "--skipped").out == "00001\t000006\tno row in input.join\n"
    assert status(out)["samples"]["notes"] == {"no row in input.join": 1}


def test_keys_that_differ_only_in_their_zeros_stay_apart_or_are_refused(tmp_path, out):
    write_tar(tmp_path / "in/0.tar", members("007", 0) + members("7", 1))
    Path("t.csv").write_text("key,better\n7,a\n007,bbb\n")
    cli("run", *joined("in", out, "t.csv"))
    assert {key: fields["probe.letters.npy"] for key, fields in read_tar(out / "0.tar").items()} == {"007": 60, "7": 20}
    Path("t.csv").write_text("key,better\n7,a\n")
    assert "fits both the samples '007' and '7'" in cli("run", *joined("in", "other", "t.csv"), code=2).err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "key,better\n1,a\n2,b\n1,c\n", "2 rows with the key '1'"),
        ("t.csv", "name,better\n1,a\n", "has no column key: it starts with 'name,better'"),
        ("t.csv", "key,better\n1,a, b\n", "too many cells: line 2"),
        ("t.csv", "key,better\n1.png,a\n", "keys like '000000', '000001', '000002', and the table like '1.png'"),
        ("t.jsonl", '{"name": 1, "better": "a"}', "its columns are name, better"),
        ("t.jsonl", '{"key": 1e17}', "as a float, which has lost digits"),
        ("t.jsonl", '{"key": 1}\n[1]', "t.jsonl lists [1], and not objects"),
        ("t.parquet", "junk", "t.parquet is damaged or not Parquet"),
        ("absent.csv", None, "input.join finds no table"),
    ],
)
def test_a_wrong_table_is_refused_and_may_be_corrected(source, out, name, text, message):
    if text:
        Path(name).write_text(text)
    assert message in cli("run", *joined(source, out, name), code=2).err and receipts(out) == []
    cli("run", *joined(source, out, write_table(name, BACKWARDS)))
    assert len(lengths(out)) == 15


def test_a_changed_table_makes_just_those_shards_stale_whose_rows_have_changed(source, out, monkeypatch):
    job = joined(source, out, table := write_table("t.csv", range(15)))
    cli("run", *job)
    with monkeypatch.context() as patch:
        patch.delattr(TarSource, "read")  # The comparison reads no input.
        write_table(table, range(20, -1, -1))
        assert "Nothing to encode" in cli("run", *job).out
        table.write_text(table.read_text().replace("000006,xxxxxxx,", "000006,xx,"))
        assert (status(out)["shards"]["done"], status(out)["shards"]["stale"]) == (2, 1)
    assert "Encoded 1 shard" in cli("run", *job).out and lengths(out)[6] == 2
    assert len(list(Path().glob("shardencode-joins-*/*.sqlite"))) == 1


def test_only_the_columns_that_the_job_reads_make_it_stale_and_a_filter_may_then_empty_a_shard(source, out):
    Path("job.toml").write_text('[filters.g]\nfield = "score"\nmin = 0\n[output.fields]\ntxt = "input.txt"')
    job = ["job.toml", "--input", source, "--output", out, "--set", "input.join=t.csv"]
    Path("t.csv").write_text("key,score,other\n" + "".join(f"{n},1,a\n" for n in range(15)))
    cli("run", *job)
    Path("t.csv").write_text("key,score,other,caption\n" + "".join(f"{n},1,b,c\n" for n in range(15)))
    assert "Nothing to encode" in cli("run", *job).out
    Path("t.csv").write_text("key,score\n" + "".join(f"{n},1\n" for n in range(5, 15)))
    assert "Restore its input or table" in cli("run", *job, code=1).err and len(read_tar(out / "00000.tar")) == 5
    Path("t.csv").write_text("key,score\n" + "".join(f"{n},{-1 if n < 5 else 1}\n" for n in range(15)))
    assert "Encoded 1 shard" in cli("run", *job).out and read_tar(out / "00000.tar") == {}


def test_a_second_caption_that_the_job_does_not_choose_stops_the_run(source, out):
    Path("t.csv").write_text("key,caption\n0,caption 0\n1,another\n")
    result = cli("run", *probe(source, out, input__join="t.csv", run__workers=0), code=2)
    assert "000001 has two captions: .txt is 'caption 1', and caption is 'another'" in result.err


def test_a_joined_column_does_not_get_the_type_of_the_one_that_it_replaces(out):
    pq.write_table(pa.table({"key": ["000003"], "score": [1]}), "in.parquet")
    Path("job.toml").write_text('[input]\ntype = "parquet"\n[output]\ntype = "parquet"\nfields.score = "input.score"')
    cli("run", "job.toml", "--input", "in.parquet", "--output", out, "--set", f"input.join={write_table('t.csv', [3])}")
    assert pq.read_table(out / "in.parquet")["score"].to_pylist() == ["1.5"]


def test_a_shard_whose_table_is_gone_stays_finished_or_fails_alone(source, out):
    for shard in (0, 1):
        write_table(f"t/0000{shard}.csv", range(5 * shard, 5 * shard + 5))
    assert "has no table named 00002" in cli("run", *joined(source, out, "t"), code=1).err
    write_table("t/00002.csv", range(10, 15))
    os.remove("t/00000.csv")
    result = cli("run", *joined(source, out, "t"))
    assert "the shards 0 stay as they are" in result.err and len(lengths(out)) == 15


def test_a_folders_keys_are_its_paths(tmp_path, out):
    write_pictures(tmp_path / "in", ["a/1.jpg", "b/1.jpg"])
    Path("t.csv").write_text("image,better\nb/1.jpg,bb\na/1.jpg,a\n")
    cli("run", *joined("in", out, "t.csv", input__type="folder", input__join_key="image"))
    assert [sample["probe.letters.npy"] for sample in read_tar(out / "00000.tar").values()] == [20, 40]


def test_an_image_without_metadata_is_encoded_once_it_has_a_joined_caption():
    write({f"{name}.png": flat(RED) for name in "abc"} | {"metadata.csv": "file_name,text\na.png,old\n"})
    for names in ("ab", "abc"):
        Path("t.csv").write_text("key,text\n" + "".join(f"{name}.png,{name}\n" for name in names))
        run("folder", input__join="t.csv")
        assert written() == {f"{name}.png": (RED, name) for name in names} and not skipped()


def stored_texts(out):
    return [sample["txt"] for sample in shardencode.Dataset(out)]


@pytest.mark.parametrize("kind", ["folder", "webdataset"])
def test_the_keys_that_export_writes_join_back(kind):
    files = {"1.png": flat(RED), "1.txt": "old"}
    in_folder = files | {f"in/{name}": data for name, data in files.items()}
    write(in_folder if kind == "folder" else dict.fromkeys(["a.tar", "b.tar"], tar_of(files)))
    run(kind)
    cli("export", "out", "arrays")
    keys = list(json.loads(Path("arrays/index.json").read_text()))
    assert keys == (["in/1.png", "in/in/1.png"] if kind == "folder" else ["a/1", "b/1"])
    Path("t.csv").write_text(csv_of([{"key": key, "better": key} for key in keys]))
    texts(kind, os.path.abspath("in"), "joined", input__join="t.csv", input__text="better")
    assert stored_texts("joined") == keys


@pytest.mark.parametrize("form", TABLES)
def test_a_column_of_shards_tells_equal_keys_apart(form):
    write(dict.fromkeys(["00001.tar", "00002.tar"], tar_of({"007.txt": "old"})))
    as_saved = int if form == "csv" else str
    rows = [{"key": as_saved("007"), "shard": as_saved(name), "better": f"of {name}"} for name in ("00002", "00001")]
    write({f"t.{form}": TABLES[form](rows)}, ".")
    texts("webdataset", input__join=f"t.{form}", input__text="better")
    assert stored_texts("out") == ["of 00001", "of 00002"]


def opened_join(source, table):
    """What reads a shard's joined captions, as a rank that has begun does."""
    settings = {"path": str(source), "join": str(table), "text": "better"}
    job = build_job(JobFile("job", {"input": settings, "output": {"path": "out", "fields": {"txt": "input.text"}}}))
    shards = (input := Input.of(job)).plan([], list).shards
    return lambda number: [len(record.fields["better"]) for record in input.read(shards[number], job.run, Counter())]


def indexes():
    return list(Path().glob("shardencode-joins-*/*.sqlite"))


@pytest.mark.parametrize("kept", [None, 0, 5000, -100])
def test_an_index_that_is_deleted_or_cut_short_heals_in_this_run_and_the_next(source, kept):
    table = write_table("t.csv", range(300))
    for read in (opened_join(source, table), opened_join(source, table)):
        for shard in range(3):
            assert read(shard) == list(range(5 * shard + 1, 5 * shard + 6))
            for path in indexes():
                if kept is None:
                    shutil.rmtree(path.parent)
                else:
                    os.truncate(path, len(path.read_bytes()[:kept]))


def test_a_second_job_with_an_edited_table_does_not_break_the_first(source):
    first = opened_join(source, table := write_table("t.csv", range(15)))
    assert first(0) == [1, 2, 3, 4, 5]
    table.write_text(csv_of([{"key": n, "better": "x"} for n in range(15)]))
    assert (opened_join(source, table)(1), first(1), len(indexes())) == ([1] * 5, [6, 7, 8, 9, 10], 1)


@pytest.mark.parametrize("form", TABLES)
def test_the_index_holds_only_the_columns_that_are_read(source, form):
    write({f"t.{form}": TABLES[form]([{"key": n, "better": "x", "notes": "y" * 50_000} for n in range(15)])}, ".")
    assert opened_join(source, f"t.{form}")(0) == [1] * 5 and indexes()[0].stat().st_size < 50_000
