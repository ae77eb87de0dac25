import numpy as np
import pyarrow.parquet as pq
import pytest
from support.commands import cli
from support.data import probe
from support.inputs import passed_on


@pytest.mark.parametrize("sink", ["webdataset", "files", "npy", "csv"])
@pytest.mark.parametrize("first", ["text", 5])
def test_a_passed_through_value_comes_back_as_it_was(tmp_path, out, sink, first):
    values = [first, None, "null", 123, "123", True, "true", "", [1, "a"], {"b": 0.5}]
    assert repr(passed_on(tmp_path, out, values, output__type=sink)) == repr(values)


def test_a_list_is_not_stored_as_text_under_an_arrays_extension(tmp_path, out):
    assert "Give that field a dtype" in passed_on(tmp_path, out, [[1], [2]], code=2, name="x.npy")


@pytest.mark.parametrize("sink", ["npy", "parquet", "files"])
def test_files_of_several_parts_are_whole(source, out, sink):
    cli("run", *probe(source, out, output__type=sink, encoders__probe__filler=700_000, output__part_mb=5))
    cli("verify", out, "--deep")
    expected = np.arange(5, 10)[:, None] + np.arange(700_001, dtype=np.float32)
    if sink == "npy":
        stored = np.load(out / "00001.probe.filler.npy", mmap_mode="r")
    elif sink == "parquet":
        stored = np.stack(pq.read_table(out / "00001.parquet")["probe.filler"].to_numpy())
    else:
        stored = np.stack([np.load(path) for path in sorted(out.glob("probe.filler/00001/*.npy"))])
    np.testing.assert_array_equal(stored, expected)
