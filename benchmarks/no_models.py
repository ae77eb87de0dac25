"""everything but the models (read, decode, resize, serialise, write), beside the plain implementation"""

import shutil
from functools import partial
from pathlib import Path

from benchmarks import inputs, plain, stand_ins
from benchmarks.harness import alternate, as_written, compare, in_child, our_rate, timed

SHARDS, EACH = 3, 800


def plain_rate(shards: list[Path], output: Path) -> float:
    def encode(images, captions):
        pixels, states = images.permute(0, 2, 3, 1), stand_ins.STATES.expand(len(images), -1, -1).clone()
        return stand_ins.codes(pixels, 16), stand_ins.codes(pixels, 8), states, list(map(len, captions))

    shutil.rmtree(output, ignore_errors=True)
    return SHARDS * EACH / timed(plain.encode_shards, shards, output, encode, 160)


def run(folder: Path) -> bool:
    shards = inputs.write_shards(folder / "in", SHARDS, EACH)
    exact = inputs.job_without_models(folder / "in", folder / "exact", "run.device=cpu")
    fast = inputs.job_without_models(folder / "in", folder / "fast", "run.device=cpu", "input.fast_decode=true")
    baselines = (partial(start, plain_rate, shards, folder / "plain") for start in (as_written, in_child))
    sides = (partial(our_rate, exact), partial(our_rate, fast), *baselines)
    exact_rates, fast_rates, plain_rates, passive_rates = alternate(*sides)
    theirs = inputs.stacked(folder / "plain/00000.tar")
    for name, most in (("exact", 0.01), ("fast", 3)):
        ours = inputs.stacked(folder / name / "00000.tar")
        levels = (ours[plain.F8] - theirs[plain.F8]).abs() / 1000
        print(f"  {name} pixels differ by {levels.mean():.2g} of 255 levels on average, and {levels.max():.2g} at most")
        assert levels.mean() < most and ours[plain.CLIP].equal(theirs[plain.CLIP])
    compare("exact pixels, where Plain has OMP_WAIT_POLICY=PASSIVE too", exact_rates, passive_rates, 0)
    return compare("exact pixels", exact_rates, plain_rates, 3) & compare("fast decoding", fast_rates, plain_rates, 3)
