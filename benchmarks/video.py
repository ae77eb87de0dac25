"""1080p H.264 at 30 frames a second to 480p clips at 16, without a model, against the trainers' method"""

import io
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import ClassVar

import av
import numpy as np
from PIL import Image, ImageOps

from benchmarks import inputs
from benchmarks.harness import alternate, compare, in_child, judge, our_rate, peak_memory, run_job, timed
from shardencode.encoders.contract import EncoderSettings
from shardencode.encoders.pixel_input import LoadedPixelEncoder, with_pixels
from shardencode.media.pixels import Pixels
from shardencode.media.reads import Read

COUNT, FRAMES, FPS, SHAPE = 2 * (os.cpu_count() or 1), 81, 16, (480, 832)
SOURCE_FRAMES, SOURCE_FPS = 153, 30


class Frames(EncoderSettings):
    """It takes the view that the job `wan` takes, and stores a few of its pixels."""

    outputs: ClassVar = ("pixels",)

    def reads(self):
        return (Read("video"),)

    def examine(self, facts):
        return with_pixels(facts, Pixels(640, SHAPE[1], "bucket", "pillow_lanczos", buckets=(SHAPE,), kind="video"))

    def load(self, facts, device):
        loaded = LoadedPixelEncoder(facts.pixels)
        loaded.encode = lambda batch: batch[:, :, ::40, ::40]
        return loaded


def write_video(path: Path) -> Path:
    """A pan over a photograph, with grain, at 8 Mbit/s and with a key frame every two seconds."""
    photo = np.asarray(Image.open(io.BytesIO(inputs.photographs()[0])).convert("RGB").resize((2600, 1400)))
    grain = np.random.default_rng(0).integers(0, 12, (1200, 2000, 1), np.uint8)
    with av.open(path, "w") as file:
        options = {"preset": "veryfast", "g": "60", "colorspace": "bt709"}
        stream = file.add_stream("libx264", SOURCE_FPS, options, width=1920, height=1080, bit_rate=8_000_000)
        for at in range(SOURCE_FRAMES):
            pixels = photo[2 * at :][:1080, 4 * at :][:, :1920].clip(0, 240) + grain[at * 37 % 99 :][:1080, :1920]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels).reformat(format="yuv420p", dst_colorspace=1)))
        file.mux(stream.encode())
    return path


def repeated(video: Path, folder: Path, copies: int, times: int = 1) -> Path:
    folder.mkdir()
    with av.open(folder / "0.mp4", "w") as file:
        for turn in range(times):
            with av.open(video) as source:
                stream = file.streams[0] if turn else file.add_stream_from_template(source.streams[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    later = round(turn * SOURCE_FRAMES / SOURCE_FPS / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + later, packet.dts + later, stream
                    file.mux(packet)
    for number in range(1, copies):
        shutil.copy(folder / "0.mp4", folder / f"{number}.mp4")
    return folder


def trainers_clip(path: Path, selects_first: bool = False) -> np.ndarray:
    """With Pillow's default filter, which is cheaper than our Lanczos."""
    chosen = [min(round(at * SOURCE_FPS / FPS), SOURCE_FRAMES - 1) for at in range(FRAMES)]
    with av.open(path) as file:
        images = (frame.to_image() for frame in file.decode(video=0))
        fitted = {n: ImageOps.fit(i, SHAPE[::-1]) for n, i in enumerate(images) if n in chosen or not selects_first}
    return np.stack([fitted[at] for at in chosen])[:, ::40, ::40]


def trainers_rate(folder: Path, selects_first: bool) -> float:
    with ProcessPoolExecutor() as pool:
        return COUNT / timed(list, pool.map(partial(trainers_clip, selects_first=selects_first), folder.iterdir()))


def job(source: Path, frames: int = FRAMES, clips: str = "first") -> list:
    path = source.parent / "job.toml"
    path.write_text(
        f'[input]\ntype = "folder"\nfps = {FPS}\nframes = {frames}\nclips = "{clips}"\n'
        '[encoders.frames]\ntype = "benchmarks.video:Frames"\n[run]\nbatch_size = 1\nthreads = 1\n'
    )
    return [path, "--input", source, "--output", source.parent / "out", "--device", "cpu"]


def run(folder: Path) -> bool:
    from shardencode import Dataset

    video = write_video(folder / "video.mp4")
    source = repeated(video, folder / "in", COUNT)
    sides = (partial(in_child, trainers_rate, source, selects_first) for selects_first in (False, True))
    ours, theirs, better = alternate(partial(our_rate, job(source)), *sides)
    holds = compare("every frame resized", ours, theirs, 2, "clips/s")
    compare("only the chosen frames resized", ours, better, 0, "clips/s")
    stored = next(iter(Dataset(folder / "out")))["frames.pixels"].numpy().astype(int)
    holds &= judge("levels between their pixels and ours", [np.abs(stored - trainers_clip(video)).mean()], most=6)
    # With all clips, the short videos must have enough of them to fill the queues too.
    cases = {"its first clip": ((2, 2), FRAMES, "first"), "all its clips of 17 frames": ((3, 1), 17, "all")}
    for label, (copies, frames, clips) in cases.items():
        sources = (repeated(video, folder / f"{clips}-{n}", count, n) for count, n in zip(copies, (1, 10), strict=True))
        before, after = (peak_memory(run_job, job(each, frames, clips)) for each in sources)
        label = f"% more memory than {before:.0f} MB for a video ten times as long, and {label}"
        holds &= judge(label, [100 * (after / before - 1)], most=10)
    return holds
