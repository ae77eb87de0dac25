"""the time a sample that holds the rank's GIL or runs on one of its threads, from S3 to S3, without models"""

import os
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import inputs, released
from benchmarks.harness import alternate, judge, run_job, spread
from benchmarks.s3 import bucket_with

SHARDS, EACH, SPY_RATE = 3, 960, 500
ROUNDS = int(os.environ.get("ROUNDS", 11))


def run_without_preemption(spy: int) -> None:
    """A thread that waits for a core with the GIL in hand would count as holding it. With twelve cores, none does."""
    *others, own = sorted(os.sched_getaffinity(0))

    def as_worker() -> None:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.sched_setaffinity(0, others)

    try:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    except PermissionError:
        print("  without root, the time with the GIL includes waits for a core")
        return
    os.sched_setaffinity(0, [own])
    os.sched_setaffinity(spy, others)
    os.register_at_fork(after_in_child=as_worker)


def measure(arguments: list[str], record: Path) -> tuple[dict[str, float], float]:
    """In milliseconds a sample: the CPU time of each stage's thread, and the time that any thread held the GIL."""
    seconds: Counter[str] = Counter()
    run_thread, spies, main_start = threading.Thread.run, [], []

    def counted(thread: threading.Thread) -> None:
        try:
            run_thread(thread)
        finally:
            seconds[thread.name.split()[0]] += time.thread_time()

    def start_measuring() -> None:
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", f"--rate={SPY_RATE}"]
        spy += ["--format=raw", f"--output={record}", f"--pid={os.getpid()}"]
        spies.append(subprocess.Popen(spy, stdout=subprocess.DEVNULL))
        threading.Thread.run = counted
        run_without_preemption(spies[0].pid)
        main_start.append(time.thread_time())

    count = run_job(arguments, start_measuring).written
    seconds["encode"] = time.thread_time() - main_start[0]
    spies[0].send_signal(2)
    spies[0].wait()
    stacks = [line for line in record.read_text(errors="replace").splitlines() if "importlib" not in line]
    held = sum(int(line.rpartition(" ")[2]) for line in stacks) / SPY_RATE
    stages = ("read", "submit", "batch", "encode", "write")
    return {stage: 1000 * seconds[stage] / count for stage in stages}, 1000 * held / count


def run(folder: Path) -> bool:
    shards, release = inputs.write_shards(folder / "in", SHARDS, EACH), released.check_out(folder)

    def measured(tree: Path) -> dict[str, float]:
        with bucket_with(shards) as access:
            more = [*access, "run.device=cpu", "run.workers=1", "run.threads=1"]
            job = inputs.job_without_models("s3://ready/in", "s3://ready/out", *more)
            measuring = f"harness.in_child(serial.measure, job, pathlib.Path({str(folder / 'stacks')!r}))"
            by_thread, held = released.call_in(tree, measuring, job)
        return by_thread | {"slowest thread": max(by_thread.values()), "with the GIL": held}

    ours, theirs = alternate(partial(measured, released.ROOT), partial(measured, release), rounds=ROUNDS)
    limits, holds = {"slowest thread": 0.5, "with the GIL": 0.7}, []
    for name in ours[0]:
        now, before = [each[name] for each in ours], [each[name] for each in theirs]
        print(f"  {name}: {spread(now)} ms, and in {released.RELEASE} {spread(before)}")
        if name in limits:
            holds.append(judge("  ratio", [a / b for a, b in zip(now, before, strict=True)], most=limits[name]))
    return all(holds)
