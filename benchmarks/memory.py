"""peak memory of the main job's pipeline without models, at batch 160, with a simulated accelerator"""

import shutil
import threading
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import judge, peak_memory, run_job
from benchmarks.stand_ins import simulate_accelerator
from shardencode.storage import local

RATE, SHARDS, EACH, SAMPLE_BYTES = 400, 2, 800, 255_000


def with_accelerator() -> None:
    simulate_accelerator(RATE)


def slow_down_storage() -> None:
    with_accelerator()
    put, lock = local._LocalParts.put, threading.Lock()

    def slowly(self, index, offset, data, sync=False):
        with lock:
            time.sleep(len(data) / SAMPLE_BYTES / (RATE / 10))
        put(self, index, offset, data, sync)

    local._LocalParts.put = slowly


def run(folder: Path) -> bool:
    def peaks(shards: int, each: int, before=with_accelerator) -> list[float]:
        shutil.rmtree(folder / "in", ignore_errors=True)
        inputs.write_shards(folder / "in", shards, each, short_side=256)  # So that two cores can feed the accelerator.
        job = inputs.job_without_models(folder / "in", folder / "out", "run.device=cpu", "run.threads=1")
        return sorted(peak_memory(run_job, job, before) for _ in range(3))

    base = peaks(SHARDS, EACH)
    judge(f"MB with {SHARDS} shards of {EACH}", base)
    cases = {
        "shards ten times as large": (SHARDS, 10 * EACH),
        "ten times as many shards": (10 * SHARDS, EACH),
        "an uploader ten times slower than the encoder": (SHARDS, EACH, slow_down_storage),
    }
    holds = [
        judge(f"% more with {label}", [100 * (peak / base[1] - 1) for peak in peaks(*case)], most=10)
        for label, case in cases.items()
    ]
    return all(holds)
