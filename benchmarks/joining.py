"""captions from a table of 10 million rows, beside one of 10,000, with no model so that the join is what counts"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import inputs
from benchmarks.harness import alternate, compare, in_child, judge, peak_memory, run_job, timed

SMALL, LARGE, SHARDS = 10_000, 10_000_000, 5


def write_table(path: Path, rows: int) -> Path:
    """In random order, so that a shard's rows lie all over it."""
    keys = pa.array(np.random.default_rng(0).permutation(rows))
    captions = pc.binary_join_element_wise("a new and rather longer caption for picture", keys.cast(pa.string()), " ")
    pq.write_table(pa.table({"key": keys, "better": captions, "score": pc.divide(keys, float(rows))}), path)
    return path


def rate(cache: Path, job: list[Any]) -> float:
    tempfile.tempdir = str(cache)
    outcome = run_job(job)
    return outcome.written / outcome.seconds


def run(folder: Path) -> bool:
    inputs.write_shards(folder / "in", SHARDS, SMALL, short_side=16)
    jobs = []
    for rows in (SMALL, LARGE):
        table = write_table(folder / f"{rows}.parquet", rows)
        (job := folder / f"{rows}.toml").write_text(
            f'[input]\njoin = "{table}"\ntext = "better"\n[output.fields]\ntxt = "input.text"'
        )
        jobs.append([job, "--input", folder / "in", "--output", folder / "out"])
    peaks: list[float] = []
    seconds = [timed(lambda job=job: peaks.append(peak_memory(rate, folder, job))) for job in jobs]
    judge("seconds to index the large table", [seconds[1] - seconds[0]])
    judge("GB of index", [sum(path.stat().st_size for path in folder.glob("*/*.sqlite")) / 1e9])
    holds = judge("MB more at the peak, indexing included", [peaks[1] - peaks[0]], most=500)
    small, large = alternate(*(partial(in_child, rate, folder, job) for job in jobs))
    return compare("large table and small", large, small, least=0.9) and holds
