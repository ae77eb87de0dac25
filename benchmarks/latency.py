"""a simulated accelerator at 100 samples/s, from S3 to S3 with 50 ms added to each request"""

from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import in_child, judge, run_job
from benchmarks.s3 import bucket_with
from benchmarks.stand_ins import simulate_accelerator

RATE, SHARDS, EACH = 100, 50, 70


def run(folder: Path) -> bool:
    shards, outcomes = inputs.write_shards(folder / "in", SHARDS, EACH), []
    for _ in range(3):
        with bucket_with(shards, delay=0.05) as access:
            more = [*access, "run.threads=1", "run.device=cpu", "run.batch_size=32"]
            job = inputs.job_without_models("s3://ready/in", "s3://ready/out", *more)
            outcomes.append(in_child(run_job, job, partial(simulate_accelerator, RATE)))
        assert outcomes[-1].written == SHARDS * EACH
    judge("% of that rate from the first batch to the last", [100 * o.steady_rate / RATE for o in outcomes])
    whole = [100 * o.written / o.seconds / RATE for o in outcomes]
    return judge(f"% of that rate over all {SHARDS} shards, with the start and the last commit", whole, least=95)
