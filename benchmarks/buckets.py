"""how full the batches are with aspect buckets, and whether memory grows with the shard"""

import io
import json
import random
import tarfile
from pathlib import Path

from PIL import Image

from benchmarks import inputs
from benchmarks.harness import judge, peak_memory, run_job
from shardencode.demo.untrained import write_vq

COUNT, BATCH, SIDE = 1000, 8, 256


def write_mixed(folder: Path, count: int) -> Path:
    """Crops of the photographs. Their aspect ratios lie evenly from 1:4 to 4:1, which is the hardest case."""
    chance, photos, crops = random.Random(0), inputs.photographs(), []
    for number in range(COUNT):
        aspect = 4 ** chance.uniform(-1, 1)
        size = (512, round(512 / aspect)) if aspect > 1 else (round(512 * aspect), 512)
        Image.open(io.BytesIO(photos[number % len(photos)])).crop((0, 0, *size)).save(buffer := io.BytesIO(), "JPEG")
        crops.append(buffer.getvalue())
    folder.mkdir()
    with tarfile.open(folder / "00000.tar", "w") as tar:
        for number in range(count):
            info = tarfile.TarInfo(f"{number:06d}.jpg")
            info.size = len(crops[number % COUNT])
            tar.addfile(info, io.BytesIO(crops[number % COUNT]))
    return folder


def run(folder: Path) -> bool:
    config = {"_class_name": "PaellaVQModel", "levels": 3, "c_hidden": 8, "codebook_size": 16}
    keys = {"type": "vq", "model": str(write_vq(folder / "model", config)), "fit": "bucket", "resolution": SIDE}
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    # Whole batches, as on a GPU. The model is so small that more threads would only wait for each other.
    (folder / "job.toml").write_text(f"[encoders.vq]\n{table}batch_size = {BATCH}\n[run]\nthreads = 1\n")
    peaks = []
    for count in (10 * COUNT, COUNT):
        job = [folder / "job.toml", "--input", write_mixed(folder / f"in-{count}", count), "--output", folder / "out"]
        peaks.append(peak_memory(run_job, [*job, "--device", "cpu", "--batch-size", BATCH]))
    (receipt,) = (json.loads(path.read_text()) for path in folder.glob("out/_shardencode/receipts/*"))
    judge("buckets in use", [len(receipt["buckets"]["vq"])])
    is_full = judge(f"% full, at batch {BATCH}", [100 * receipt["written"] / receipt["batches"] / BATCH], least=80)
    growth = 100 * (peaks[0] / peaks[1] - 1)
    return judge(f"% more memory than {peaks[1]:.0f} MB with a shard ten times as large", [growth], most=10) and is_full
