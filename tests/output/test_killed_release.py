"""Outputs that the first release left unfinished.

tests/data/format-1/killed.tar.gz has an input, a job, and an output of each type, and is never written again.
Shard 0 is done. The run was killed just before the receipt of shard 1, and while it gave names to the files of shard 2.
"""

import json
import os
import tarfile
from pathlib import Path

import pytest
from support.commands import cli, status
from support.data import ROOT, colour, data_files, members, write_tar
from support.outside import Outside

import shardencode
from shardencode import sinks


@pytest.fixture(autouse=True)
def unpacked(in_own_folder):
    with tarfile.open(ROOT / "tests/data/format-1/killed.tar.gz") as archive:
        archive.extractall(filter="data")
    for heartbeat in Path().glob("*/_shardencode/ranks/*"):
        os.utime(heartbeat, (0, 0))


def job(sink, output):
    return ["job.toml", "--output", output, "--set", f"output.type={sink}"]


@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.parametrize("sink", sinks.TYPES)
def test_it_is_finished_and_verified(request, sink, on_s3):
    output = sink
    if on_s3:
        bucket = request.getfixturevalue("bucket")
        output = bucket.upload(Path(sink), "out")
        begun = json.loads(Path(sink, "_shardencode/started/00002.json").read_text())["files"][-1]
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=f"out/{begun}")
    outside = Outside(output)
    (first,) = outside.true_receipts()
    assert status(*job(sink, output))["shards"]["pending"] == 3
    assert "Encoded 3 shards" in cli("run", *job(sink, output)).out and first in outside.true_receipts()
    assert not (on_s3 and outside.temporary_files())
    assert "8 samples written" in cli("verify", output, "--deep", "--repair").out and not outside.temporary_files()
    samples = [(sample["colour"].tolist(), sample["txt"]) for sample in shardencode.Dataset(output)]
    assert samples == [(colour(number), f"caption {number}") for number in range(8)]
    cli("run", *job(sink, "fresh"))
    assert outside.data_files().keys() == data_files(Path("fresh")).keys()


def test_files_that_it_wrote_are_replaced_and_removed():
    cli("prepare", *job("files", "files"))
    for shard in (0, 1):
        write_tar(Path(f"in/0000{shard}.tar"), members("new", shard))
    cli("run", *job("files", "files"), "--end-shard", 1)
    assert [os.listdir(f"files/colour/0000{shard}") for shard in (0, 1)] == [["new.npy"]] * 2
    assert len(Outside("files").true_receipts()) == 2
