import json
import shutil

from support.commands import cli
from support.data import PROBE, probe
from support.plans import written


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
