"""the main job on a CPU, with and without its models, beside the previous release"""

import io
import json
import os
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.harness import alternate, compare

ROOT, RELEASE = Path(__file__).parents[1], "d6001d0"
# Ratios of two equal sides spread this much.
LEVEL = 0.97
_CALL = """
import json, pathlib, sys
from benchmarks import harness, serial
print(json.dumps(eval(sys.argv[1], globals() | {"job": sys.argv[2:]})))
"""


def check_out(folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "archive", RELEASE, "src", "benchmarks", "jobs", "tests/support"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        sys.exit(f"this benchmark needs a clone with the commit {RELEASE}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder / "release", filter="data")
    return folder / "release"


def call_in(tree: Path, expression: str, job: list[Any]) -> Any:
    """The value of `expression`, from that tree's package, benchmarks and stand-ins."""
    words = [str(word).replace(str(inputs.STAND_INS), str(tree / "benchmarks/stand_ins.py")) for word in job]
    environment = os.environ | {"PYTHONPATH": f"{tree}/src{os.pathsep}{tree}"}
    command = [sys.executable, "-c", _CALL, expression, *words]
    return json.loads(subprocess.check_output(command, cwd=tree, env=environment).splitlines()[-1])


def run(folder: Path) -> bool:
    release, holds = check_out(folder), []
    inputs.write_shards(folder / "few", 1, 8), inputs.write_shards(folder / "many", 3, 800)
    jobs = {
        "full-size models": inputs.main_job(folder / "few", folder / "out", inputs.full_size_models(folder)),
        "no models": inputs.job_without_models(folder / "many", folder / "out"),
    }
    for label, job in jobs.items():
        sides = (partial(call_in, tree, "harness.our_rate(job)", [*job, "--device", "cpu"]) for tree in (ROOT, release))
        holds.append(compare(label, *alternate(*sides), least=LEVEL))
    return all(holds)
