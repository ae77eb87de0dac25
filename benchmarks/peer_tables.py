"""Runs in Ray's or Daft's venv: for each line of settings, tars to features in Parquet, and the rate.

The clock starts once the peer's last process has loaded the model. Neither peer may reach past this machine.
"""

import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.peer_udf import features


def start_ray(home: str) -> None:
    # Without this file Ray asks the clouds' metadata addresses where it runs, even when usage statistics are off.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # The second name is odd, but that is the switch that binds Ray to loopback, on Linux too.
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray.data

    local = {"address": "local", "_node_ip_address": "127.0.0.1", "_temp_dir": home, "include_dashboard": False}
    ray.init(**local, num_gpus=0, resources={"TPU": 0}, object_store_memory=2 << 30, logging_level="ERROR")
    logging.getLogger("ray.data").setLevel("ERROR")
    ray.data.DataContext.get_current().enable_progress_bars = False


def with_ray(tars: list[str], model: str, output: str, processes: int, threads: int, batch: int) -> None:
    """Tasks that keep their model, and no actors. Without a `batch`, Ray fuses them with the reading."""
    import ray

    def encode(rows: dict[str, np.ndarray]) -> dict[str, object]:
        jpegs = rows["jpg"]
        parts = [features(jpegs[at : at + (batch or 16)], model, threads) for at in range(0, len(jpegs), batch or 16)]
        values, ready = np.concatenate([part[0] for part in parts]), parts[0][1]
        return {"key": rows["__key__"], "features": values, "ready": np.full(len(values), ready)}

    samples = ray.data.read_webdataset(tars, decoder=None, suffixes=["jpg"], override_num_blocks=processes)
    samples.map_batches(encode, batch_size=batch or None).write_parquet(output)


def with_daft(tars: list[str], model: str, output: str, processes: int, threads: int, batch: int) -> None:
    """Daft's own resize has another filter, and so gives other values."""
    import daft
    import pyarrow as pa

    # With as many tars open as there are cores, Daft 0.7 waits for ever.
    daft.set_execution_config(scantask_max_parallel=max((os.cpu_count() or 1) - 1, 1))
    kind = daft.DataType
    result = kind.struct({"features": kind.fixed_size_list(kind.float32(), 512), "ready": kind.float64()})

    def read(file: daft.File) -> bytes:
        with file.open() as opened:
            return opened.read()

    @daft.func.batch(return_dtype=result, unnest=True, use_process=bool(processes), batch_size=batch)
    def encode(files: daft.Series) -> pa.Array:
        values, ready = features(map(read, files.to_pylist()), model, threads)
        columns = [pa.FixedSizeListArray.from_arrays(values.ravel(), 512), np.full(len(values), ready)]
        return pa.StructArray.from_arrays(columns, ["features", "ready"])

    daft.read_webdataset(tars, batch_size=batch).select("__key__", encode(daft.col("jpg"))).write_parquet(output)


if __name__ == "__main__":
    import pyarrow.parquet as pq

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ.update(DO_NOT_TRACK="1", DAFT_ANALYTICS_ENABLED="0", DAFT_PROGRESS_BAR="0")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        if sys.argv[1] == "ray":
            start_ray(home)
        for line in sys.stdin:
            root, _, *setting = json.loads(line)
            tars, started = sorted(map(str, Path(root, "in").glob("*.tar"))), time.time()
            (with_ray if sys.argv[1] == "ray" else with_daft)(tars, f"{root}/model", f"{root}/theirs", *setting)
            ended, ready = time.time(), pq.read_table(f"{root}/theirs", columns=["ready"])["ready"].to_numpy()
            print(len(ready) / (ended - max(started, ready.max())), file=answers, flush=True)
        if sys.argv[1] == "ray":
            sys.modules["ray"].shutdown()
