"""a local launch of 4 ranks on 64 shards of a second each, with a slow rank, a dead rank, and uneven shards"""

import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import ROUNDS, alternate, judge
from benchmarks.released import ROOT, check_out
from tests.support.cases import tar

RANKS, SHARDS, EACH = 4, 64, 40
SLOWNESS, LIFETIME = 4, 3.5
# From 2 samples to 200, which is 5 seconds. They grow in order, so the even split gives one rank most of the work.
UNEVEN = [round(2 * 100 ** (number / (SHARDS - 1))) for number in range(SHARDS)]


def write_shards(folder: Path, counts: list[int]) -> Path:
    folder.mkdir()
    for number, count in enumerate(counts):
        (folder / f"{number:05d}.tar").write_bytes(tar([(f"{key}.txt", b"a" * 5000) for key in range(count)]))
    return folder


def job_seconds(tree: Path, source: Path, *more: str) -> float:
    """From when all ranks have loaded their encoder, until the launch has ended with every shard done."""
    folder = source.parent / "run"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "loaded").mkdir(parents=True)
    (folder / "job.toml").touch()
    keys = [f"type={Path(__file__).with_name('sleeper.py')}:Sleeper", f"ranks={RANKS}", f"seconds={1 / EACH}", *more]
    settings = inputs.settings("run.batch_size=4", "run.workers=0", *(f"encoders.sleeper.{key}" for key in keys))
    command = [sys.executable, "-m", "shardencode", "launch", "job.toml", "--input", source, "--output", "out"]
    command += ["--device", ",".join(["cpu"] * RANKS), *settings]
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    ended = time.time()
    assert f"All {SHARDS} shards done" in result.stdout, result.stderr
    return ended - max(path.stat().st_mtime for path in folder.glob("loaded/*"))


def unequal_ranks(folder: Path) -> bool:
    equal, uneven = write_shards(folder / "equal", [EACH] * SHARDS), write_shards(folder / "uneven", UNEVEN)
    cases = {
        f"a rank {SLOWNESS} times slower": ([equal, f"slowness={SLOWNESS}"], SHARDS / (RANKS - 1 + 1 / SLOWNESS)),
        "a rank killed in its 4th shard": ([equal, f"lifetime={LIFETIME}"], (SHARDS - int(LIFETIME)) / (RANKS - 1)),
        "shards that differ 100-fold": ([uneven], sum(UNEVEN) / EACH / RANKS),
    }
    holds = [
        judge(f"{label}, time over the ideal", [job_seconds(ROOT, *job) / ideal for _ in range(ROUNDS)], most=1.25)
        for label, (job, ideal) in cases.items()
    ]
    return all(holds)


def equal_ranks(folder: Path) -> bool:
    source = write_shards(folder / "alike", [EACH] * SHARDS)
    ours, released = alternate(*(partial(job_seconds, tree, source) for tree in (ROOT, check_out(folder))))
    judge("equal ranks, time over the ideal", [seconds / (SHARDS / RANKS) for seconds in ours])
    return judge("  and over the previous release's", [a / b for a, b in zip(ours, released, strict=True)], most=1.02)


def run(folder: Path) -> bool:
    return all([unequal_ranks(folder), equal_ranks(folder)])
