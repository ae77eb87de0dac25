import pytest
import torch
from support.commands import cli
from support.data import data_files, probe, receipts

from shardencode.pipeline.runtime.device import Device


def test_out_of_memory_halves_the_batch(tmp_path, source, out, monkeypatch):
    cli("run", *probe(source, tmp_path / "clean"))
    monkeypatch.setenv("PROBE_FITS", "1")
    assert "goes on 1 samples at a time" in cli("run", *probe(source, out)).err
    assert data_files(out) == data_files(tmp_path / "clean")
    monkeypatch.setenv("PROBE_FITS", "0")
    assert "with a single sample" in cli("run", *probe(source, tmp_path / "none"), code=1).err


def test_a_batch_too_large_to_copy_to_the_device_is_halved(tmp_path, source, out, monkeypatch):
    def copy_in(device, tensor):
        if len(tensor) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return tensor

    cli("run", *probe(source, tmp_path / "clean"))
    monkeypatch.setattr(Device, "copy_in", copy_in)
    assert "goes on 1 samples at a time" in cli("run", *probe(source, out)).err
    assert data_files(out) == data_files(tmp_path / "clean")


@pytest.mark.parametrize("where", ["host_buffer", "copy_in", "wait"])
def test_a_fault_of_the_device_is_named_wherever_it_shows(source, out, monkeypatch, where):
    def fail(*_):
        raise RuntimeError("CUDA error: uncorrectable ECC error\nmore lines")

    replacement = ("copy_out", lambda _, tensors: (tensors, fail)) if where == "wait" else (where, fail)
    monkeypatch.setattr(Device, *replacement)
    assert "failed: CUDA error: uncorrectable" in cli("run", *probe(source, out), code=1).err and not receipts(out)
