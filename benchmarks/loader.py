"""Loader on the main job's output, beside webdataset and, if it is installed, MosaicML Streaming"""

import importlib.util
import itertools
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import webdataset
from torch.utils.data import DataLoader, default_collate

from benchmarks import inputs, plain
from benchmarks.harness import alternate, compare, in_child, judge, peak_memory, run_job, spread
from benchmarks.relay import relay_to
from shardencode import Loader
from tests.support import servers

SHARDS, EACH, BATCH, RANKS = 16, 1024, 64, 8
TENSORS = {"f16": plain.F16.lower(), "f8": plain.F8.lower(), "states": plain.CLIP.lower()}  # As webdataset does.
WORKERS = len(os.sched_getaffinity(0))


def rate(make: Callable[[], Iterable[Any]]) -> float:
    """Over one epoch, from before the reader is made."""
    torch.set_num_threads(1)
    start, count = time.perf_counter(), 0
    for batch in make():
        (states,) = (batch[name] for name in (plain.CLIP, TENSORS["states"], "states") if name in batch)
        assert states.shape[1:] == (77, 768)
        count += len(states)
    assert count == SHARDS * EACH
    return count / (time.perf_counter() - start)


def ours(location: str, endpoint: str | None, **more: int) -> Loader:
    return Loader(location, BATCH, num_workers=WORKERS, storage={"endpoint_url": endpoint} if endpoint else {}, **more)


def tars_of(location: str, endpoint: str | None) -> list[str]:
    names = [f"{number:05d}.tar" for number in range(SHARDS)]
    if not endpoint:
        return [f"{location}/{name}" for name in names]
    client = servers.client(endpoint)
    return [client.generate_presigned_url("get_object", {"Bucket": "ready", "Key": f"out/{name}"}) for name in names]


def with_webdataset(urls: list[str], workers: int) -> Iterable[Any]:
    """From a URL it streams each tar through curl, which is its quickest way to a bucket."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).decode()
    batches = samples.batched(BATCH, collation_fn=stack)
    return DataLoader(batches, None, num_workers=workers, multiprocessing_context="fork" if workers else None)


def stack(samples: list[dict[str, Any]]) -> dict[str, Any]:
    tensors = default_collate([{name: sample[name] for name in TENSORS.values()} for sample in samples])
    return tensors | {name: [sample[name] for sample in samples] for name in ("__key__", "json")}


def write_mds(output: Path, folder: Path) -> None:
    from streaming import MDSWriter

    columns = dict.fromkeys(TENSORS, "ndarray") | {"key": "str"}
    with MDSWriter(out=str(folder), columns=columns, hashes=["xxh64"]) as writer:
        for batch in with_webdataset(tars_of(str(output), None), 0):
            for at, key in enumerate(batch["__key__"]):
                writer.write({short: batch[name][at].numpy() for short, name in TENSORS.items()} | {"key": key})


def mosaic_rate(folder: Path, endpoint: str | None) -> float:
    """From a bucket, it copies each shard into a folder first, which is empty here."""
    from streaming import StreamingDataset
    from streaming.base.util import clean_stale_shared_memory

    warnings.simplefilter("ignore")
    os.environ["S3_ENDPOINT_URL"] = endpoint or ""
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        where = {"remote": "s3://ready/mds", "local": cache} if endpoint else {"local": str(folder)}

        def make() -> Iterable[Any]:
            samples = StreamingDataset(**where, shuffle=True, batch_size=BATCH, validate_hash="xxh64")
            samples.streams[0]._downloader.clean_up()  # Or the forked workers would share its connection.
            return DataLoader(samples, BATCH, num_workers=WORKERS, multiprocessing_context="fork")

        try:
            return rate(make)
        finally:
            clean_stale_shared_memory()


def read_as_all_ranks(endpoint: str) -> None:
    for rank in range(RANKS):
        for _ in ours("s3://ready/out", endpoint, rank=rank, world_size=RANKS):
            pass


def seconds_to_a_batch(endpoint: str, state: dict[str, Any] | None) -> float:
    start, loader = time.perf_counter(), ours("s3://ready/out", endpoint)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - start


def state_near_the_end(output: Path) -> dict[str, Any]:
    loader = ours(str(output), None)
    for _ in itertools.islice(loader, len(loader) * 9 // 10):
        pass
    return loader.state_dict()


def open_only(output: Path) -> None:
    ours(str(output), None)
    time.sleep(0.3)


def race(label: str, location: str, endpoint: str | None, mds: Path | None) -> bool:
    tars = tars_of(location, endpoint)
    makers = [partial(ours, location, endpoint), *(partial(with_webdataset, tars, n) for n in (WORKERS, 2 * WORKERS))]
    sides = [partial(in_child, rate, make) for make in makers]
    results = alternate(*sides, *([partial(in_child, mosaic_rate, mds, endpoint)] if mds else []))
    best = max(results[1:3], key=sum)  # Of webdataset with a worker for each core, and with two.
    holds = compare(f"{label}, beside webdataset", results[0], best, 1.3)
    if mds:
        compare(f"{label}, beside MosaicML Streaming", results[0], results[3], 0)
    return holds


def run(folder: Path) -> bool:
    output, mds = folder / "out", folder / "mds" if importlib.util.find_spec("streaming") else None
    inputs.write_shards(folder / "in", SHARDS, EACH)
    in_child(run_job, inputs.job_without_models(folder / "in", output, "input.fast_decode=true", "run.device=cpu"))
    size = sum(path.stat().st_size for path in output.glob("*.tar"))
    print(f"  {SHARDS * EACH:,} samples, {size / 1e9:.2f} GB, batches of {BATCH}")
    if mds:
        in_child(write_mds, output, mds)
    holds = race("from the page cache", str(output), None, mds)
    idle, busy = (peak_memory(*call) for call in ((open_only, output), (rate, partial(ours, str(output), None))))
    judge("MB of memory for reading", [busy - idle])
    if not shutil.which("weed"):
        print("  the rest needs SeaweedFS (weed)")
        return False
    with servers.seaweed(Path(tempfile.mkdtemp(dir=folder))) as url, relay_to(url, 0.05) as relay:
        client = servers.client(url)
        for path in [*output.rglob("*.*"), *(mds.iterdir() if mds else ())]:
            client.put_object(Bucket="ready", Key=str(path.relative_to(folder)), Body=path.read_bytes())
        holds &= race("from S3 with 50 ms a request", "s3://ready/out", relay.url, mds)
        relay.sizes.clear()
        in_child(read_as_all_ranks, relay.url)
        holds &= judge(f"times the tars' bytes, downloaded by {RANKS} ranks", [sum(relay.sizes) / size], most=1.2)
        states = (None, in_child(state_near_the_end, output))
        fresh, resumed = alternate(*(partial(in_child, seconds_to_a_batch, relay.url, state) for state in states))
    print(f"  seconds to the first batch from S3: {spread(fresh)}, and {spread(resumed)} from 90% of the epoch")
    return judge("  ratio", [a / b for a, b in zip(resumed, fresh, strict=True)], most=1.1) and holds
