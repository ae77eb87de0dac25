from support.commands import cli

from shardencode.cli.arguments import job_file_of
from shardencode.cli.parser import parse


def test_one_flag_replaces_the_model_that_the_encoders_share():
    file = job_file_of(parse(["run", "flux", "--model", "mine", "--set", "encoders.vae.model=other"]))
    assert [table["model"] for table in file.section("encoders").values()] == ["other", "mine", "mine"]
    assert "coyo names 3" in cli("run", "coyo", "--model", "mine", code=2).err
