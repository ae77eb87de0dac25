"""An encoder's own `image`, `same_view_as`, and what a user's encoder declares that it reads."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import models
from support.cases import picture, saved
from support.commands import cli, sets
from support.data import write_tar

from shardencode import Dataset, Loader
from shardencode.job.building import build_job
from shardencode.job.file import JobFile
from shardencode.media import images

# For each picture: its size, its bucket's height and width, the size that covers that, and the crop's left and top.
PICTURES = [
    ((80, 80), (32, 32), (32, 32), (0, 0)),
    ((200, 40), (16, 64), (80, 16), (8, 0)),
    ((40, 160), (48, 16), (16, 64), (0, 8)),
    ((120, 80), (32, 32), (48, 32), (8, 0)),
]
OWN = """
import numpy as np
import shardencode

class Whole(shardencode.Encoder):
    reads = ("image",)

    def prepare(self, sample):
        return np.asarray(sample.image)

    def encode(self, batch):
        return batch

class Counter(Whole):
    reads = ("cls", "text")

    def prepare(self, sample):
        return np.array([len(sample.fields), len(sample.text)])

class Square(Counter):
    def encode(self, batch):
        return batch[:, :1].repeat(1, len(batch))

class Liar(Counter):
    reads = ("cls",)
"""


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    model = models.vae(tmp_path_factory.mktemp("vae"))
    return {"type": "vae", "model": model, "fit": "bucket", "resolution": 32, "buckets": [[32, 32], [16, 64], [48, 16]]}


def run(input, encoders, *more, code=0):
    Path("own.py").write_text(OWN)
    tables = {"input": input} | {f"encoders.{name}": keys for name, keys in encoders.items()}
    lines = (
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in keys.items())
        for name, keys in tables.items()
    )
    Path("job.toml").write_text("".join(lines))
    return cli("run", "job.toml", "--output", "out", "--device", "cpu", *sets(run__workers=0), *more, code=code)


def photo(number):
    return picture(number, PICTURES[number % 4][0]).convert("RGB")


def crop_of(image, number):
    _, (height, width), covering, (left, top) = PICTURES[number % 4]
    return image.resize(covering, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height))


def photos():
    return {"path": write_tar(Path("in/0.tar"), [(f"{n}.png", saved(photo(n))) for n in range(4)]).parent}


def as_input(image, mean, deviation):
    return ((torch.tensor(np.array(image)) / 255 - torch.tensor(mean)) / torch.tensor(deviation)).permute(2, 0, 1)[None]


@pytest.mark.slow
@pytest.mark.parametrize("flip", [False, True])
def test_dinov2_sees_the_vaes_crop_in_every_bucket(tmp_path, vae, flip):
    import transformers

    model = transformers.AutoModel.from_pretrained(folder := models.dinov2(tmp_path / "dino"))
    patch = model.config.patch_size
    dino = {"type": "image", "model": folder, "same_view_as": "vae", "resolution": 4 * patch}
    fields = sets(output__fields__grid="dino.grid", output__fields__pooled="dino.pooled", output__fields__z="vae.mean")
    run(photos(), {"dino": dino | {"resample": "pillow_bicubic"}, "vae": vae | {"flip": flip}}, *fields)
    samples = list(Dataset("out"))
    assert len(samples) == 4
    for sample in samples:
        number = int(sample["__key__"])
        crop = crop_of(ImageOps.mirror(photo(number)) if flip else photo(number), number)
        rows, columns = crop.height // 8, crop.width // 8
        seen = crop.resize((columns * patch, rows * patch), Image.Resampling.BICUBIC)
        tokens = model(as_input(seen, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])).last_hidden_state[0].detach()
        torch.testing.assert_close(sample["pooled"], tokens[0], atol=1e-4, rtol=0)
        torch.testing.assert_close(sample["grid"], tokens[1:].view(rows, columns, -1), atol=1e-4, rtol=0)


def pairs_in_tars(pairs):
    members = [(f"{n}.{half}.png", data) for n, pair in enumerate(pairs) for half, data in pair.items()]
    return {"path": write_tar(Path("in/0.tar"), members).parent}


def pairs_in_parquet(pairs):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{half: {"bytes": data} for half, data in pair.items()} for pair in pairs]
    pq.write_table(pa.Table.from_pylist(rows), "pairs.parquet")
    return {"type": "parquet", "path": "pairs.parquet"}


def pairs_in_folders(pairs):
    for number, pair in enumerate(pairs):
        for half, data in pair.items():
            Path("in", half).mkdir(parents=True, exist_ok=True)
            Path("in", half, f"{number}.png").write_bytes(data)
    return {"type": "folder", "path": "in/target", "folders.source": "source"}


def pairs_in_a_manifest(pairs):
    pairs_in_folders(pairs)
    rows = [{half: f"{half}/{number}.png" for half in pair} for number, pair in enumerate(pairs)]
    Path("in/pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"type": "manifest", "path": "in/pairs.jsonl", "image": "target"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [pairs_in_tars, pairs_in_parquet, pairs_in_folders, pairs_in_a_manifest])
def test_an_editing_set_gives_both_latents_and_skips_half_a_pair(vae, layout):
    from diffusers import AutoencoderKL

    pairs = [{"source": saved(ImageOps.invert(photo(n))), "target": saved(photo(n))} for n in range(9)]
    del pairs[8]["source"]
    target = vae if layout is pairs_in_folders else vae | {"image": "target"}
    source = {"type": "vae", "model": vae["model"], "resolution": 32, "image": "source", "same_view_as": "target"}
    run(layout(pairs), {"source": source, "target": target})
    assert "missing image source" in cli("status", "out", "--skipped").out
    model, seen = AutoencoderKL.from_pretrained(vae["model"]), []
    for batch in Loader("out", batch_size=2, num_workers=0):
        assert batch["source.mean"].shape == batch["target.mean"].shape and len(batch["source.mean"]) == 2
        for row, key in enumerate(batch["__key__"]):
            seen.append(number := int(re.findall(r"\d+", key)[-1]))
            for half, data in pairs[number].items():
                theirs = model.encode(as_input(crop_of(Image.open(io.BytesIO(data)), number), 0.5, 0.5)).latent_dist
                torch.testing.assert_close(batch[f"{half}.mean"][row], theirs.mean[0].detach(), atol=1e-4, rtol=0)
    assert sorted(seen) == list(range(8))


@pytest.mark.slow
def test_a_users_encoder_follows_a_view_and_each_picture_is_decoded_once(vae, monkeypatch):
    decoded, decode = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda data, **how: decoded.append(data) or decode(data, **how))
    other = saved(picture(9, (64, 64)).convert("RGB"))
    members = [(f"{n}.{name}", data) for n in range(4) for name, data in [("a.png", saved(photo(n))), ("b.png", other)]]
    whole = {"type": "own.py:Whole", "same_view_as": "vae"}
    encoders = {"vae": vae | {"image": "a"}, "same": whole, "twin": whole | {"image": "b"}}
    run({"path": write_tar(Path("in/0.tar"), [*members, ("3.c.png", b"unread")])}, encoders)
    assert len(decoded) == 8
    for sample in Dataset("out"):
        number = int(sample["__key__"])
        assert (sample["same.features"].numpy() == np.array(crop_of(photo(number), number))).all()
        height, width = PICTURES[number][1]
        twin = ImageOps.fit(Image.open(io.BytesIO(other)).resize([max(width, height)] * 2, 1), (width, height))
        assert (sample["twin.features"].numpy() == np.array(twin)).all()


@pytest.mark.parametrize("sink", ["webdataset", "parquet", "files"])
def test_a_users_encoder_keeps_each_pictures_size(sink):
    pictures = [photo(n) for n in (0, 0, 1, 2, 1, 3)]
    for shard, numbers in enumerate([(0, 1), (2, 3, 4, 5)]):
        write_tar(Path(f"in/{shard}.tar"), [(f"{n}.png", saved(pictures[n])) for n in numbers])
    run({"path": "in"}, {"e": {"type": "own.py:Whole"}}, *sets(output__type=sink))
    stored = {int(sample["__key__"]): sample["e.features"].numpy() for sample in Dataset("out")}
    assert len(stored) == 6 and all(np.array_equal(stored[n], np.array(pictures[n])) for n in stored)
    cli("verify", "out", "--deep")
    batches = list(Loader("out", batch_size=2, num_workers=0))
    assert {tuple(batch["e.features"].shape) for batch in batches} >= {(2, 80, 80, 3), (2, 40, 200, 3)}


@pytest.mark.parametrize("sink", ["npy", "csv"])
def test_a_sink_of_one_shape_refuses_a_second(sink):
    result = run(photos(), {"e": {"type": "own.py:Whole"}}, *sets(output__type=sink), code=None)
    assert result.code and "shape" in result.err and "webdataset" in result.err and "Traceback" not in result.err
    assert not list(Path("out").glob("*.features*"))


def test_a_users_encoder_gets_only_what_it_declares():
    input = {"path": write_tar(Path("in/0.tar"), [("a.png", b"no picture"), ("a.cls", b"3"), ("a.txt", b"a cat")])}
    assert 'Add "text"' in run(input, {"e": {"type": "own.py:Liar"}}, code=2).err
    run(input, {"e": {"type": "own.py:Counter"}})
    assert [sample["e.features"].tolist() for sample in Dataset("out")] == [[2, 5]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"same_view_as": "vea"}, "Did you mean vae?"),
        ({"same_view_as": "e"}, "has same_view_as itself"),
        ({"same_view_as": "vae", "fit": "crop"}, "Remove those"),
        ({"same_view_as": "vae", "type": "timm"}, "takes only squares"),
        ({"same_view_as": "words"}, "no built-in encoder of images"),
    ],
)
def test_a_view_that_cannot_be_taken_is_refused(keys, message):
    vae, words = {"type": "vae", "model": "m", "fit": "bucket"}, {"type": "text", "model": "m"}
    assert (
        message in run(photos(), {"vae": vae, "words": words, "e": {"type": "image", "model": "m"} | keys}, code=2).err
    )


def test_a_job_knows_which_fields_each_part_reads():
    encoders = {
        "vae": {"type": "vae", "model": "m"},
        "control": {"type": "vae", "model": "m", "image": "source", "same_view_as": "vae"},
        "t5": {"type": "text", "model": "m", "caption": ["json.long", "txt"]},
    }
    fields = {"a": "vae.mean", "b": "control.mean", "c": "t5.states", "d": "input.cls", "e": "input.key"}
    table = {"input": {"path": "in", "image": "target.png"}, "output": {"path": "out", "fields": fields}}
    job = build_job(JobFile("job", table | {"encoders": encoders, "filters": {"f": {"field": "score", "min": 1}}}))
    names = ["target.png", "SOURCE.JPG", "source.txt", "json", "txt.gz", "cls", "score", "caption", "jpg"]

    def covered(reads):
        return [name for name in names if any(read.covers(name) for read in reads)]

    assert covered(job.reads_of("vae")) == ["target.png"]
    assert covered(job.reads_of("control")) == ["target.png", "SOURCE.JPG"]
    assert covered(job.reads_of("t5")) == ["json", "txt.gz"]
    assert (covered(job.stored_reads), covered(job.filter_reads)) == (["cls"], ["score"])
    assert set(names) - set(covered(job.reads)) == {"source.txt", "caption", "jpg"}


def test_a_shape_may_follow_the_batch():
    input = {"path": write_tar(Path("in/0.tar"), [(f"{n}.txt", b"a") for n in range(3)])}
    encoders = {"e": {"type": "own.py:Square", "batch_size": 2}}
    assert "run.batch_size = 2" in run(input, encoders, code=1).err
    run(input, encoders, *sets(run__batch_size=2))
    assert sorted(sample["e.features"].tolist() for sample in Dataset("out")) == [[1], [1, 1], [1, 1]]
