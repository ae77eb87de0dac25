"""Outputs whose every value says which sample it belongs to, for tests of readers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardencode
from shardencode.storage.local import LocalStore
from support.commands import cli, sets

JOB = """
input = {type = "parquet", key = "key"}
run = {workers = 0, batch_size = 512}
[output.fields]
n = "input.n"
txt = "input.txt"
"""


def values(number, width=3):
    """They do not compress."""
    return np.random.default_rng(number).random(width, np.float32)


class Values(shardencode.Encoder):
    width: int = 3

    def prepare(self, sample):
        return values(int(sample.key), self.width)

    def encode(self, batch):
        return batch


def numbered_job(folder, sink, counts, width=3):
    """Sample 7 has the key 000007, `n` = 7, `txt` = 'a "7"' and, with a width, `v` = values(7)."""
    (folder / "in").mkdir(parents=True)
    for shard, count in enumerate(counts):
        numbers = range(sum(counts[:shard]), sum(counts[:shard]) + count)
        columns = {"key": pa.array([f"{n:06d}" for n in numbers], pa.string()), "n": pa.array(numbers, pa.int64())}
        columns["txt"] = pa.array([f'a "{n}"' for n in numbers], pa.string())
        pq.write_table(pa.table(columns), folder / f"in/{shard:05d}.parquet")
    encoder = f'v = "e.features"\n[encoders.e]\ntype = "support.outputs:Values"\nwidth = {width}\ndtype = "float32"'
    (folder / "job.toml").write_text(JOB + (encoder if width else ""))
    return [folder / "job.toml", "--input", folder / "in", "--output", folder / "out", *sets(output__type=sink)]


def numbered(folder, sink, counts, width=3):
    cli("run", *numbered_job(folder, sink, counts, width))
    return folder / "out"


def without_index(output):
    """A copy beside it, as release 1.0 would have written it."""
    copy = Path(shutil.copytree(output, f"{output}-old", ignore=shutil.ignore_patterns("index", "commits")))
    for path in copy.glob("_shardencode/receipts/*"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "index"}))
    return copy


def data_bytes(output):
    return sum(path.stat().st_size for path in output.rglob("*") if path.is_file() and "_shardencode" not in path.parts)


def flip(path, offset, bit=4):
    data = bytearray(path.read_bytes())
    data[offset] ^= bit
    path.write_bytes(data)


def note_reads(monkeypatch):
    """A list that gets the size of each read from a folder."""
    sizes = []

    def noting(read):
        def call(*arguments):
            data = read(*arguments)
            sizes.append(len(data or b""))
            return data

        return call

    for name in ("read", "read_range"):
        monkeypatch.setattr(LocalStore, name, noting(getattr(LocalStore, name)))
    return sizes
