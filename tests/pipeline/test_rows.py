from pathlib import Path

import pytest
from support.commands import cli
from support.data import data_files, probe, receipts


def test_a_value_that_overflows_its_stored_dtype_fails_the_shard(source, out, monkeypatch):
    monkeypatch.setenv("PROBE_SCALE", "6000")  # Finite in float32, and for colours up to 10 in float16.
    log = cli("run", *probe(source, out, encoders__probe__dtype="float16"), code=1).err
    assert "not finite for 000011" in log and "precision" in log and list(data_files(out)) == ["00000.tar", "00001.tar"]


def test_an_integer_that_does_not_fit_is_an_error(source, out):
    assert "180, which does not fit int8" in cli("run", *probe(source, out, encoders__probe__dtype="int8"), code=1).err
    assert not data_files(out)


_RAGGED = """
import numpy as np
import shardencode

class Ragged(shardencode.Encoder):
    def prepare(self, sample):
        return np.zeros(SHAPES[int(sample.key) % 2], np.float32)

    def encode(self, batch):
        return batch
"""


@pytest.mark.parametrize(
    ("shapes", "sink", "result"),
    [
        ([(2, 3), (2, 4)], "webdataset", [2, -1]),
        ([(2, 3), (2, 3)], "webdataset", [2, 3]),
        ([(2, 3), (2, 4)], "npy", "has the shape (2, 4) for 000001, and (2, 3) before it"),
        ([(2, 3), (6,)], "webdataset", "has the shape (6,) for 000001, and 2 axes before it"),
    ],
)
def test_the_receipt_has_the_shape_that_all_samples_share(source, out, shapes, sink, result):
    Path("ragged.py").write_text(f"SHAPES = {shapes}{_RAGGED}")
    Path("job.toml").write_text(
        f"[encoders.own]\ntype = 'ragged.py:Ragged'\n[output]\ntype = '{sink}'\n[run]\nworkers = 0"
    )
    is_refused = isinstance(result, str)
    log = cli("run", "job.toml", "--input", source / "00000.tar", "--output", out, code=int(is_refused)).err
    if is_refused:
        assert result in log and not data_files(out)
    else:
        assert [form["shape"] for form in receipts(out)[0]["fields"].values() if "shape" in form] == [result]
