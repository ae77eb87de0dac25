from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.cases import saved
from support.commands import cli, sets, status
from support.data import colour, flat_png, members, probe, read_tar, receipts, write_tar

import shardencode
from shardencode.job.filters import parse_filters
from shardencode.media import images
from shardencode.sample import ABSENT

PICKY = """
import numpy, shardencode

class Picky(shardencode.Encoder):
    def prepare(self, sample):
        if sample.meta["n"] % 5:
            raise shardencode.Filtered(f"blurry: {sample.meta['n']}" if sample.meta["n"] % 2 else "")
        return numpy.zeros(1)

    def encode(self, batch):
        return batch
"""


def only(**keys):
    return sets(**{f"filters__good__{key}": value for key, value in keys.items()})


def keys_in(out):
    return [key for path in sorted(out.glob("*.tar")) for key in read_tar(path)]


@pytest.mark.parametrize(
    ("keys", "kept", "dropped"),
    [
        ({"min": 2}, [2, 2.5, "2", " 1e3", True + 1], [1.99, "1.5", -3, None, ABSENT, float("nan"), ""]),
        ({"min": 1, "max": 2, "missing": "keep"}, [1, 2, None, ABSENT, float("nan"), ""], [0, 2.01]),
        ({"min": 0.7}, [float(np.float32(0.7))], [0.69999]),
        ({"max": 0}, [0, False], [True]),
        ({"include": ["cat", "d?g*", "a[1]"]}, ["cat", "dogs", "a[1]", ["x", "cat"]], ["Cat", "cats", [], None]),
        ({"include": [3, True]}, [3, 3.0, "3", "3.0", True, "True", "true"], [4, "33", False, "false", "x", {}]),
        ({"include": "007"}, ["007"], [7, "7"]),
        ({"include": "7"}, ["7", 7], ["007"]),
        ({"exclude": "*-mask.png", "missing": "keep"}, ["a.png", None], ["x/a-mask.png", ["a", "b-mask.png"]]),
        ({"min": 1, "exclude": [2]}, [1, 3], [0, 2]),
    ],
)
def test_which_values_are_kept(keys, kept, dropped):
    (each,) = parse_filters({"good": {"field": "x", **keys}})
    assert [value for value in kept + dropped if each.keeps(value)] == kept


def test_every_sample_is_written_skipped_or_filtered_and_all_say_so(tmp_path, source, out):
    entries = [member for number in range(10, 15) for member in members(f"{number:06d}", number)]
    write_tar(source / "00002.tar", [(name, b"junk" if name == "000011.png" else data) for name, data in entries])
    job = probe(source, out, *only(field="json.n", min=7), filters__keys__field="key", filters__keys__exclude="*13")
    assert "6 samples written, 1 skipped, 8 filtered" in cli("run", *job).out
    assert keys_in(out) == [f"{number:06d}" for number in (7, 8, 9, 10, 12, 14)]
    assert [(r["read"], r["written"], len(r["skipped"]), r["filtered"]) for r in receipts(out)] == [
        (5, 0, 0, {"good": 5}),
        (5, 3, 0, {"good": 2}),
        (5, 3, 1, {"keys": 1}),
    ]
    report = status(out)
    assert report["shards"]["done"] == 3 and report["samples"]["filtered"] == 8
    assert report["samples"]["filtered_by_name"] == {"good": 7, "keys": 1}
    assert cli("status", out, "--filtered").out.splitlines()[-2:] == ["00001\t000006\tgood", "00002\t000013\tkeys"]
    assert "filtered 7: good" in cli("verify", out, "--deep").out
    assert "filtered: good" in Path(cli("report", out).out.strip()).read_text()
    assert "6 filtered by good, which is 40.0%" in cli("run", *job, "--skip-upload", "--start-shard", 1).out
    assert [sample["probe.colour"].tolist() for sample in shardencode.Dataset(out)][:2] == [colour(7), colour(8)]

    (out / "_shardencode/accounts/00001.json").unlink()
    assert "shard 1 is damaged" in cli("verify", out, "--repair", code=1).out
    assert "Encoded 1 shard" in cli("run", *job).out


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"field": "image.short_side", "min": 20}, ["tall", "turned", "wide"]),
        ({"field": "image.aspect", "max": 1}, ["small", "tall", "turned"]),
        ({"field": "text.length", "min": 5}, ["small", "turned"]),
        ({"field": "cls", "include": [1]}, ["tall"]),
    ],
)
def test_a_filtered_image_is_never_decoded(tmp_path, out, monkeypatch, keys, expected):
    exif, entries, decoded = Image.Exif(), [], []
    exif[0x0112] = 6
    for number, (key, size) in enumerate(
        {"small": (9, 9), "tall": (20, 40), "turned": (40, 20), "wide": (40, 20)}.items()
    ):
        Image.new("RGB", size).save("image.jpg", exif=exif if key == "turned" else b"")
        entries += [(f"{key}.jpg", Path("image.jpg").read_bytes()), (f"{key}.txt", key.encode() + b"\n")]
        entries += [(f"{key}.cls", b"%d\n" % number)]
    decode = images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *a, **more: decoded.append(1) or decode(*a, **more))
    cli("run", *probe(write_tar(tmp_path / "in/0.tar", entries), out, *only(**keys), run__workers=0))
    assert keys_in(out) == expected and len(decoded) == len(expected)


def test_an_output_of_which_nothing_is_left_is_done(tmp_path, out):
    entries = [("a.png", b"junk"), ("a.txt", b"a"), ("b.png", saved(Image.new("RGB", (4, 4)))), ("b.txt", b"b")]
    job = probe(write_tar(tmp_path / "in/0.tar", entries), out, *only(field="image.short_side", min=5))
    assert "0 samples written, 1 skipped, 1 filtered" in cli("run", *job).out
    assert "Nothing to encode" in cli("run", *job).out and list(shardencode.Dataset(out)) == []


def test_a_field_that_no_sample_has_stops_the_run_and_may_be_corrected(source, out):
    others = sets(filters__all__field="key", filters__all__exclude="00000?")  # It leaves nothing of the first shard.
    error = cli("run", *probe(source, out, *only(field="json.m", min=1, missing="keep"), *others), code=2).err
    assert "no sample of shard 0 has the field json.m" in error and "json, json.n, png, txt" in error
    assert "Did you mean json.n?" in error and receipts(out) == []
    assert "5 samples written" in cli("run", *probe(source, out, *only(field="json.n", min=1), *others)).out


@pytest.mark.parametrize(
    ("field", "text", "message"), [("text.length", "captoin", "Set input.text"), ("txt.length", "txt", "text.length?")]
)
def test_a_caption_that_no_sample_has_stops_the_run_too(source, out, field, text, message):
    assert message in cli("run", *probe(source, out, *only(field=field, min=1), input__text=text), code=2).err


def test_a_rare_field_is_accepted_once_a_shard_has_had_it(source, out):
    write_tar(source / "00001.tar", [("a.png", flat_png(1)), ("a.txt", b"a"), ("a.json", b'{"rare": 1}')])
    job = probe(source, out, *only(field="json.rare", min=1))
    cli("run", *job, "--start-shard", 1)
    assert "10 filtered" in cli("run", *job).out and keys_in(out) == ["a"]


def test_a_value_that_is_no_number_is_bad_and_not_filtered(tmp_path, out):
    entries = [("a.png", flat_png(1)), ("a.txt", b"a"), ("a.json", b'{"n": "2,500"}'), *members("b", 3)]
    cli("run", *probe(write_tar(tmp_path / "in/0.tar", entries), out, *only(field="json.n", min=2)))
    assert "'2,500', whose comma may mark thousands" in cli("status", out, "--skipped").out and keys_in(out) == ["b"]


def test_an_own_encoder_may_filter(source, out):
    Path("picky.py").write_text(PICKY)
    Path("job.toml").write_text('[encoders.e]\ntype = "picky.py:Picky"')
    cli("run", "job.toml", "--input", source, "--output", out, *sets(run__max_bad_samples=0))
    assert status(out)["samples"]["filtered_by_name"] == {"blurry": 6, "encoders.e": 6}
    assert keys_in(out) == ["000000", "000005", "000010"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (only(field="key"), "filters.good has no condition"),
        (only(min=1), "filters.good.field is not set"),
        (only(field="x", min=2, max=1), "filters.good can keep no sample"),
        (only(field="x", minimum=2), "Did you mean min?"),
        (sets(filters__field="x"), "Give each a name"),
    ],
)
def test_a_wrong_filter_is_named(source, out, settings, message):
    assert message in cli("run", *probe(source, out, *settings), code=2).err
