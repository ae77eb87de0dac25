"""A job, once it is built."""

import dataclasses
from pathlib import Path

import pytest
from support.commands import cli
from support.data import GOLDEN, MODELS

from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import Range
from shardencode.planning.setup import set_up_dry_run


def test_a_job_does_not_change():
    job = job_of(parse(["run", "coyo", "--input", str(GOLDEN / "input"), *map(str, MODELS), "--skip-upload"]))
    before = job.recipe()
    for part, key in ((job, "run"), (job.run, "workers"), (job.source, "path"), (job.encoders["f8"], "resolution")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, key, 1)
    with pytest.raises(TypeError):
        job.encoders["f8"] = None
    job.file.set(["output", "type"], "npy")
    recipe = set_up_dry_run(job, Range()).manifest["recipe"]
    assert job.recipe() == before and before["encoders.f8.fit"] is None and recipe["encoders.f8.fit"] == "crop"


def test_a_key_of_another_source_points_to_the_missing_type():
    Path("job.toml").write_text('[input]\ncaptions = "map.json"\n[output.fields]\ntxt = "input.text"')
    refusal = cli("run", "job.toml", "--input", ".", "--output", "out", code=2).err
    assert "input.type is not set" in refusal and 'Set input.type = "folder".' in refusal
    slip = cli("run", "job.toml", "--input", ".", "--output", "out", "--set", "input.txet=a", code=2).err
    assert "unknown key input." in slip
