"""A stage is slowed down on purpose, and the dry run and the report must name it."""

import re
import time
from pathlib import Path

import pytest
from support.commands import cli
from support.data import probe, write_shards

from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.stages import preparing, reading, rows

PAUSE = 0.02


def slowed(function):
    return lambda *arguments: time.sleep(PAUSE) or function(*arguments)


def slow_gpu(device, tensors):
    """It takes a batch at once, and the writer must wait for the result."""
    return tensors, slowed(lambda: PAUSE)


@pytest.fixture
def job(tmp_path):
    return probe(write_shards(tmp_path / "in", shards=1, each=40), "out", run__workers=0, run__batch_size=1)


@pytest.mark.parametrize(
    ("owner", "name", "slow", "limit"),
    [
        (reading, "_key_problem", slowed(reading._key_problem), "reading the input"),
        (preparing.Preparer, "_prepare", slowed(preparing.Preparer._prepare), "decoding and resizing"),
        (Device, "begin_batch", slowed(Device.begin_batch), "the encoders"),
        (Device, "copy_out", slow_gpu, "the encoders"),
        (rows.Rows, "__call__", slowed(rows.Rows.__call__), "serialising and sending"),
    ],
)
@pytest.mark.slow
def test_the_slow_stage_is_named(job, monkeypatch, owner, name, slow, limit):
    monkeypatch.setattr(owner, name, slow)
    assert f"limit      {limit}" in cli("run", *job, "--skip-upload").out
    assert not Path("out").exists()
    cli("run", *job)
    assert f"The limit was {limit}." in Path(cli("report", "out").out.strip()).read_text()


@pytest.mark.slow
def test_each_encoder_has_its_own_time(job, monkeypatch):
    monkeypatch.setenv("PROBE_SECONDS", str(PAUSE))
    job += ["--set", "encoders.quick.type=scale", "--set", "encoders.quick.field=json.n"]
    price = cli("run", *job, "--skip-upload").out
    slow, quick = map(float, re.search(r"encoders   probe ([\d.]+) ms, quick ([\d.]+) ms a sample", price).groups())
    assert slow >= 1000 * PAUSE > quick and not re.search(r"\de-\d", price)
    cli("run", *job)
    page = Path(cli("report", "out").out.strip()).read_text().partition("Time of each encoder")[2]
    assert re.findall(r'title="(\w+)"', page.partition("</section>")[0]) == ["probe", "quick"]
