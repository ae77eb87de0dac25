"""bfloat16, `.safetensors` files, and captions by line."""

import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.commands import cli, finish, start
from support.data import colour, data_files, flat_png, probe, read_tar, write_tar
from support.outputs import without_index

from shardencode import Dataset

COLOURS = torch.tensor([colour(number) for number in range(15)], dtype=torch.float32)


def job(source, name, dtype, **more):
    keys = {"encoders__probe__dtype": dtype, f'output__fields__"{name}"': "probe.colour", "run__workers": 0}
    return probe(source, "out", **keys, **more)


@pytest.mark.parametrize("sink", ["webdataset", "files"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("z.safetensors", "float16"), ("z.safetensors", "bfloat16"), ("z", "bf16"), ("z.pth", "bf16")]
)
def test_other_readers_get_the_values_in_that_format(source, sink, name, dtype, monkeypatch):
    monkeypatch.setenv("PROBE_SCALE", "1.01")
    cli("run", *job(source, name, dtype, output__type=sink))
    expected = (COLOURS * 1.01).to(torch.float16 if dtype == "float16" else torch.bfloat16)
    assert torch.stack([sample[name] for sample in Dataset("out")]).equal(expected)
    assert "sound" in cli("verify", "out", "--deep").out
    if sink == "webdataset":
        ((member, value),) = read_tar(Path("out/00000.tar"))["000003"].items()
    else:
        member, value = list(data_files(Path("out")).items())[3]
    if name == "z.pth":
        value = value if sink == "webdataset" else torch.load(Path("out", member), weights_only=True)
    else:
        assert member in ("z.safetensors", "z/00000/000003.safetensors")
        (value,) = safetensors.torch.load(value).values()
    assert value.dtype == expected.dtype and value.equal(expected[3])


def numpy_lacks_bfloat16():
    assert "ml_dtypes" not in sys.modules


def read_in_a_new_process(output):
    numpy_lacks_bfloat16()
    assert torch.stack([sample["z"] for sample in Dataset(output)]).equal(COLOURS.bfloat16())


def test_bfloat16_works_in_a_process_that_has_not_met_it(source):
    assert finish(start("run", *job(source, "z", "bf16"), before=numpy_lacks_bfloat16)) == 0
    assert finish(start("verify", "out", "--deep", before=numpy_lacks_bfloat16)) == 0
    for output in ("out", without_index("out")):
        assert finish(start("status", output, before=partial(read_in_a_new_process, output))) == 0


@pytest.mark.parametrize(("name", "sink"), [("z.npy", "webdataset"), ("z", "npy"), ("z", "parquet"), ("z", "csv")])
def test_bfloat16_is_refused_where_it_cannot_be_held(source, name, sink):
    assert "Store it as .safetensors or .pth" in cli("run", *job(source, name, "bf16", output__type=sink), code=2).err


def test_bfloat16_is_checked_and_not_exported_as_another_type(source, monkeypatch):
    monkeypatch.setenv("PROBE_SCALE", "inf")
    assert "probe.colour is not finite" in cli("run", *job(source, "z", "bf16"), code=1).err
    monkeypatch.delenv("PROBE_SCALE")
    cli("run", *job(source, "z", "bf16"))
    assert "which an .npy file cannot hold" in cli("export", "out", "arrays", code=2).err


@pytest.mark.parametrize(
    ("caption", "second"),
    [(b"one\r\n\r\ntwo\r\n", "two"), ("[a]\n{b}".encode("utf-16"), "{b}"), (b'["one", "two"]', "two"), (b"1\n2", "2")],
)
def test_a_line_of_a_text_is_a_field(tmp_path, caption, second):
    source = write_tar(tmp_path / "0.tar", [("a.png", flat_png(0)), ("a.txt", caption)])
    cli(
        "run",
        *probe(source, "out", input__text="txt.1", output__fields__txt="input.text", output__fields__c="probe.colour"),
    )
    assert [sample["txt"] for sample in Dataset("out")] == [second]
