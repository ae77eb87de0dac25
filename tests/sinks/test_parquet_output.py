import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import cli
from support.data import colour, flat_png, members, probe, write_tar
from support.inputs import passed_on


def test_the_parquet_card_keeps_the_splits_apart_after_a_failed_first_try(tmp_path, out):
    import datasets

    sizes = {"00000": 2, "00001": 0, "val_00000": 3, "val[b]": 1, "test": 0, "test-1": 1}
    for name, count in sizes.items():
        write_tar(tmp_path / f"in/{name}.tar", [m for number in range(count) for m in members(f"s{number}", number)])
    cli("run", *probe("in/00000.tar", out, output__type="parquet", input__text="blurb"), code=1)
    cli("run", *probe("in", out, output__type="parquet"))
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert loaded.num_rows == {"train": 2, "validation": 4, "test": 1}


def test_parquet_has_one_schema_though_a_shard_is_all_null(tmp_path, out):
    (tmp_path / "in").mkdir()
    for shard, score in enumerate([None, 0.5]):
        columns = {"jpg": [flat_png(shard)], "TEXT": ["x"], "score": pa.array([score], pa.float32())}
        pq.write_table(pa.table(columns), tmp_path / f"in/{shard}.parquet")
    (tmp_path / "in/2.parquet").write_bytes((tmp_path / "in/1.parquet").read_bytes()[:-20])
    stored = {"output__fields__c": "probe.colour", "output__fields__score": "input.score"}
    log = cli("run", *probe("in", out, input__type="parquet", output__type="parquet", **stored), code=1).err
    first, second = (pq.read_table(out / f"{shard}.parquet") for shard in range(2))
    assert first.schema == second.schema and second["score"].type == pa.float32() and "2.parquet is damaged" in log
    assert second.to_pylist() == [{"key": "1-000000", "c": colour(1), "score": 0.5}]


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        ({"x": [1]}, {"x": [2.0]}, 2),
        ({"y": [1]}, {"x": [2]}, "2"),
        ({"x": [1]}, {"y": [2]}, 0),
        ({"x": [None]}, {"x": ["a"]}, "a"),
    ],
)
def test_parquet_keeps_its_schema_when_the_first_input_is_gone(tmp_path, out, first, second, stored):
    (tmp_path / "in").mkdir()
    (tmp_path / "job.toml").write_text('input.type = "parquet"\noutput.type = "parquet"')
    for shard, columns in enumerate([first, second]):
        pq.write_table(pa.table(columns), tmp_path / f"in/{shard}.parquet")
        cli(
            "run", "job.toml", "--input", "in", "--output", out, "--set", "output.fields.x={value='input.x', default=0}"
        )
        (tmp_path / f"in/{shard}.parquet").unlink()
    old, new = (pq.read_table(out / f"{shard}.parquet") for shard in range(2))
    assert old.schema == new.schema and new["x"].to_pylist() == [stored]


def test_a_damaged_parquet_output_does_not_stop_the_other_shards(tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "job.toml").write_text('input.type = "parquet"\noutput = {type = "parquet", fields.x = "input.x"}')
    for shard in range(2):
        pq.write_table(pa.table({"x": [shard]}), tmp_path / f"in/{shard}.parquet")
    cli("run", "job.toml", "--input", "in", "--output", out, "--start-shard", 0)
    data = (out / "0.parquet").read_bytes()
    footer = int.from_bytes(data[-8:-4], "little")
    (out / "0.parquet").write_bytes(data[: -8 - footer] + bytes(footer) + data[-8:])
    cli("run", "job.toml", "--input", "in", "--output", out)
    assert pq.read_table(out / "1.parquet")["x"].to_pylist() == [1]


def test_parquet_keeps_arrays_of_differing_shapes(tmp_path, out):
    boxes = [[], [[1, 2, 3, 4], [5, 6, 7, 8]], [[9, 10]], [[], []], [[11], [12], [13]]]
    settings = {"output__type": "parquet", "output__fields__x__dtype": "float32"}
    assert [array.tolist() for array in passed_on(tmp_path, out, boxes, **settings)] == boxes
    assert pq.read_table(out / "00000.parquet")["x"].to_pylist() == boxes
    assert "number of dimensions" in passed_on(tmp_path, "flat", [[[1]], [2]], code=1, **settings)


@pytest.mark.parametrize(
    ("first", "second", "code"), [(5, 5.75, 1), ({"a": 1}, {"a": 1, "b": 2}, 1), (0.5, 6, 0), (0.5, float("nan"), 0)]
)
def test_parquet_changes_no_value_to_fit_the_first_shards_type(tmp_path, out, first, second, code):
    (tmp_path / "in").mkdir()
    for shard, value in enumerate([first, second]):
        pq.write_table(pa.table({"x": [value]}), tmp_path / f"in/{shard}.parquet")
    (tmp_path / "job.toml").write_text('input.type = "parquet"\noutput = {type = "parquet", fields.x = "input.x"}')
    log = cli("run", "job.toml", "--input", "in", "--output", out, code=code).err
    assert ("does not fit the column x" in log) == bool(code) != (out / "1.parquet").exists()


def test_a_raw_text_field_is_decoded_as_the_input_says(tmp_path):
    write_tar(tmp_path / "in/0.tar", [("a.txt", "café".encode("cp1252"))])
    (tmp_path / "job.toml").write_text('output = {type = "parquet", fields.txt = "input.txt"}\nrun.workers = 0')
    job = ["job.toml", "--input", "in", "--output", "out"]
    assert "input.encoding" in cli("run", *job, code=1).err
    cli("run", *job, "--set", "input.encoding=cp1252")
    assert pq.read_table("out/0.parquet")["txt"].to_pylist() == ["café"]
