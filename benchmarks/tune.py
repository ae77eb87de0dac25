"""Run the GPU tests, then find this card's best settings for the main job. Offline, within eight minutes.

With --small it tries the same settings on whatever device there is, with small models, to check this script.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import inputs
from benchmarks.harness import hardware, in_child, run_job
from benchmarks.main_job import plain_rate
from shardencode.demo.untrained import write_small_models

BUDGET_SECONDS = 460
GFLOP_A_SAMPLE = 217 + 22 + 12
# Each is kept if it beats the best so far. Compiling comes last, because it may take all the time that is left.
TRIALS = [
    ["run.copy_stream=true"],
    ["run.resize_on_device=true"],
    ["run.batch_size=64"],
    [f"encoders.{name}.precision=bf16" for name in ("f16", "f8")],
    ["encoders.clip.precision=fp16"],
    ["run.compile=true"],
]


def matmul_tflops() -> float:
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            matrix @ matrix
        torch.cuda.synchronize()
    return 50 * 2 * 8192**3 / (time.perf_counter() - start) / 1e12


def tune(folder: Path, is_small: bool, deadline: float) -> None:
    device, each = "cuda" if torch.cuda.is_available() else "cpu", 4 if is_small else 1600
    models = write_small_models(folder) if is_small else inputs.full_size_models(folder)
    shards = inputs.write_shards(folder / "in", 2, each)

    def rate_with(settings: list[str]) -> float:
        job = inputs.main_job(folder / "in", folder / "out", models, *settings)
        try:
            outcome = in_child(run_job, job, seconds=deadline - time.monotonic())
        except Exception as error:
            cause = "out of time" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]
            print(f"   not measured  {' '.join(settings)}: {cause}", flush=True)
            return 0
        rate = outcome.steady_rate or outcome.written / outcome.seconds
        print(f"{rate:13,.1f}/s  {' '.join(settings) or 'the defaults'}", flush=True)
        return rate

    best, best_rate = [], rate_with([])
    try:
        plain = in_child(plain_rate, shards[:1], each, folder / "plain", models, 160, device, seconds=90)
        print(f"{plain:13,.1f}/s  the plain implementation", flush=True)
    except (torch.OutOfMemoryError, TimeoutError):
        plain = 0
        print("   not measured  the plain implementation: too large or too slow for this card")
    peak = in_child(matmul_tflops) if device == "cuda" and not is_small else 0
    for trial in TRIALS[: -1 if is_small else None]:
        if (rate := rate_with(best + trial)) > 1.02 * best_rate:
            best, best_rate = best + trial, rate
    print(f"\nBest: {best_rate:,.1f} samples/s" + (f", {best_rate / plain:.2f} times the plain one" if plain else ""))
    if peak:
        print(f"That is {best_rate * GFLOP_A_SAMPLE / 1000 / peak:.0%} of a matrix product's {peak:.0f} TFLOP/s.")
    print(f"Settings: {' '.join(inputs.settings(*best)) or 'the defaults'}")
    print("A precision changes values, and is part of the recipe. The keys of [run] are not.")


def main() -> int:
    deadline, is_small = time.monotonic() + BUDGET_SECONDS, "--small" in sys.argv
    if not is_small and not torch.cuda.is_available():
        print("torch finds no GPU here, so there is nothing to tune. `make bench` runs on a CPU.", file=sys.stderr)
        return 2
    print(hardware(), flush=True)
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", Path(__file__).parents[1] / "tests/test_gpu.py"])
    with tempfile.TemporaryDirectory() as folder:
        tune(Path(folder), is_small, deadline)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
