"""The decoders, on one sample's fields."""

import gzip
import tracemalloc

import pytest
import zstandard
from support.cases import picture, saved
from support.commands import cli, status
from support.data import write_tar

from shardencode import Dataset
from shardencode.errors import BadSample, MissingField, UsageError
from shardencode.job.filters import Filter
from shardencode.media.decoder import Decoder
from shardencode.media.fields import ABSENT, Decoding
from shardencode.media.kinds import KINDS, MediaKeys
from shardencode.media.kinds.text import TextDecoder
from shardencode.options import RunOptions
from shardencode.reasons import Obstacle
from shardencode.sample import Record, Sample


def sample(fields, run=None, **keys):
    return Sample(Record("a", fields), Decoding(MediaKeys(**keys), RunOptions(**run or {})))


def reason(sample, kind):
    with pytest.raises(BadSample) as raised:
        getattr(sample, kind)
    return raised.value.reason


@pytest.mark.parametrize("other", [b"a dog", "a dog", "", ["a cat", "a dog"]])
@pytest.mark.parametrize("name", ["caption", "Prompt", "caption.gz"])
def test_two_captions_that_differ_stop_the_run(name, other):
    if name.endswith("gz"):
        other = gzip.compress(str(other).encode())
    with pytest.raises(UsageError, match=f"txt is 'a cat', and .?{name.removesuffix('.gz')} is .*\n.*input.text"):
        _ = sample({name: other, "txt": b"a cat"}).text
    assert sample({name: other, "txt": b"a cat"}, text="txt").text == "a cat"


@pytest.mark.parametrize("other", ["a cat", "a cat\r\n".encode("utf-16"), ["a cat"], None, float("nan")])
def test_captions_that_agree_or_are_missing_do_not(other):
    assert sample({"text": other, "txt": b"a cat\n"}).text == "a cat"


@pytest.mark.parametrize(
    ("better", "taken"),
    [("new", "better"), ("", "txt"), (" ", "txt"), (None, "txt"), (float("nan"), "txt"), ([], "txt")],
)
def test_a_list_gives_the_first_caption_that_is_there(better, taken):
    one = sample({"better": better, "txt": b"old"}, text=["json.none", "better", "txt"])
    assert one.text == {"better": "new", "txt": "old"}[taken] and one.notes == {f"caption taken from {taken}": 1}


def test_a_missing_caption_lists_what_there_is():
    with pytest.raises(MissingField, match=r"json, json\.tags; set input\.text"):
        _ = sample({"json": b'{"tags": "a"}'}, text=["better", "txt"]).text


def test_text_in_another_encoding_is_refused_by_name():
    text, obstacle = reason(sample({"txt": "zażółć".encode("cp1250")}), "text")
    assert "the txt of a is not UTF-8" in text and "input.encoding" in text and not obstacle


@pytest.mark.parametrize(
    ("kind", "fields", "limit"),
    [
        ("text", {"txt": b"long"}, "max_caption_chars"),
        ("meta", {"json": b'{"a": [[]]}'}, "max_json_depth"),
        ("meta", {"json": b" " * (2 << 20)}, "max_json_mb"),
        ("image", {"png": saved(picture(0, (8, 8)))}, "max_pixels"),
        ("image", {"png.gz": gzip.compress(bytes(2 << 20))}, "max_sample_mb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reason_says_which_limit_was_met(monkeypatch, kind, fields, limit):
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", None)  # So that it is put back.
    text, obstacle = reason(sample(fields, {limit: 1}), kind)
    assert obstacle == Obstacle("limit", limit) and f"run.{limit}" in text


def test_a_small_file_of_very_many_lines_is_refused_without_unpacking_it():
    bomb = sample({"txt.gz": gzip.compress(b"a\n" * 1_000_000) * 60}, text="txt.0")
    tracemalloc.start()
    try:
        assert reason(bomb, "text").obstacle.kind == "limit" and tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_very_many_zstd_frames_are_read_to_their_end():
    frames = zstandard.compress(b"a") * 300_000
    assert sample({"txt.zst": frames}, {"max_caption_chars": 10**6}).text == "a" * 300_000
    assert "damaged compression" in reason(sample({"txt.zst": frames[:2999]}), "text").text


@pytest.mark.parametrize(("cell", "is_kept"), [("4,5", True), ("4,49", False), ("-5,0", False), ("4567,891", True)])
def test_a_filter_takes_a_decimal_comma(cell, is_kept):
    assert Filter(field="score", min=4.5).keeps(cell) == is_kept
    assert Filter(field="score", include=[4.5]).keeps(cell) == (cell == "4,5")


class PagesDecoder(Decoder):
    """A new kind, which makes a sample of each page, and takes a caption for one page."""

    usual_names = ("pages",)

    @classmethod
    def splits(cls, input):
        return True

    def count_parts(self):
        return len(self._pages())

    @property
    def value(self):
        return self._pages()[self.fields.part]

    def _pages(self):
        return [TextDecoder.of(self.fields, ()).value] if self.found() is ABSENT else self.found().split(b"\f")


READER = """
import numpy, shardencode

class Reader(shardencode.Encoder):
    reads = ("pages",)

    def prepare(self, sample):
        return numpy.array(len(sample.pages))

    def encode(self, batch):
        return batch
"""


def test_a_new_kind_needs_only_its_decoder_and_its_key(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "pages", PagesDecoder)
    monkeypatch.setattr(MediaKeys, "pages", None, raising=False)
    (tmp_path / "reader.py").write_text(READER)
    (tmp_path / "job.toml").write_text('[encoders.e]\ntype = "reader.py:Reader"\n[run]\nworkers = 0')
    members = [("a.pages", b"x\fyy\fzzz"), ("a.json", b"{}"), ("b.txt", b"four"), ("c.json", b"{}")]
    cli("run", "job.toml", "--input", write_tar(tmp_path / "0.tar", members), "--output", "out")
    lengths = {sample["__key__"]: int(sample["e.features"]) for sample in Dataset("out")}
    assert lengths == {"a": 1, "a#2": 2, "a#3": 3, "b": 4} and status("out")["samples"]["skipped"] == 1
    cli("verify", "out", "--deep")
