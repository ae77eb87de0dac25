"""A Parquet file that is cut into several shards."""

import os
from pathlib import Path

import pytest
from support.commands import cli, sets, status
from support.layouts import RED, csv_of, flat, parquet_of, texts, write

import shardencode
from shardencode.options import build
from shardencode.sources.parquet import ParquetSource
from shardencode.storage.s3 import S3Store


def write_rows(count, group, key=None, name="set.parquet"):
    rows = [{"text": f"row {n}"} | ({"key": key(n)} if key else {}) for n in range(count)]
    write({name: parquet_of(rows, row_group_size=group)})


def samples(out="out"):
    return [(sample["__key__"], sample["txt"]) for sample in shardencode.Dataset(out)]


@pytest.mark.parametrize("key", [None, str, lambda n: str(n // 3), lambda n: str(n % 7)])
def test_pieces_have_the_samples_and_keys_of_the_whole_file(key):
    write_rows(22, 4, key)
    texts("parquet", out="whole")
    texts("parquet", input__shard_size=8)
    assert (status("whole")["shards"]["total"], status("out")["shards"]["done"]) == (1, 3)
    assert samples() == samples("whole") and len(dict(samples())) == 22


@pytest.mark.parametrize(("files", "rows", "shards"), [(1, 8000, 8), (1, 900, 1), (64, 4000, 64)])
def test_by_default_only_files_that_are_too_few_to_share_are_cut(files, rows, shards):
    write_rows(rows, 100)
    write({f"{n}.parquet": Path("in/set.parquet").read_bytes() for n in range(files - 1)})
    assert len(build(ParquetSource, {"path": "in"}, "input").plan([], list).shards) == shards


def test_an_output_keeps_its_cuts_and_a_rewritten_file_loses_and_doubles_nothing():
    write_rows(12, 2)
    texts("parquet", out="whole")
    texts("parquet", input__shard_size=4)
    for out in ("whole", "out"):
        assert "Nothing to encode" in texts("parquet", out=out, input__shard_size=2)
    for count, group in ((19, 3), (17, 4)):
        write_rows(count, group)
        texts("parquet", input__allow_missing=count < 19)  # Fewer row groups leave a piece empty.
        assert samples() == [(f"set-{n:06d}", f"row {n}") for n in range(count)]
    write({"set.parquet": Path("in/set.parquet").read_bytes()[:-9]})
    assert "damaged" in texts("parquet", code=1) and len(list(Path("out").glob("*.tar"))) >= 5


def test_pieces_share_their_files_table_and_an_extension_has_the_same_pieces():
    for name in "ab":
        write_rows(6, 2, str, f"{name}.parquet")
        write({f"{name}.csv": csv_of([{"key": n, "better": f"{name}{n}"} for n in range(6)])}, "tables")
    texts("parquet", input__shard_size=2)
    Path("more.toml").write_text('input.type = "parquet"\nrun.workers = 0\noutput.fields.better = "input.better"')
    cli("run", "more.toml", "--input", "in", "--output", "more", *sets(output__extends="out", input__join="tables"))
    got = [(sample["txt"], sample["better"]) for sample in shardencode.Dataset("more")]
    assert got == [(f"row {n}", f"{name}{n}") for name in "ab" for n in range(6)]


@pytest.mark.slow
def test_eight_ranks_download_one_file_once(bucket, monkeypatch):
    rows = [{"key": str(n), "image": flat(RED) + os.urandom(10_000), "text": "red"} for n in range(400)]
    write({"set.parquet": (data := parquet_of(rows, row_group_size=10))})
    url, fetched, read_range = bucket.upload(Path("in"), "set"), [], S3Store.read_range
    monkeypatch.setattr(S3Store, "read_range", lambda *all: fetched.append(all[3] - all[2]) or read_range(*all))
    job = 'input = {type = "parquet", shard_size = 50}\nrun.workers = 0\noutput.fields = {png = "input.image"}'
    Path("job.toml").write_text(job)
    cli("prepare", "job.toml", "--input", url, "--output", "out")
    for rank in range(8):
        cli("run", "job.toml", "--input", url, "--output", "out", "--rank", f"{rank}/8")
        assert len(list(Path("out").glob("*.tar"))) == rank + 1
    assert len(shardencode.Dataset("out")) == 400 and len(data) * 0.99 < sum(fetched) < len(data) * 1.1
