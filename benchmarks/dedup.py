"""`dedup` on a million vectors with planted copies, and on a tenth of them"""

import csv
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardencode
from benchmarks.harness import in_child, judge, peak_memory
from shardencode.cli import main

COUNT, WIDTH, SHARD = 1_000_000, 384, 10_000
JOB = """
input = {{type = "parquet", key = "key"}}
encoders.e = {{type = "benchmarks.dedup:Rows", file = "{file}"}}
output.type = "npy"
run = {{workers = 0, batch_size = 2000}}
"""


class Rows(shardencode.Encoder):
    file: str

    reads = ("text",)

    def prepare(self, sample):
        return int(sample.key)

    def encode(self, batch):
        return np.load(self.file, mmap_mode="r")[np.asarray(batch)].astype(np.float32)


def pairs(count: int) -> np.ndarray:
    """2 x N: the rows of originals, and those of their copies. One sample in 20 is a copy."""
    return np.random.default_rng(1).permutation(count)[: count // 10].reshape(2, -1)


def planted(count: int) -> np.ndarray:
    """The originals have no structure, which is the worst for clusters. Cosines are those of DINOv2 for copies."""
    random, (originals, copies) = np.random.default_rng(0), pairs(count)
    vectors = random.standard_normal((count, WIDTH), np.float32)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    first, other = vectors[originals], vectors[copies]
    other -= (other * first).sum(1, keepdims=True) * first
    cosine = random.uniform(0.92, 0.995, (len(copies), 1))
    vectors[copies] = cosine * first + np.sqrt(1 - cosine**2) * other / np.linalg.norm(other, axis=1, keepdims=True)
    return vectors.astype(np.float16)


def write_output(folder: Path, count: int) -> None:
    (folder / "in").mkdir(parents=True)
    np.save(folder / "vectors.npy", planted(count))
    for start in range(0, count, SHARD):
        keys = list(map(str, range(start, min(start + SHARD, count))))
        pq.write_table(pa.table({"key": keys, "txt": keys}), folder / f"in/{start // SHARD:05d}.parquet")
    (folder / "job.toml").write_text(JOB.format(file=folder / "vectors.npy"))
    assert not main(["run", f"{folder}/job.toml", "--input", f"{folder}/in", "--output", f"{folder}/out"])


def dedup(folder: Path) -> None:
    start = time.perf_counter()
    assert not main(["dedup", f"{folder}/out", f"{folder}/table.csv"])
    (folder / "seconds").write_text(str(time.perf_counter() - start))


def measure(folder: Path, count: int) -> tuple[float, bool]:
    memory = peak_memory(dedup, folder) - count * WIDTH * 2 / 1e6  # It maps them as float16.
    with (folder / "table.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["duplicate_of"]]
    found = {frozenset((int(row["key"]), int(row["duplicate_of"].rpartition("/")[2]))) for row in rows}
    truth, seconds = set(map(frozenset, pairs(count).T.tolist())), float((folder / "seconds").read_text())
    print(f"  {count:,} vectors take {seconds:.1f} s")
    holds = judge("  % of the copies found", [100 * len(found & truth) / len(truth)], least=95)
    holds &= judge("  others taken for copies", [len(found - truth)], most=0)
    return seconds, holds & judge("  MB beyond the vectors", [memory], most=2000)


def run(folder: Path) -> bool:
    for count in (COUNT // 10, COUNT):
        in_child(write_output, folder / str(count), count)
    (few, few_hold), (many, many_hold) = (measure(folder / str(count), count) for count in (COUNT // 10, COUNT))
    return judge("times as long for ten times the vectors", [many / few], most=40) and few_hold and many_hold
