"""Outputs that release 1.0 began from inputs that it read wrongly.

For each case the data has the input, the job, the output after its first shard, and all that 1.0 made of the input.
"""

import json
import tarfile
from pathlib import Path

import pytest
from support.commands import cli, status
from support.data import ROOT, data_files

import shardencode

FAULTS = {
    "folder": ["12-bit", "spaces", ".cls", "label", ".apng", ".txt.gz", "LFS", "metadata files", "split train"],
    "csv": ["list of captions", "share an id"],
    "headers": ["file name"],
    "tars": ["not unpacked", "split", "share an id"],
    "parquet": ["failed downloads", "split"],
    "numbers": ["empty last cell"],
}


def samples(output, split=None):
    return [
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in sample.items()}
        for sample in shardencode.Dataset(output, split=split)
    ]


@pytest.mark.parametrize("case", FAULTS)
def test_it_goes_on_as_it_began_with_a_warning(case, monkeypatch):
    with tarfile.open(ROOT / "tests/data/format-1/layouts.tar.gz") as archive:
        archive.extractall(filter="data")
    monkeypatch.chdir(case)
    finished = {name: Path("out", name).stat().st_ino for name in data_files(Path("out"))}
    result = cli("run", "job.toml", "--output", "out")
    warnings = [line for line in (result.out + result.err).splitlines() if "begun by a release" in line]
    assert [fault for fault in FAULTS[case] if not any(fault in line for line in warnings)] == []
    whole = json.loads(Path("whole.json").read_text())
    assert {split: samples("out", split) for split in whole} == whole
    assert finished == {name: Path("out", name).stat().st_ino for name in finished}
    assert (shards := status("out")["shards"])["done"] == shards["total"]

    result = cli("run", "job.toml", "--output", "new")
    assert "begun by a release" not in result.out + result.err and samples("new") != samples("out")
