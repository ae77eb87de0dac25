"""Measure the main job and a FLUX cache on this card, beside their baselines. Offline, within eight minutes."""

import argparse
import importlib.metadata
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import caches, inputs, models_alone, plain
from benchmarks.harness import hardware, in_child, run_job
from benchmarks.main_job import plain_rate
from benchmarks.models_alone import Measured, Values
from shardencode.demo.untrained import write_small_models
from shardencode.wording import size_text

BUDGET_SECONDS = 450
FLUX_SECONDS = 180  # Of those. What FLUX does not need is left to the main job.
GFLOP_A_SAMPLE, FLUX_GFLOP_A_SAMPLE = 217 + 22 + 12, 4895 + 4845 + 12
SHARD = 10_000  # As COYO's and LAION's are, at most.
# The least share of equal codes and the largest error of the states that are still rounding.
LEAST_EQUAL, LARGEST_ERROR = 0.5, 0.05
WAYS = {"plain": 'run.kernels = "plain"', "auto": "the defaults"}


class Tuning:
    """The steps of the measurement. One that fails or is out of time leaves a gap in the table, and says why."""

    def __init__(self, folder: Path, is_small: bool, batch: int) -> None:
        self._folder, self._start, self._budget = folder, time.monotonic(), BUDGET_SECONDS
        self._is_small = is_small
        self._device, self._batch = "cuda" if torch.cuda.is_available() else "cpu", batch
        self._seconds = 0.01 if is_small else 2.0  # Of a round with the models alone.
        self._models = write_small_models(folder) if is_small else inputs.full_size_models(folder)
        self.problems: list[str] = []
        self._exact = self._step("fp32", models_alone.in_fp32, self._models, batch, self._device)
        self._peak = self._step("the matrix rate", models_alone.matrix_tflops) if self._device == "cuda" else None
        self.lines = [
            "| What | samples/s | Times the baseline | Of the matrix rate | Pictures beside fp32 | Text error |",
            "|---|---|---|---|---|---|",
        ]
        self.notes = ["Pictures have the shares of f16 and f8 codes that are as in fp32, or the latents' error."]
        self.notes += [f"The matrix rate is {self._peak:.0f} TFLOP/s in fp16."] if self._peak else []

    def flux(self) -> None:
        """Both sides are timed from the first read to the last closed file, with the models loaded."""
        self._budget, folder = FLUX_SECONDS, self._folder / "flux"
        count, side = (5, 64) if self._is_small else (192, 1024)
        small = (caches.SMALL_VAE, caches.SMALL_T5, caches.SMALL_CLIP)
        sizes = small if self._is_small else (caches.FLUX_VAE, caches.T5_XXL, inputs.config("clip"))
        pictures = caches.write_pictures(folder / "pictures", count, side)
        model = self._step("FLUX, for writing its models", caches.write_flux, folder / "model", *sizes, self._device)
        arguments = (model, pictures, folder / "loop", side, self._device)
        if model and (loop := self._step("FLUX, the trainers' loop", caches.flux_loop, *arguments)):
            base, values, exact = loop
            theirs = self._flux_row("FLUX cache, the trainers' loop", base, base, values, exact)
            job = caches.cache_job("flux", pictures, folder / "out", model, side)
            if outcome := self._step("FLUX, the defaults", run_job, job):
                rate, values = outcome.written / outcome.seconds, caches.stored_values(folder / "out")
                ours = self._flux_row("FLUX cache, the defaults", rate, base, values, exact)
                if not (ours <= 2 * theirs + 1e-4).all():
                    self.problems.append("WRONG VALUES: FLUX cache, the defaults.")
                memory = f", and took {size_text(outcome.device_bytes)} of the card" if outcome.device_bytes else ""
                self.notes.append(f"The FLUX cache had {count} pictures in buckets of {side} px{memory}.")
        shutil.rmtree(folder)
        self._budget = BUDGET_SECONDS

    def models(self) -> Measured | None:
        """Returns the run with the defaults."""
        inputs.write_shards(self._folder / "in", 1, 1)
        script = self._step(
            "the script's models", models_alone.script, self._models, self._batch, self._device, self._seconds
        )
        base = statistics.median(script.rates) if script else None
        if script:
            self._row("Models alone, the script's method", script.rates, base, script.values)
        for kernels, label in WAYS.items():
            if ours := self._step(f"models alone, {label}", models_alone.ours, self._job(kernels), self._seconds):
                self._row(f"Models alone, {label}", ours.rates, base, ours.values)
        return ours

    def whole_job(self, rate: float) -> None:
        """Both sides are timed from the first read to the last closed file, with the models loaded."""
        each = max(min(round(5 * self._seconds * rate), SHARD), self._batch)
        few = inputs.write_shards(self._folder / "few", 1, max(each // 6, self._batch))
        arguments = (few, max(each // 6, self._batch), self._folder / "out", self._models, self._batch, self._device)
        if base := self._step("the script's whole job", plain_rate, *arguments):
            self._row("Whole job, the script's method", [base], base, self._stored())
        shutil.rmtree(self._folder / "in")
        inputs.write_shards(self._folder / "in", 3, each)
        for kernels, label in WAYS.items():
            shards = ["--end-shard", 0] if kernels == "plain" else []
            if outcome := self._step(f"whole job, {label}", run_job, [*self._job(kernels), *shards]):
                self._row(f"Whole job, {label}", [outcome.written / outcome.seconds], base, self._stored())
                workers = outcome.workers
                self.notes += [f"The whole job had {workers} workers, and shards of {each:,}."] * (kernels == "auto")

    def _job(self, kernels: str) -> list[Any]:
        settings = (f"run.kernels={kernels}", f"run.batch_size={self._batch}")
        return inputs.main_job(self._folder / "in", self._folder / "out", self._models, *settings)

    def _stored(self) -> Values:
        fields = inputs.stacked(self._folder / "out/00000.tar", models_alone.COMPARED)
        shutil.rmtree(self._folder / "out")
        return models_alone.first_values([fields[name] for name in (plain.F16, plain.F8, plain.CLIP)])

    def _step(self, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
        print(f"measuring {label}", file=sys.stderr, flush=True)
        try:
            return in_child(function, *arguments, seconds=self._start + self._budget - time.monotonic())
        except Exception as error:
            cause = "out of time" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]
            self.problems.append(f"Not measured: {label} ({cause}).")
            return None

    def _speed_cells(self, label: str, rates: list[float], base: float | None, gflop: float) -> list[str]:
        rate = statistics.median(rates)
        return [
            label,
            f"{rate:,.{int(rate < 100)}f}" + (f" ({min(rates):,.0f} to {max(rates):,.0f})" if rates[1:] else ""),
            f"{rate / base:.2f}" if base else "",
            f"{rate * gflop / 1e3 / self._peak:.0%}" if self._peak else "",
        ]

    def _flux_row(self, label: str, rate: float, base: float, values: caches.Values, exact: caches.Values) -> Any:
        """Returns the relative errors of the latents and the text."""
        errors = np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(values, exact, strict=True)])
        cells = [*self._speed_cells(label, [rate], base, FLUX_GFLOP_A_SAMPLE), *(f"{error:.0e}" for error in errors)]
        self.lines.append(f"| {' | '.join(cells)} |")
        return errors

    def _row(self, label: str, rates: list[float], base: float | None, values: Values) -> None:
        cells = self._speed_cells(label, rates, base, GFLOP_A_SAMPLE)
        if self._exact:
            pairs = [(ours[: len(exact)], exact[: len(ours)]) for ours, exact in zip(values, self._exact, strict=True)]
            f16, f8 = ((ours == exact).mean() for ours, exact in pairs[:2])
            error = abs(pairs[2][0] - pairs[2][1]).max()
            cells += [f"{f16:.1%}, {f8:.1%}", f"{error:.0e}"]
            if not (min(f16, f8) >= LEAST_EQUAL and error <= LARGEST_ERROR):
                self.problems.append(f"WRONG VALUES: {label}.")
        self.lines.append(f"| {' | '.join(cells)} |")


def details(ours: Measured) -> list[str]:
    ran = ", ".join(f"{name} {path}" for name, path in ours.kernels.items())
    lines = [f"The defaults ran {ran}. The self-check, loading and the first batch took {ours.start_seconds:.0f} s."]
    if ours.costliest:
        lines += [f"Spot checks take {ours.spot_check_share:.2%} of the GPU's time for a shard of {SHARD:,}.", ""]
        lines += ["| Costliest kernels | Of the GPU's time |", "|---|---|"]
        lines += [
            f"| `{re.sub(r'^void |at::native::', '', name)[:90]}` | {share:.1%} |" for name, share in ours.costliest
        ]
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=160, help="the script needs about 30 GB for 160")
    parser.add_argument("--small", action="store_true", help="check this script with small models, on any device")
    asked = parser.parse_args()
    if not asked.small and not torch.cuda.is_available():
        print("torch finds no GPU here, so there is nothing to measure. `make bench` runs on a CPU.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TMPDIR": folder, "HF_HUB_OFFLINE": "1"}  # So that no earlier self-check's verdict is used.
        tuning = Tuning(Path(folder), asked.small, asked.batch_size)
        tuning.flux()
        ours = tuning.models()
        tuning.whole_job(statistics.median(ours.rates) if ours else 100)
    versions = ", ".join(
        f"{d.name} {d.version}" for d in importlib.metadata.distributions() if d.name in ("triton", "transformers")
    )
    print(f"{hardware()}, {versions}. Batch {asked.batch_size}, random weights.\n")
    print("\n".join([*tuning.lines, "", *tuning.problems, *tuning.notes, *(details(ours) if ours else ())]))
    return bool(tuning.problems)


if __name__ == "__main__":
    sys.exit(main())
