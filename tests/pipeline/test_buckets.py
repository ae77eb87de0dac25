"""Aspect buckets and `flip`, from a folder of pictures to each way of reading the output."""

import base64
import io
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import models
from support.cases import picture
from support.commands import cli, sets
from support.data import GOLDEN_MODELS, receipts

from shardencode import Dataset
from shardencode.media.buckets import default_buckets
from shardencode.media.images import Decoded
from shardencode.media.pixels import Pixels
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.stages.filling import OpenBatches
from shardencode.pipeline.stages.preparing import Ready

pytestmark = pytest.mark.slow

BUCKETS = [[16, 16], [8, 32], [24, 10]]
# For each picture: its width and height, its bucket, the size that covers that, and the crop's top and left.
PICTURES = [
    ((40, 40), (16, 16), (16, 16), (0, 0)),
    ((100, 20), (8, 32), (40, 8), (0, 4)),
    ((20, 60), (24, 10), (10, 30), (3, 0)),
    ((60, 40), (16, 16), (24, 16), (0, 4)),
    ((64, 24), (8, 32), (32, 12), (2, 0)),
    ((30, 60), (24, 10), (12, 24), (0, 1)),
    ((8, 8), (16, 16), (16, 16), (0, 0)),
]
JOB = """
[input]
type = "folder"
[encoders.vae]
type = "vae"
fit = "bucket"
patch_size = 1
resolution = 16
[output.fields]
mean = "vae.mean"
size = "vae.original_size"
offset = "vae.crop_offset"
[run]
batch_size = 2
workers = 0
device = "cpu"
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.vae(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(model):
    Path("in").mkdir()
    for number, (size, *_) in enumerate(PICTURES):
        picture(number, size).convert("RGB").save(f"in/{number}.png")
    Path("job.toml").write_text(JOB)

    def run(*more, code=0, **keys):
        settings = sets(**{"encoders__vae__model": model, "encoders__vae__buckets": BUCKETS} | keys)
        return cli("run", "job.toml", "--input", "in", "--output", "out", *settings, *more, code=code)

    return run


def expected_latents(model, flip=False):
    import diffusers

    vae = diffusers.AutoencoderKL.from_pretrained(model).requires_grad_(False)
    for number, (_, (height, width), covering, (top, left)) in enumerate(PICTURES):
        image = Image.open(f"in/{number}.png")
        image = (ImageOps.mirror(image) if flip else image).resize(covering, Image.Resampling.LANCZOS)
        pixels = torch.tensor(np.array(image.crop((left, top, left + width, top + height)))).permute(2, 0, 1)
        yield vae.encode(pixels[None] / 127.5 - 1).latent_dist.mean[0]


@pytest.mark.parametrize(("sink", "flip"), [("webdataset", False), ("parquet", True), ("files", False)])
def test_each_image_gets_its_nearest_bucket_and_keeps_its_place(run, model, sink, flip):
    run(output__type=sink, encoders__vae__flip=flip)
    dataset = Dataset("out")
    assert [sample["__key__"] for sample in dataset] == [f"{number}.png" for number in range(len(PICTURES))]
    for sample, latents, (size, _, _, offset) in zip(dataset, expected_latents(model, flip), PICTURES, strict=True):
        torch.testing.assert_close(sample["mean"], latents, atol=1e-4, rtol=0)
        assert (sample["size"].tolist(), sample["offset"].tolist()) == ([size[1], size[0]], list(offset))
    assert dataset.fields["mean"]["shape"] == [4, -1, -1] and "sound" in cli("verify", "out", "--deep").out
    samples = list(dataset)
    assert dataset.collate(samples[::3])["mean"].shape == (3, 4, 8, 8) and len(dataset.collate(samples)["mean"]) == 7

    cli("export", "out", "arrays")
    values, offsets, shapes = (np.load(f"arrays/mean{part}.npy") for part in ("", ".offsets", ".shapes"))
    for at, sample in enumerate(samples):
        assert np.array_equal(values[offsets[at] : offsets[at + 1]].reshape(shapes[at]), sample["mean"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"output__type": "npy"}, 'Use output.type = "webdataset", "parquet" or "files"'),
        ({"output__type": "csv"}, "vae.mean has a shape that differs"),
        ({"encoders__vae__buckets": [[16, 15]]}, "buckets has a side of 15, which does not fit this model"),
        ({"encoders__vae__buckets": [[0, 16]]}, "buckets has 0 x 16"),
        ({"encoders__vae__buckets": []}, "at least one [height, width]"),
        ({"encoders__vae__buckets": [16, 16]}, "buckets must be a list"),
        ({"encoders__vae__fit": "crop"}, 'buckets needs fit = "bucket"'),
        ({"encoders__vae__type": "timm"}, "encoders.vae takes only squares"),
    ],
)
def test_what_cannot_work_is_refused_before_encoding(run, keys, message):
    assert message in run(code=2, **keys).err and not receipts(Path("out"))


def test_the_dry_run_and_the_report_show_the_buckets(run):
    cropped = np.mean([1 - np.prod(bucket) / np.prod(covering) for _, bucket, covering, _ in PICTURES])
    price = run("--skip-upload").out
    assert re.findall(r"([\d.]+)%  (\d+x\d+)", price) == [("28.6", "24x10"), ("42.9", "16x16"), ("28.6", "8x32")]
    assert f"{cropped:.1%} of an image is cropped away" in price and "batches    88% full" in price
    run()
    page = Path(cli("report", "out").out.strip()).read_text().partition("Buckets of vae")[2].partition("</section>")[0]
    assert re.findall(r'title="(\w+)".*?<b>(\d+)', page) == [("24x10", "2"), ("16x16", "3"), ("8x32", "2")]
    assert f"{cropped:.1%} of an image" in page


def test_the_report_decodes_latents_on_request(run, model):
    import diffusers

    run()
    assert Path(cli("report", "out").out.strip()).read_text().count("<img") == 7
    page = Path(cli("report", "out", "--decode").out.strip()).read_text()
    shown = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)', page)]
    vae = diffusers.AutoencoderKL.from_pretrained(model).requires_grad_(False)
    for before, after, latents in zip(shown[::2], shown[1::2], list(expected_latents(model))[:4], strict=True):
        decoded = (vae.decode(latents[None]).sample[0].permute(1, 2, 0) * 127.5 + 127.5).clamp(0, 255).round()
        Image.fromarray(decoded.byte().numpy()).save(buffer := io.BytesIO(), "JPEG", quality=88)
        assert before.size == after.size and abs(np.array(after, int) - Image.open(buffer)).mean() < 2


def test_bucketed_codes_keep_their_two_axes(run):
    keys = {"type": "vq", "model": GOLDEN_MODELS["f8"], "buckets": [[16, 16], [8, 32]]}
    Path("job.toml").write_text(re.sub(r"\[output.fields][^[]*", "", JOB))
    run(**{f"encoders__vae__{key}": value for key, value in keys.items()})
    assert [tuple(sample["vae.codes"].shape) for sample in Dataset("out")][:2] == [(2, 2), (1, 4)]
    assert "nothing to --decode" in cli("report", "out", "--decode", code=2).err


@pytest.mark.parametrize(("side", "multiple"), [(1024, 8), (1024, 32), (512, 16), (1328, 16), (256, 64), (32, 32)])
def test_the_usual_buckets_keep_the_area_in_the_models_multiples(side, multiple):
    buckets = default_buckets(side, multiple)
    assert (side, side) in buckets and {(width, height) for height, width in buckets} == set(buckets)
    for height, width in buckets:
        assert height % multiple == width % multiple == 0 and 0.9 <= height * width / side**2 <= 1
    if side == 1024:  # Some of SDXL's.
        assert {(896, 1152), (832, 1216), (768, 1344), (512, 2048)} <= set(buckets)


@pytest.mark.parametrize("resample", ["float_bilinear", "bilinear", "pillow_bilinear"])
@pytest.mark.parametrize("size", [(90, 31), (40, 900), (48, 20)])
def test_every_kind_of_resize_reaches_a_bucket(resample, size):
    image = picture(0, size).convert("RGB")
    pixels = Pixels(32, 48, "bucket", resample, buckets=((20, 48), (44, 24)), flip=True)
    ours = pixels.apply(Decoded(image, size)) * (255.0 if pixels.is_float else 1.0)
    (height, width), scale = ours.shape[:2], max(ours.shape[0] / size[1], ours.shape[1] / size[0])
    resized = ImageOps.mirror(image).resize([int(side * scale + 1e-9) for side in size], Image.Resampling.BILINEAR)
    top, left = round((resized.height - height) / 2), round((resized.width - width) / 2)
    assert (height, width) == ((20, 48) if size[0] > size[1] else (44, 24))
    assert abs(ours - np.array(resized)[top : top + height, left : left + width]).max() < 2
    if pixels.is_float and (later := pixels.defer(Decoded(image, size))).pixels:
        assert abs(pixels.apply_on_device(torch.tensor(later.image)).numpy() * 255 - ours).max() < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_no_sample_waits_longer_than_the_window(seed):
    chance, batches, sent = random.Random(seed), OpenBatches(4, Device(torch.device("cpu"))), set()
    shapes = chance.choices([(1, n) for n in range(1, 9)], [2**n for n in range(8)], k=1000)
    for number, shape in enumerate(shapes):
        sample = Ready(str(number), 0, {("e", None): np.full(shape, number)}, {}, None, 0, (), str(shape))
        for batch in [*batches.add(sample), *(batches.rest() if number == 999 else ())]:
            assert batch.inputs["e", None][:, 0, 0].tolist() == batch.numbers and len(batch.numbers) <= 4
            sent.update(batch.numbers)
        assert sent >= set(range(number - 80))
    assert len(sent) == 1000
