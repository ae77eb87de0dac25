"""Inputs for tests, and reading outputs without the code under test."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from support.cases import picture, saved, tar
from support.commands import sets

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests/data/golden"
PHOTOS = ROOT / "src/shardencode/demo"
PROBE = Path(__file__).with_name("probe.toml")
GOLDEN_MODELS = {"f16": GOLDEN / "models/vqgan", "f8": GOLDEN / "models/paella", "clip": GOLDEN / "models/clip"}
MODELS = sets(**{f"encoders__{name}__model": folder for name, folder in GOLDEN_MODELS.items()})


def colour(number):
    return [number % 256, number // 256, 7]


def flat_png(number):
    """A picture whose colour says which sample it is."""
    return saved(Image.new("RGB", (12, 8), tuple(colour(number))))


def members(key, number):
    meta = json.dumps({"n": number}).encode()
    return [(f"{key}.png", flat_png(number)), (f"{key}.txt", f"caption {number}".encode()), (f"{key}.json", meta)]


def write_tar(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar(entries))
    return path


def write_shards(folder, shards=3, each=5):
    for shard in range(shards):
        numbers = range(shard * each, (shard + 1) * each)
        write_tar(folder / f"{shard:05d}.tar", [m for number in numbers for m in members(f"{number:06d}", number)])
    return folder


def write_pictures(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        kind = "PNG" if name.lower().endswith("png") else "JPEG"
        (folder / name).write_bytes(saved(picture(seed, (70 + 9 * seed, 90 - 5 * seed)), kind))
    return folder


def write_imagenet(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = sorted(write_pictures(folder / "pictures", [f"{n}.jpg" for n in range(6)]).iterdir())
    (folder / "data").mkdir()
    for name, part in (
        ("train-00000-of-00002", [0, 1]),
        ("train-00001-of-00002", [2]),
        ("validation-00000-of-00001", [3, 4]),
    ):
        rows = [{"image": {"bytes": paths[n].read_bytes(), "path": paths[n].name}, "label": 100 + n} for n in part]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"data/{name}.parquet")
    unlabelled = [{"image": {"bytes": paths[5].read_bytes(), "path": "5.jpg"}}]
    pq.write_table(pa.Table.from_pylist(unlabelled), folder / "data/test-00000-of-00001.parquet")
    return [Image.open(path) for path in paths]


def probe(source, output, *more, **settings):
    """Arguments for a job whose encoder gives each picture's mean colour and its caption's length."""
    return [PROBE, "--input", source, "--output", output, *sets(**settings), *more]


def read_tar(source):
    """{key: {field: value}}"""
    import torch

    samples = {}
    with tarfile.open(fileobj=io.BytesIO(source if isinstance(source, bytes) else source.read_bytes())) as archive:
        for member in archive:
            folder, slash, base = member.name.rpartition("/")
            stem, _, field = base.partition(".")
            value = archive.extractfile(member).read()
            if field.endswith("pth"):
                value = torch.load(io.BytesIO(value), weights_only=True)
            elif field.endswith("npy"):
                value = np.load(io.BytesIO(value))
            samples.setdefault(folder + slash + stem, {})[field] = json.loads(value) if field == "json" else value
    return samples


def data_files(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and "_shardencode" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def receipts(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("_shardencode/receipts/*.json"))]
