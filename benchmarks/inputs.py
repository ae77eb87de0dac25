"""Shards of real photographs, and models with random weights."""

import functools
import io
import json
import random
import tarfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from PIL import Image

CONFIGS = Path(__file__).with_name("configs")
STAND_INS = Path(__file__).with_name("stand_ins.py")


@functools.cache
def photographs(short_side: int = 512) -> list[bytes]:
    """The demo's photographs as JPEG at img2dataset's quality."""
    folder, photos = resources.files("shardencode.demo"), []
    for size in ((683, 512), (512, 768), (640, 512), (512, 512)):
        for name in json.loads(folder.joinpath("captions.json").read_text()):
            image = Image.open(io.BytesIO(folder.joinpath(name).read_bytes())).convert("RGB")
            scaled = (size[0] * short_side // 512, size[1] * short_side // 512)
            image.resize(scaled, Image.Resampling.LANCZOS).save(buffer := io.BytesIO(), "JPEG", quality=95)
            photos.append(buffer.getvalue())
    random.Random(0).shuffle(photos)
    return photos


def captions() -> Iterator[str]:
    """With the untrained tokenizer they average 16 tokens, as LAION's do, and some are four times as long."""
    while True:
        for tokens in (4, 6, 8, 9, 10, 11, 12, 12, 13, 14, 15, 16, 18, 22, 26, 60):
            yield "".join(chr(97 + (tokens * at) % 26) for at in range(tokens - 2))


def write_shards(folder: Path, shards: int, each: int, short_side: int = 512) -> list[Path]:
    """All are links to one tar."""
    folder.mkdir(parents=True)
    paths, photos = [folder / f"{number:05d}.tar" for number in range(shards)], photographs(short_side)
    with tarfile.open(paths[0], "w") as tar:
        for number, caption in zip(range(each), captions(), strict=False):
            key = f"{number:09d}"
            meta = {"url": f"https://example.com/images/{key}.jpg", "caption": caption, "key": key, "status": "success"}
            meta |= {"width": 683, "height": 512, "original_width": 1600, "original_height": 1200, "sha256": "0" * 64}
            members = {"jpg": photos[number % len(photos)], "json": json.dumps(meta).encode(), "txt": caption.encode()}
            for extension, data in members.items():
                info = tarfile.TarInfo(f"{key}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    return paths


def config(name: str) -> dict[str, Any]:
    return dict(json.loads((CONFIGS / f"{name}.config.json").read_text()))


def full_size_models(folder: Path) -> dict[str, Path]:
    from shardencode.demo.untrained import write_vq

    f16, f8 = (write_vq(folder / name, config(name)) for name in ("vqgan", "paella"))
    return {"f16": f16, "f8": f8, "clip": full_size_clip(folder / "clip")}


def full_size_clip(folder: Path) -> Path:
    from shardencode.demo.untrained import write_clip_text

    return write_clip_text(folder, {key: value for key, value in config("clip").items() if "token_id" not in key})


def settings(*pairs: str) -> list[str]:
    return [word for pair in pairs for word in ("--set", pair)]


def main_job(source: Any, output: Any, models: dict[str, Path], *more: str) -> list[Any]:
    chosen = (f"encoders.{name}.model={folder}" for name, folder in models.items())
    return ["coyo", "--input", source, "--output", output, *settings(*chosen, *more)]


def job_without_models(source: Any, output: Any, *more: str) -> list[Any]:
    classes = {"f16": "F16", "f8": "F8", "clip": "States"}
    return main_job(source, output, {}, *(f"encoders.{n}.type={STAND_INS}:{c}" for n, c in classes.items()), *more)


def stacked(tar: Path, count: int | None = None) -> dict[str, Any]:
    """Each tensor field of the main job's tar, in the order of the keys. `count` takes only the first samples."""
    import torch

    fields: dict[str, list[Any]] = {}
    with tarfile.open(tar) as archive:
        for member in sorted(archive, key=lambda member: member.name)[: count and 4 * count]:
            if member.name.endswith(".pth") and (file := archive.extractfile(member)):
                fields.setdefault(member.name.partition(".")[2], []).append(torch.load(io.BytesIO(file.read())))
    return {name: torch.stack(rows) for name, rows in fields.items()}
