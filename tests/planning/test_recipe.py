import json
import shlex
import shutil

from support.commands import cli
from support.data import PROBE, members, probe, write_tar
from support.plans import written

import shardencode


def test_an_older_recipe_takes_defaults_and_a_newer_format_is_refused(source, out):
    cli("run", *probe(source, out, "--start-shard", 0))
    path = out / "_shardencode/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["recipe"]["input.apply_exif"]
    path.write_text(json.dumps(manifest))
    assert "input.apply_exif = true" in cli("run", *probe(source, out, input__apply_exif=False), code=2).err
    cli("run", *probe(source, out))
    path.write_text(json.dumps(manifest | {"format": 4}))
    for command in (["run", *probe(source, out)], ["status", out]):
        assert "has format 4" in cli(*command, code=2).err


def test_an_edited_encoder_is_another_recipe_unless_vouched_for(tmp_path, source, out):
    for name in ("probe.toml", "probe.py"):
        shutil.copy(PROBE.with_name(name), tmp_path)
    cli("run", *probe(source, out, "--start-shard", 0))
    own, code = ["probe.toml", "--input", source, "--output", out], (tmp_path / "probe.py").read_text()
    (tmp_path / "probe.py").write_text(f"{code}\n# A comment changes nothing.\n")
    cli("run", *own, "--start-shard", 1)
    (tmp_path / "probe.py").write_text(code.replace("* 20", "* 21"))
    log = cli("run", *own, code=2).err
    cli("run", *own, *log.split()[-2:])
    assert "encoders.probe.code_hash" in log and len(written(out)) == 3


def test_a_whole_number_is_the_same_setting_as_its_float(tmp_path, source, out):
    (tmp_path / "mine.py").write_text(PROBE.with_suffix(".py").read_text().replace("filler: int", "filler: float"))
    cli("run", *probe(source, out, encoders__probe__type="mine.py:Probe"))
    again = probe(source, out, encoders__probe__type="mine.py:Probe", encoders__probe__filler=0.0)
    assert "Nothing to encode" in cli("run", *again).out


def test_naming_one_of_two_captions_of_a_late_shard_keeps_the_finished_ones(source, out):
    write_tar(source / "00002.tar", [*members("late", 20), ("late.caption", b"a rival")])
    job = probe(source, out, output__fields__txt="input.text", output__fields__c="probe.colour", run__workers=0)
    cli("run", *job, "--start-shard", 0, "--end-shard", 1)
    assert "has two captions" in cli("run", *job, code=2).err
    assert "input.text = unset" in cli("run", *job, "--set", "input.text=txt.0", code=2).err
    way_out = shlex.split(cli("run", *job, "--set", "input.text=caption", code=2).err.splitlines()[-1])[-2:]
    assert "Encoded 1 shard" in cli("run", *job, *way_out).out
    assert [sample["txt"] for sample in shardencode.Dataset(out)] == [*(f"caption {n}" for n in range(10)), "a rival"]
    assert "input.text = [" in cli("run", *job, "--set", "input.text=txt", code=2).err
