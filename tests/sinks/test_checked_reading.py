"""Every reader notices a damaged byte, and reads little more than it is asked for."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.commands import cli
from support.data import data_files, receipts
from support.outputs import data_bytes, flip, note_reads, numbered, numbered_job, values, without_index

from shardencode import Dataset, Loader, sinks
from shardencode.errors import Error
from shardencode.sinks import parquet


def check(sample, width=3):
    number = sample["n"]
    assert (sample["__key__"], sample["txt"]) == (f"{number:06d}", f'a "{number}"')
    assert np.array_equal(sample["v"], values(number, width))


def samples_of(loader):
    return ({name: column[at] for name, column in batch.items()} for batch in loader for at in range(len(batch["n"])))


def loaded(output, **settings):
    """Without an index, making the Loader may meet the damage, so that waits for the first sample too."""
    yield from samples_of(Loader(output, 2, **settings))


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("sink", sinks.TYPES)
def test_a_flipped_bit_anywhere_names_its_file(tmp_path, sink, has_index):
    output = numbered(tmp_path, sink, [4])
    output = output if has_index else without_index(output)
    names = [name for name in data_files(output) if name != "README.md"][:4]
    for name in names:
        size = (output / name).stat().st_size
        for offset in {*range(0, size, max(size * len(names) // 24, 1)), size - 1}:
            flip(output / name, offset)
            for samples in (Dataset(output), loaded(output, num_workers=offset % 2)):
                with pytest.raises(Error, match=rf"(?s){re.escape(name)} is damaged.*verify {output} --deep --repair"):
                    for sample in samples:
                        check(sample)
            flip(output / name, offset)
    assert len(list(Dataset(output))) == 4


@pytest.mark.parametrize("block", [1, 7, 128, 1 << 20])
def test_an_export_notices_a_flipped_bit_wherever_its_reads_end(tmp_path, block, monkeypatch):
    output = numbered(tmp_path, "npy", [4])
    monkeypatch.setattr("shardencode.storage.base._BLOCK", block)
    for name in data_files(output):
        size = (output / name).stat().st_size
        for offset in {0, size // 2, size * 3 // 4, size - 1}:
            flip(output / name, offset)
            assert f"{name} is damaged" in cli("export", output, "arrays", code=1).err
            flip(output / name, offset)
    cli("export", output, "arrays")
    assert np.array_equal(np.load("arrays/v.npy"), [values(number, 3) for number in range(4)])


@pytest.mark.parametrize("sink", ["webdataset", "npy", "parquet"])
@pytest.mark.slow
def test_damage_in_a_large_file(tmp_path, sink, monkeypatch):
    """With an index, no wrong sample is given. Without one the error comes later, and still comes."""
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1 << 20)
    job = numbered_job(tmp_path, sink, [60], width=40_000)
    cli("run", *job)
    new = tmp_path / "out"
    old, name = without_index(new), max(receipts(new)[0]["files"], key=lambda file: file["size"])["name"]
    for output in (new, old):
        flip(output / name, 2_000_000)
        for samples in (Dataset(output), loaded(output)):
            with pytest.raises(Error, match=f"{name} is damaged"):
                for sample in samples:
                    if output == new:
                        check(sample, 40_000)
        assert f"{name} is damaged" in cli("export", output, "arrays", code=1).err
        assert not list(Path().glob("arrays/[!.]*"))
    cli("verify", new, "--deep", "--repair", code=None)
    cli("run", *job)
    cli("export", new, "arrays")
    assert np.array_equal(np.load("arrays/v.npy"), [values(number, 40_000) for number in range(60)])


def test_a_loader_checks_an_old_shard_of_which_it_needs_only_the_start(tmp_path):
    output = without_index(numbered(tmp_path, "webdataset", [60], width=40_000))
    flip(output / "00000.tar", -50_000)
    for rank in range(3):
        with pytest.raises(Error, match=r"00000\.tar is damaged"):
            list(Loader(output, 4, rank=rank, world_size=3))


def test_a_damaged_index_is_named_and_a_missing_one_is_done_without(tmp_path, caplog):
    output = numbered(tmp_path, "webdataset", [4])
    (index,) = output.glob("_shardencode/index/*")
    assert [file["name"] for file in receipts(output)[0]["files"]] == ["00000.tar"]  # Release 1.0 takes all for data.
    flip(index, 30)
    with pytest.raises(Error, match=f"{index.name} is damaged"):
        list(Dataset(output))
    assert index.name in cli("verify", output, "--deep", code=1).out
    index.unlink()
    assert [sample["n"] for sample in Dataset(output)] == [0, 1, 2, 3] and f"{index.name} is missing" in caplog.text


@pytest.mark.parametrize("sink", sinks.TYPES)
@pytest.mark.slow
def test_readers_share_a_shards_bytes_and_skip_other_fields(tmp_path, sink, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1 << 18)
    output = numbered(tmp_path, sink, [64], width=70_000)
    size, reads = data_bytes(output), note_reads(monkeypatch)
    for rank in range(16):
        for sample in Dataset(output, rank=rank, world_size=16):
            check(sample, 70_000)
    assert size <= sum(reads) < 1.2 * size
    reads.clear()
    assert [sample["n"] for sample in Dataset(output, fields=["n"])] == list(range(64))
    assert sum(reads) < (0.3 if sink == "parquet" else 0.02) * size


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.slow
def test_parquet_is_held_a_row_group_at_a_time(tmp_path, monkeypatch, has_index):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1 << 19)
    output = numbered(tmp_path, "parquet", [200], width=50_000)
    dataset, before = Dataset(output if has_index else without_index(output)), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        most = max(pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0] for _ in dataset)
    finally:
        tracemalloc.stop()
    assert most < data_bytes(output) / 3
