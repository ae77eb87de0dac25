"""What a release promises: its public surface, its stored format, and that it installs."""

import dataclasses
import inspect
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import import_module
from pathlib import Path

import pytest
from support.commands import cli, status
from support.data import GOLDEN_MODELS, ROOT, data_files, probe

import shardencode
from shardencode import encoders, sinks, sources
from shardencode.cli.parser import build_parser
from shardencode.job.fields import FieldOptions
from shardencode.job.filters import Filter
from shardencode.options import RunOptions, keys_of
from shardencode.sources.join.tables import JoinOptions

SEER = """
import numpy, shardencode

class Seer(shardencode.Encoder):
    def prepare(self, sample):
        number = int(sample.key)
        assert (sample.text, sample.meta) == (f"caption {number}", {"n": number})
        assert (sample.image.mode, sample.image.getpixel((0, 0))) == ("RGB", (number, 0, 7))
        assert list(sample.fields) == ["png", "txt", "json"] and sample.fields["txt"] == sample.text.encode()
        return numpy.zeros(1)

    def encode(self, batch):
        return batch
"""


def keys_and_defaults(options):
    return {f.name: "required" if f.default is dataclasses.MISSING else f.default for f in keys_of(options).values()}


def surface():
    flags = {
        name: sorted(flag for action in command._actions for flag in action.option_strings or [action.metavar])
        for name, command in build_parser()[1].items()
    }
    keys, outputs = {"run": keys_and_defaults(RunOptions), "field": keys_and_defaults(FieldOptions)}, {}
    keys |= {"filter": keys_and_defaults(Filter), "input": keys_and_defaults(JoinOptions)}
    for table, package in (("input", sources), ("encoders", encoders), ("output", sinks)):
        for kind, place in package.TYPES.items():
            part = getattr(import_module(f"{package.__name__}.{place.partition(':')[0]}"), place.partition(":")[2])
            keys[f"{table} {kind}"] = keys_and_defaults(part)
            outputs |= {kind: list(part.outputs)} if isinstance(getattr(part, "outputs", None), tuple) else {}
    python = {
        f"{name}.{member}": list(inspect.signature(value).parameters) if callable(value) else None
        for name in shardencode.__all__
        for member, value in vars(getattr(shardencode, name)).items()
        if member == "__init__" or not member.startswith("_")
    }
    jobs = [line.split()[0] for line in cli("jobs").out.splitlines()]
    return {
        "exports": shardencode.__all__,
        "python": python,
        "jobs": jobs,
        "flags": flags,
        "outputs": outputs,
        "keys": keys,
    }


def test_the_public_surface_is_the_pinned_one():
    """Entries may be added to the file. None may be removed or changed."""
    assert surface() == json.loads((ROOT / "tests/data/surface.json").read_text())


def test_a_sample_and_a_dataset_have_the_pinned_attributes(source, out):
    Path("seer.py").write_text(SEER)
    Path("job.toml").write_text('[encoders.e]\ntype = "seer.py:Seer"')
    cli("run", "job.toml", "--input", source, "--output", out)
    dataset = shardencode.Dataset(out)
    assert {name: type(value) for name, value in vars(dataset).items() if not name.startswith("_")} == {
        "fields": dict,
        "recipe": dict,
        "encoders": dict,
        "total": int,
    }
    assert dataset.total == len(dataset) == 15 and list(next(iter(dataset))) == ["__key__", "e.features"]


def test_the_docs_name_every_key_and_each_help_has_an_example():
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [
        key
        for table in surface()["keys"].values()
        for key in table
        if f"`{key}`" not in docs and f"{key} = " not in docs
    ] == []
    for name in surface()["flags"]:
        assert f"example:\n  shardencode {name}" in cli(name, "--help").out


def test_the_json_of_status_has_the_pinned_keys(source, out):
    (source / "00000.tar").write_bytes(b"junk")
    cli("run", *probe(source, out), code=1)
    report = status(out)
    assert {name: " ".join(part) for name, part in (report | {"all": report}).items() if isinstance(part, dict)} == {
        "all": "shards samples splits input rate seconds_left ranks failures extends",
        "shards": "total done failed stale pending missing",
        "samples": "written skipped filtered exact skipped_by_reason filtered_by_name notes amounts",
        "splits": "train",
        "input": "gone unchecked",
    }
    assert " ".join(report["ranks"][0]) == "attempt rank host state shard done shards rate cause"
    assert " ".join(report["failures"][0]) == "shard cause"


@pytest.mark.parametrize("name", ["tars", "folder"])
def test_a_half_finished_format_1_output_resumes_verifies_and_reads(tmp_path, name):
    """The files in tests/data/format-1 are never written again."""
    shutil.copytree(ROOT / "tests/data/format-1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(GOLDEN_MODELS["f8"], "paella")
    shutil.copytree(GOLDEN_MODELS["clip"], "clip")
    output, before = f"{name}-output", data_files(tmp_path / f"{name}-output")
    assert status(f"{name}.toml")["shards"] == {
        "total": 2,
        "done": 1,
        "failed": 0,
        "stale": 0,
        "pending": 1,
        "missing": 0,
    }
    assert "1 of 2 shards sound" in cli("verify", f"{name}.toml", "--deep", code=1).out
    assert "Encoded 1 shard" in cli("run", f"{name}.toml", "--set", "input.apply_icc=false").out
    assert "3 samples written, 1 skipped" in cli("verify", output, "--deep").out
    assert before.items() <= data_files(tmp_path / output).items()
    old, new, _ = shardencode.Dataset(output)  # The first two samples have the same picture and caption.
    assert old["txt"] == new["txt"] == "caption 1" and old["codes.pth"].equal(new["codes.pth"])
    assert old["states"].allclose(new["states"], atol=1e-2) and old["json"] == {"n": 1}


def call(*command, **settings):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, origin):
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        requirement = f"git+file://{ROOT}"
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    call(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", requirement)
    # The dependencies are borrowed, to spare the download of torch. That folder's link to the checkout is not followed.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (site / "shardencode/py.typed").exists()
    assert call("venv/bin/python", "-c", "import shardencode; print(shardencode.__file__)").startswith(str(site))
    assert call("venv/bin/shardencode", "--version") == f"shardencode {shardencode.__version__}\n"
    assert call("venv/bin/shardencode", "jobs") == cli("jobs").out
    Path("t.csv").write_text("1,255\n")
    call("venv/bin/shardencode", "run", "csv_chunks", "--input", "t.csv")
    assert Path("t_chunk_001.csv").read_text() == "1.0\n"
    if origin == "wheel":
        shown = call("venv/bin/shardencode", "demo", env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
        assert "UNTRAINED" in shown and "int64 (1024,)" in shown
        assert "UNTRAINED" in Path("shardencode-demo/report.html").read_text()


def test_tuning_needs_neither_s3_nor_slurm_packages(tmp_path):
    absent = dict.fromkeys(("boto3", "botocore", "s3fs", "moto", "submitit"))
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({absent})")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    shown = call(sys.executable, "-m", "benchmarks.tune", "--small", "--batch-size", 1, cwd=ROOT, env=env)
    rows = [line for line in shown.splitlines() if line.startswith(("| Models alone", "| Whole job"))]
    assert len(rows) == 6 and all("100.0%, 100.0%" in row for row in rows) and "Not measured" not in shown
    assert shown.count("| FLUX cache") == 2
