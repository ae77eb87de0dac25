"""What Loader draws for a sample: its latents, its side and its caption."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import models
from support.cases import picture, saved
from support.commands import cli
from support.data import write_tar

from shardencode import Dataset, Loader
from shardencode.errors import UsageError
from shardencode.media.scaling import Scaling, scaling_in

pytestmark = pytest.mark.slow

JOB = """
run.workers = 0
[encoders]
vae = {type = "vae", model = "vae", resolution = 32}
mirrored = {type = "vae", model = "vae", resolution = 32, flip = true}
small = {type = "vae", model = "vae", resolution = 8}
each = {type = "text", model = "t5", max_length = 12, all_captions = true}
first = {type = "text", model = "t5", max_length = 12, caption = "txt.0"}
[output.fields]
mean = "vae.mean"
std = "vae.std"
mirrored_mean = "mirrored.mean"
mirrored_std = "mirrored.std"
small = "small.mean"
states = "each.states"
lengths = "each.length"
ids = "first.ids"
txt = "input.text"
json = {value = "input.meta", add = {length = "first.length"}}
"""
FIELDS = ["vae.latents", "states", "lengths", "txt"]


def captions(number):
    return [" ".join(["a"] * (2 + at)) for at in range(1 + number % 3)]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latents")
    models.random_vae("AutoencoderKL").save_pretrained(folder / "vae")
    models.t5(folder / "t5")
    about = json.dumps({"caption": "a a", "width": 7}).encode()
    files = [
        {"png": saved(picture(n, (32, 32))), "txt": "\n".join(captions(n)).encode(), "json": about} for n in range(12)
    ]
    write_tar(
        folder / "in/0.tar", [(f"{n}.{name}", data) for n, each in enumerate(files) for name, data in each.items()]
    )
    (folder / "job.toml").write_text(JOB)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        cli("run", "job.toml", "--input", "in", "--output", "out")
    return folder / "out"


def by_key(batches, name):
    return {key: value for batch in batches for key, value in zip(batch["__key__"], batch[name], strict=True)}


def test_noise_is_normal_and_new_for_each_sample_and_epoch_and_the_same_after_a_resume(cache):
    stored = {sample["__key__"]: sample for sample in Dataset(cache)}
    loader, noises = Loader({cache: 2}, 4, latents="sample", fields="mean"), []
    for batch in itertools.chain(loader, loader):
        assert batch.keys() == {"__key__", "mean", "vae.latents"}
        for key, latents in zip(batch["__key__"], batch["vae.latents"], strict=True):
            noises.append(((latents / 0.3611 + 0.1159 - stored[key]["mean"]) / stored[key]["std"]).flatten())
    noises = torch.stack(noises)
    assert len(noises) == 48 and abs(noises.mean()) < 0.02 and abs(noises.std() - 1) < 0.02
    assert (torch.corrcoef(noises) - torch.eye(48)).abs().max() < 0.2

    batches = iter(loader := Loader(cache, 4, latents="sample", fields=FIELDS))
    next(batches)
    others = [Loader(cache, 2, latents="sample", fields=FIELDS, rank=rank, world_size=2) for rank in (0, 1)]
    for other in others:
        other.load_state_dict(loader.state_dict())
    whole, resumed = list(batches), list(itertools.chain(*others))
    for name in ("vae.latents", "states"):
        torch.testing.assert_close(by_key(resumed, name), by_key(whole, name), rtol=0, atol=0)


def test_one_side_and_one_caption_are_drawn(cache):
    stored, drawn = {sample["__key__"]: sample for sample in Dataset(cache)}, set()
    loader = Loader({cache: 30}, 12, latents="mean", fields=FIELDS)
    for batch in loader:
        assert batch.keys() == {"__key__", *FIELDS}
        for at, key in enumerate(batch["__key__"]):
            sides = [(stored[key][name] - 0.1159) * 0.3611 for name in ("mean", "mirrored_mean")]
            (side,) = [n for n in (0, 1) if torch.allclose(batch["vae.latents"][at], sides[n], atol=1e-6)]
            caption = captions(int(key)).index(batch["txt"][at])
            assert all(batch[name][at].equal(stored[key][name][caption]) for name in ("states", "lengths"))
            drawn |= {(key, "side", side), (key, "caption", caption)}
    assert len(drawn) == 12 * 2 + 4 * (1 + 2 + 3)


def test_what_cannot_be_drawn_rightly_is_refused(cache):
    with pytest.raises(UsageError, match="vae has the mirrored twin mirrored and small has none"):
        Loader(cache, 4, latents="mean")
    with pytest.raises(UsageError, match=r"does not hold small\.std"):
        Loader(cache, 4, latents="sample", fields="small.latents")
    batch = next(iter(Loader(cache, 4, latents="mean", fields=["mean", "small"])))
    assert (batch["vae.latents"].shape, batch["small.latents"].shape) == ((4, 4, 16, 16), (4, 4, 4, 4))


def test_a_dropped_caption_is_gone_from_every_field(cache):
    import transformers

    empty, real = (
        len(transformers.AutoTokenizer.from_pretrained(cache.parent / "t5")(t).input_ids) for t in ("", "a a")
    )
    batch = next(iter(Loader(cache, 12, caption_dropout=0.5)))
    dropped = [ids.equal(Dataset(cache).empty_prompt["ids"]) for ids in batch["ids"]]
    assert 0 < sum(dropped) < 12
    for at, (key, is_dropped) in enumerate(zip(batch["__key__"], dropped, strict=True)):
        caption, length = ("", empty) if is_dropped else ("a a", real)
        assert batch["json"][at] == {"caption": caption, "width": 7, "length": length}
        assert batch["txt"][at] == ("" if is_dropped else "\n".join(captions(int(key))))
        assert batch["lengths"][at, 0] == length


def test_every_published_form_of_scaling_is_the_pipelines():
    z, mean, std = torch.randn(4, 6, 8), torch.randn(16, 1, 1), torch.rand(16, 1, 1) + 1
    statistics = {"latents_mean": mean.flatten().tolist(), "latents_std": std.flatten().tolist()}
    four, clip = {key: values[:4] for key, values in statistics.items()}, torch.randn(4, 3, 6, 8)
    for published, given, expected in [
        ({"scaling_factor": 0.18, "shift_factor": None}, z, z * 0.18),
        ({"scaling_factor": 0.5, "shift_factor": None} | four, z, (z - mean[:4]) * 0.5 / std[:4]),
        (four, clip, (clip - mean[:4, None]) / std[:4, None]),
        (statistics | {"patch_size": [2, 2]}, z, (torch.nn.functional.pixel_unshuffle(z, 2) - mean) / std),
        ({"scaling": Scaling([2], [1]).to_json(), "scaling_factor": 5}, z, (z - 1) * 2),
    ]:
        np.testing.assert_allclose(scaling_in(published).apply(given.numpy()), expected, atol=1e-5)
        assert scaling_in(published).drawn
    assert not scaling_in({"scaling_factor": 0.41}).drawn and scaling_in({"scaling_factor": None}) is None


def test_an_editing_pair_has_one_shape_and_one_side_in_a_batch(cache, tmp_path):
    sizes = [(16, 16), (32, 8)]
    for n in range(8):
        pair = {"source.png": picture(n, sizes[n % 2]), "target.png": picture(n + 9, sizes[n // 2 % 2])}
        write_tar(tmp_path / f"in/{n}.tar", [(f"{n}.{name}", saved(image)) for name, image in pair.items()])
    vae = f'type = "vae", model = "{cache.parent}/vae", fit = "bucket", resolution = 16, buckets = [[16, 16], [8, 32]]'
    keys = {image: f'image = "{image}"' for image in ("source", "target")}
    keys |= {f"{image}_mirrored": f"{key}, flip = true" for image, key in keys.items()}
    lines = [f'encoders.{name} = {{{vae}, {key}}}\noutput.fields.{name} = "{name}.mean"' for name, key in keys.items()]
    Path("job.toml").write_text("\n".join([*lines, "run.workers = 0"]))
    cli("run", "job.toml", "--input", "in", "--output", "out")
    stored, sides = {sample["__key__"]: sample for sample in Dataset("out")}, []
    for batch in pickle.loads(pickle.dumps(Loader({"out": 3}, 2, latents="mean"))):
        assert batch["source.latents"].ndim == batch["target.latents"].ndim == 4
        for key, source, target in zip(batch["__key__"], batch["source"], batch["target"], strict=True):
            sides.append("" if source.equal(stored[key]["source"]) else "_mirrored")
            assert source.equal(stored[key][f"source{sides[-1]}"]) and target.equal(stored[key][f"target{sides[-1]}"])
    assert len(sides) == 24 and len(set(sides)) == 2
