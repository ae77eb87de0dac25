"""the main job with full-size models, run again after one caption of 1,000 is edited

Whole commands are timed, with Python's start and the loading of all models. The first run would take a CPU a quarter of
an hour, so it encodes only the first 24 samples, and the encoders' time a sample is added for the others. Those repeat
the first 24 pictures and captions, so an untimed run copies their values. REUSE_ENCODED=1000 times all of it.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import inputs, plain
from benchmarks.harness import ROUNDS, judge, spread, timed

SAMPLES = 1000
ENCODED = int(os.environ.get("REUSE_ENCODED", SAMPLES if torch.cuda.is_available() else 24))


def edit_caption(shard: Path, number: int, caption: str) -> None:
    with tarfile.open(shard) as old, tarfile.open(edited := shard.with_suffix(".new"), "w") as new:
        for member in old:
            file = old.extractfile(member)
            if member.name == f"{number:09d}.txt":
                file, member.size = io.BytesIO(caption.encode()), len(caption)
            new.addfile(member, file)
    edited.replace(shard)


def run(folder: Path) -> bool:
    models = inputs.full_size_models(folder)
    job = inputs.main_job(
        folder / "in", folder / "out", models, *(() if torch.cuda.is_available() else ["run.batch_size=8"])
    )

    def command() -> tuple[float, dict[str, Any]]:
        os.sync()
        words = [sys.executable, "-m", "shardencode", "run", *map(str, job)]
        seconds = timed(lambda: subprocess.run(words, check=True, capture_output=True))
        (receipt,) = (folder / "out/_shardencode/receipts").iterdir()
        return seconds, json.loads(receipt.read_text())

    (shard,) = inputs.write_shards(folder / "in", 1, ENCODED)
    measured, receipt = command()
    each = sum(receipt["encoder_seconds"].values()) / ENCODED
    first = measured + (SAMPLES - ENCODED) * each
    print(
        f"  the first run: {measured:.1f} s for {ENCODED:,} samples, and {first:.0f} s with {each:.3f} s for each other"
    )
    if ENCODED < SAMPLES:
        shutil.rmtree(folder / "in")
        inputs.write_shards(folder / "in", 1, SAMPLES)
        command()

    before, again, edited = inputs.stacked(folder / "out/00000.tar"), [], range(500, 500 + ROUNDS)
    for number in edited:
        edit_caption(shard, number, f"caption number {number}")
        seconds, receipt = command()
        assert receipt["copied"] == {"f16": SAMPLES, "f8": SAMPLES, "clip": SAMPLES - 1}, receipt["copied"]
        again.append(seconds)
    after = inputs.stacked(folder / "out/00000.tar")
    for name, values in after.items():
        differing = (values != before[name]).flatten(1).any(1).nonzero().flatten().tolist()
        assert differing == (list(edited) if name == plain.CLIP else []), name
    print(
        f"  after the edit: {spread(again)} s, of which the shard took {receipt['finished'] - receipt['started']:.1f} s"
    )
    return judge("percent of the first run", [100 * seconds / first for seconds in again], most=2)
