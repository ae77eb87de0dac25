"""export to single .npy files, beside a plain copy of the same bytes that waits for the disk, as export does"""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.harness import alternate, in_child, judge, peak_memory, run_job, timed
from shardencode.cli import main
from shardencode.ledger.state import INDEX_FOLDER


def export(output: Path, destination: Path) -> None:
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        assert main(["export", str(output), str(destination)]) == 0


def copy(output: Path, destination: Path) -> None:
    destination.mkdir()
    for path in output.glob("*.npy"):
        shutil.copyfile(path, destination / path.name)
    os.sync()


def run(folder: Path) -> bool:
    for name, shards in (("small", 2), ("large", 20)):
        inputs.write_shards(folder / f"{name}-in", shards, 500)
        fields = 'output.fields={f16="f16.codes", f8="f8.codes", states="clip.states"}'
        more = ["output.type=npy", "input.fast_decode=true", "run.device=cpu", fields]
        in_child(run_job, inputs.job_without_models(folder / f"{name}-in", folder / name, *more))
    output, destination = folder / "large", folder / "copy"

    def seconds(function) -> float:
        try:
            return timed(function, output, destination)
        finally:
            shutil.rmtree(destination)

    export(output, destination)
    joined = np.load(destination / "f8.npy", mmap_mode="r")
    assert np.array_equal(joined, np.concatenate([np.load(path) for path in sorted(output.glob("*.f8.npy"))]))
    size = sum(path.stat().st_size for path in destination.iterdir())
    shutil.rmtree(destination)
    ours, copied = alternate(lambda: seconds(export), lambda: seconds(copy))
    judge(f"seconds for {size / 1e9:.1f} GB", ours)
    holds = judge("times the copy", [a / b for a, b in zip(ours, copied, strict=True)], most=1.5)
    small, large = (peak_memory(export, folder / name, folder / f"{name}-copy") for name in ("small", "large"))
    shutil.rmtree(output / INDEX_FOLDER)
    ours, copied = alternate(lambda: seconds(export), lambda: seconds(copy))
    judge("times the copy, without an index", [a / b for a, b in zip(ours, copied, strict=True)])
    return (
        judge(f"% more memory than {small:.0f} MB with ten times the data", [100 * (large / small - 1)], most=10)
        and holds
    )
