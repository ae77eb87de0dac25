import pytest
from support.commands import cli, status
from support.data import members, probe, read_tar, receipts, write_shards, write_tar
from support.plans import written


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
    error = cli("run", *probe(source, out, "--start-shard", 0, "--end-shard", 2), code=2).err
    assert "lacks 1 of the shards asked for: 1." in error
    assert not out.exists()
    cli("run", *probe(pattern, out, input__allow_missing=True))
    assert status(out)["shards"] == {"total": 2, "done": 2, "failed": 0, "stale": 0, "pending": 0, "missing": 4}
    assert "4 shards missing: 1, 3-5" in cli("verify", out).out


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
