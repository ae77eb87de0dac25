"""Samples that were skipped for a cause outside the data."""

import sys
from pathlib import Path

import pytest
from support.commands import cli, sets, status
from support.data import members, probe, write_tar

import shardencode
from shardencode.ledger.state import Ledger
from shardencode.planning.older.inputs import obstacles_in

LONG = [("long.txt", b"x" * 50)]


def captions(**settings):
    Path("job.toml").write_text('[run]\nworkers = 0\n[output.fields]\ntxt = "input.text"')
    return cli("run", "job.toml", "--input", "in", "--output", "out", *sets(**settings)).out


def test_a_raised_limit_encodes_what_it_had_left_out_and_nothing_else():
    for number, more in enumerate([LONG, [], [("bad.txt", b"\xff")]]):
        write_tar(Path(f"in/{number}.tar"), members("a", number) + more)
    assert "3 samples written, 2 skipped" in captions(run__max_caption_chars=20)
    for other in ({"run__max_caption_chars": 10}, {"run__max_caption_chars": 20, "run__max_pixels": 10**9}):
        assert "Nothing to encode" in captions(**other)
    assert "Encoded 1 shard" in captions(run__max_caption_chars=30)
    assert "Nothing to encode" in captions(run__max_caption_chars=30)
    assert "Encoded 1 shard" in captions() and "Nothing to encode" in captions()
    assert [sample["txt"] for sample in shardencode.Dataset("out")] == ["caption 0", "x" * 50, "caption 1", "caption 2"]


def test_a_sample_that_was_too_large_to_be_read_is_encoded():
    write_tar(Path("in/0.tar"), [*members("a", 1), ("big.txt", b"big"), ("big.png", bytes(2 << 20))])
    assert "1 skipped" in captions(run__max_sample_mb=1) and "2 samples written" in captions()


def test_one_receipt_is_read_for_all_shards_with_the_same_obstacles(monkeypatch):
    for number in range(6):
        write_tar(Path(f"in/{number}.tar"), members("a", number) + LONG)
    captions(run__max_caption_chars=20)
    paths, raw = [], Ledger.raw
    monkeypatch.setattr(Ledger, "raw", lambda ledger, path: paths.append(path) or raw(ledger, path))
    assert "Nothing to encode" in captions(run__max_caption_chars=20)
    assert sum(path.startswith("receipts/") for path in paths) == 1


def test_an_installed_plugin_encodes_its_pictures(out, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    from PIL import Image

    from shardencode.media import images

    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save("b.heic")
    write_tar(Path("in/0.tar"), [*members("a", 1), ("b.heic", Path("b.heic").read_bytes()), ("b.txt", b"b")])
    job = ["run", *probe("in", out, run__workers=0)]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        images._load_plugin.cache_clear()
        assert "1 skipped" in cli(*job).out and "Nothing to encode" in cli(*job).out
    images._load_plugin.cache_clear()
    assert "2 samples written" in cli(*job).out


def test_a_sample_that_crashed_a_worker_is_encoded_once_it_does_not(source, out, monkeypatch):
    job = ["run", *probe(source, out, run__workers=1)]
    monkeypatch.setenv("PROBE_CRASH_WITH", "SIGSEGV")
    monkeypatch.setenv("PROBE_CRASH_AT", "000007")
    assert "crashed a worker" in cli(*job).out and "Nothing to encode" in cli(*job).out
    monkeypatch.delenv("PROBE_CRASH_AT")
    assert "Encoded 1 shard" in cli(*job).out and status(out)["samples"]["written"] == 15


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("image too large: it has more than run.max_pixels = 1,000 pixels (row 3)", [("limit", "max_pixels", 1000)]),
        (
            "caption too long: its 1,050 characters are over run.max_caption_chars",
            [("limit", "max_caption_chars", 1049)],
        ),
        ("sample too large: 7.png has 3,145,728 bytes, over run.max_sample_mb", [("limit", "max_sample_mb", 2)]),
        ("sample too large: its members together are over run.max_sample_mb", [("limit", "max_sample_mb", 256)]),
        ("invalid JSON: it is nested deeper than run.max_json_depth = 5", [("limit", "max_json_depth", 5)]),
        ("undecodable image: HEIC needs a plugin; `pip install pillow-heif`", [("module", "pillow_heif", 0)]),
        ("crashed a worker: it ended with SIGSEGV", [("crash", "a", 0)]),
        ("undecodable image: it is cut", []),
        ("missing caption: the sample has the fields png; set input.text", []),
    ],
)
def test_an_older_receipt_tells_its_obstacles_by_their_text(reason, expected):
    assert obstacles_in("a", reason) == expected
