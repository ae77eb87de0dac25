from support.commands import cli
from support.data import data_files, probe


def test_a_value_that_overflows_its_stored_dtype_fails_the_shard(source, out, monkeypatch):
    monkeypatch.setenv("PROBE_SCALE", "6000")  # Finite in float32, and for colours up to 10 in float16.
    log = cli("run", *probe(source, out, encoders__probe__dtype="float16"), code=1).err
    assert "not finite for 000011" in log and "precision" in log and list(data_files(out)) == ["00000.tar", "00001.tar"]


def test_an_integer_that_does_not_fit_is_an_error(source, out):
    assert "180, which does not fit int8" in cli("run", *probe(source, out, encoders__probe__dtype="int8"), code=1).err
    assert not data_files(out)
