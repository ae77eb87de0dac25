"""Encoders that read one field each, and counting what a run in this process encodes and decodes."""

from collections import Counter
from pathlib import Path

import numpy as np

import shardencode
from shardencode.media import images
from shardencode.pipeline.runner import Runner
from support.commands import cli, sets

JOB = """
[encoders.picture]
type = "support.counting:Colour"
[encoders.text]
type = "support.counting:Letters"
[output.fields]
colour = "picture.colour"
letters = "text.letters"
caption = "input.text"
sha = "input.image_sha256"
json = { value = "input.meta", add = { length = "text.length" } }
[run]
workers = 0
batch_size = 4
"""


class Colour(shardencode.Encoder):
    reads, outputs = ("image",), ("colour",)

    def prepare(self, sample):
        return np.asarray(sample.image).reshape(-1, 3).mean(0, dtype=np.float32)

    def encode(self, batch):
        return batch


class Frames(Colour):
    reads = ("video",)

    def prepare(self, sample):
        return sample.video.mean((1, 2), dtype=np.float32)


class Letters(shardencode.Encoder):
    reads, outputs = ("text",), ("letters", "length")

    def prepare(self, sample):
        letters = np.frombuffer(sample.text.encode().ljust(40), np.uint8)
        return {"letters": letters / np.float32(7), "length": np.array(len(sample.text))}

    def encode(self, batch):
        return batch


def job(output="out", source="in", **settings):
    Path("job.toml").write_text(JOB)
    return ["job.toml", "--input", source, "--output", output, *sets(**settings)]


def counted(monkeypatch, *arguments, code=0):
    """Run a job. This gives the samples by encoder, with the pictures that were `decoded`, and what was printed."""
    counts, encode, decode = Counter(), Runner.__call__, images.decode_image

    def counting(runner, inputs, keys):
        counts[runner.name] += len(keys)
        return encode(runner, inputs, keys)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "__call__", counting)
        patch.setattr(images, "decode_image", lambda *a, **more: counts.update(["decoded"]) or decode(*a, **more))
        result = cli("run", *arguments, code=code)
    return dict(counts), result
