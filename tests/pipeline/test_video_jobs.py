"""Videos in every source, and several clips of one file through joins, filters and extensions."""

import json
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cases import picture, saved
from support.commands import cli, sets, status
from support.data import write_tar
from support.videos import shown, video, video_vae

from shardencode import Dataset, Loader

ENCODERS = """
import numpy, shardencode

class Clip(shardencode.Encoder):
    reads = ("video",)

    def prepare(self, sample):
        return sample.video[:, 20:22, 30:32]

    def encode(self, batch):
        return batch

class Still(Clip):
    reads = ("image",)

    def prepare(self, sample):
        return numpy.array(sample.image.size)
"""
FIELDS = '[output.fields]\n"clip.npy" = "e.features"\ntxt = "input.text"\n"start.json" = "input.start"\n'


def run(source, *more, fields=FIELDS, encoder="Clip", output="out", code=0, **settings):
    Path("own.py").write_text(ENCODERS)
    Path("job.toml").write_text(f'[encoders.e]\ntype = "own.py:{encoder}"\n{fields}' if encoder else fields)
    settings = {"input__type": "folder", "run__workers": 0} | settings
    return cli("run", "job.toml", "--input", source, "--output", output, *sets(**settings), *more, code=code)


def stored(output="out"):
    return {sample["__key__"]: sample for sample in Dataset(output)}


def lengths(output="out"):
    return {key: len(sample["clip.npy"]) for key, sample in stored(output).items()}


@pytest.fixture
def files():
    """At 16 frames a second they have 32, 16, 16 and 1."""
    gif = video("a.gif", 1, 10, options="", filters="format=rgb8")
    paths = {"a.mp4": video("long.mp4", 2), "b.MKV": video("a.mkv"), "c.gif": gif}
    data = {name: path.read_bytes() for name, path in paths.items()} | {"d.png": saved(picture(0, (64, 48)))}
    Path("in").mkdir()
    for name, content in data.items():
        Path("in", name).write_bytes(content)
        Path("in", name).with_suffix(".txt").write_text(name[0])
    return data


def table(path, **columns):
    pq.write_table(pa.table({"key": list("abcd"), "caption": list("abcd"), **columns}), path)
    return path


def text_file(path, lines):
    Path(path).write_text("\n".join(lines))
    return path


LAYOUTS = {
    "folder": lambda files: ("in", "folder"),
    "metadata": lambda files: (
        text_file("in/metadata.jsonl", (json.dumps({"file_name": n, "text": n[0]}) for n in files)) and "in",
        "folder",
    ),
    "tar with a thumbnail": lambda files: (
        write_tar(
            Path("0.tar"),
            [
                ("a.jpg", files["d.png"]),
                *(m for n, d in files.items() for m in [(n, d), (f"{n[0]}.txt", n[0].encode())]),
            ],
        ),
        "webdataset",
    ),
    "CSV": lambda files: (text_file("list.csv", ["video,caption", *(f"in/{n},{n[0]}" for n in files)]), "csv"),
    "manifest with thumbnails": lambda files: (
        text_file("a.jsonl", (json.dumps({"image": "in/d.png", "video_path": f"in/{n}", "text": n[0]}) for n in files)),
        "manifest",
    ),
    "Parquet": lambda files: (table("0.parquet", video=[{"bytes": d, "path": n} for n, d in files.items()]), "parquet"),
    "Parquet of paths": lambda files: (table("0.parquet", video=[f"in/{name}" for name in files]), "parquet"),
    "Parquet with two columns": lambda files: (
        table(
            "0.parquet", image=[None] * 3 + [files["d.png"]], video=[*map(files.get, ("a.mp4", "b.MKV", "c.gif")), None]
        ),
        "parquet",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_source_gives_videos_beside_pictures(files, layout):
    source, kind = LAYOUTS[layout](files)
    result = run(source, input__type=kind, input__fps=16, input__frames=[13, 17], input__clips="all")
    samples = list(stored().values())
    assert [(s["txt"], len(s["clip.npy"]), s["start.json"]) for s in samples] == [
        *[("a", 17, 0), ("a", 13, 17 / 16)],
        *[("b", 13, 0), ("c", 13, 0), ("d", 1, 0)],
    ]
    assert samples[1]["__key__"] == samples[0]["__key__"] + "#2"
    theirs = shown(video("long.mp4", 2), 16, (64, 48))[17:30, 20:22, 30:32]
    assert np.abs(samples[1]["clip.npy"].numpy().astype(int) - theirs).max() <= 4
    assert "0 skipped" in result.out and "3.5 seconds of video encoded, 0.5 seconds of video left unused" in result.out
    cli("verify", "out", "--deep")


def test_a_job_of_pictures_is_as_it_was(files):
    fields = '[output.fields]\n"size.npy" = "e.features"\n"start.json" = "input.start"'
    text_file("in/metadata.csv", ["file_name,start", "c.gif,x", "d.png,y"])
    assert "To encode videos, set input.frames" in run("in", encoder="Still", fields=fields).err
    assert {key: sample["start.json"] for key, sample in stored().items()} == {"c.gif": "x", "d.png": "y"}
    tar = write_tar(Path("0.tar"), [("a.jpg", files["d.png"]), ("a.mp4", files["a.mp4"]), ("b.mp4", files["a.mp4"])])
    assert (
        "1 sample written, 0 skipped" in run(tar, encoder="Still", fields="", output="2", input__type="webdataset").out
    )


def test_without_pyav_the_run_names_the_extra(files, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install '.[video]'" in run("in", code=2).err


def test_bad_short_and_filtered_videos_are_accounted_for(files):
    Path("in/b.MKV").write_bytes(files["b.MKV"][:-900])
    shutil.copy(video("a.mp4", 2, 5), "in/slow.mp4")
    settings = {"filters__smooth__field": "video.fps", "filters__smooth__min": 8, "filters__smooth__missing": "keep"}
    run("in", input__fps=16, input__frames=17, input__clips="all", **settings)
    counts = status("out")["samples"]
    assert lengths() == {"a.mp4": 17, "d.png": 1} and counts["filtered_by_name"] == {"smooth": 1, "too short": 1}
    assert counts["skipped"] == 1 and counts["amounts"]["seconds of video left unused"] == 15 / 16 + 1
    assert "c.gif\ttoo short: its 1.00 seconds" in cli("status", "out", "--filtered").out


def test_clips_share_their_videos_row_and_an_extension_gets_the_same_ones(files):
    text_file("scores.csv", ["key,score", "a.mp4,1", "b.MKV,0", "c.gif,1", "d.png,1"])
    clips = {"input__fps": 16, "input__frames": 9, "input__clips": "all"}
    run("in", input__join="scores.csv", filters__good__field="score", filters__good__min=1, **clips)
    assert list(stored()) == ["a.mp4", "a.mp4#2", "a.mp4#3", "c.gif", "d.png"]
    again = '[output.fields]\n"again.npy" = "e.features"'
    assert "input.frames = 9" in run("in", fields=again, output="2", output__extends="out", input__frames=5, code=2).err
    run("in", fields=again, output="2", output__extends="out", filters__late__field="key", filters__late__exclude="*#2")
    run("in", encoder=None, fields='[output.fields]\n"2.txt" = "input.text"', output="3", output__extends="2")
    samples = stored("3")
    assert list(samples) == ["a.mp4", "a.mp4#3", "c.gif", "d.png"]
    assert all(s["again.npy"].equal(s["clip.npy"]) and s["2.txt"] == s["txt"] for s in samples.values())
    cli("verify", "3", "--deep")


def test_the_clips_of_two_captions_have_keys_of_their_own(files):
    rows = text_file("list.csv", ["video,caption", "in/a.mp4,one", "in/a.mp4,two"])
    run(rows, input__type="csv", input__fps=16, input__frames=13, input__clips="all")
    captions = {key.removeprefix("in/a.mp4"): sample["txt"] for key, sample in stored().items()}
    assert captions == {"": "one", "#2": "one", "#2#1": "two", "#2#2": "two"}


def test_a_further_video_is_cut_where_the_samples_own_is(files):
    rows = text_file("list.csv", ["video,control", "in/b.MKV,in/a.mp4", "in/a.mp4,in/b.MKV"])
    fields = '[encoders.c]\ntype = "own.py:Clip"\nvideo = "control"\n'
    result = run(rows, fields=fields, input__type="csv", input__fps=16, input__frames=[13, 29])
    assert [(len(s["e.features"]), len(s["c.features"])) for s in stored().values()] == [(13, 13)]
    assert "too short for its pair" in result.out
    shutil.copy("in/a.mp4", "in/b.MKV")  # The control video has not changed, and its clip has.
    run(rows, fields=fields, input__type="csv", input__fps=16, input__frames=[13, 29])
    assert [(len(s["e.features"]), len(s["c.features"])) for s in stored().values()] == [(29, 29)] * 2


@pytest.mark.slow
def test_loader_gives_batches_of_one_length(files):
    video_vae("Wan").save_pretrained("model")
    job = '[encoders.vae]\ntype = "vae"\nmodel = "model"\nresolution = 16\n'
    run("in", "--device", "cpu", encoder=None, fields=job, input__frames=[5, 13], input__clips="all")
    shapes = sorted(
        tuple(b["vae.latents"].shape) for b in Loader("out", 2, latents="sample", drop_last=False, num_workers=0)
    )
    assert shapes == [(1, 16, 1, 2, 2), (1, 16, 2, 2, 2), (2, 16, 4, 2, 2), (2, 16, 4, 2, 2)]
    price = run("in", "--skip-upload", encoder=None, fields=job, input__frames=[5, 13], input__clips="all").out
    assert "for about 3.6 seconds of video encoded" in price and "frames x height x width" in price


def padded(path, size):
    """A sound MP4 file of that size, whose padding takes no room on the disk."""
    data = video("long.mp4", 2).read_bytes()
    Path(path).write_bytes(data + (size - len(data)).to_bytes(4) + b"free")
    os.truncate(path, size)


@pytest.mark.slow
def test_a_large_video_is_read_by_seeking_and_known_by_all_its_bytes(files):
    padded("in/a.mp4", 300 << 20)
    settings = {"input__fps": 16, "input__frames": 13, "input__clips": "all"}
    tracemalloc.start()
    try:
        run("in", **settings)
        assert tracemalloc.get_traced_memory()[1] < 100e6 and lengths()["a.mp4#2"] == 13
    finally:
        tracemalloc.stop()
    os.utime("in/a.mp4", (1, 1))
    assert "Nothing to encode" in run("in", **settings).out
    with open("in/a.mp4", "r+b") as file:
        file.seek(123 << 20)
        file.write(b"x")
    assert "Encoded 1 shard" in run("in", **settings).out


def test_workers_seek_in_a_video_on_s3(files, bucket):
    padded("in/a.mp4", 2 << 20)
    source = bucket.upload(Path("in"))
    run(source, input__fps=16, input__frames=13, input__clips="all", run__max_sample_mb=1, run__workers=1)
    assert lengths() == {"a.mp4": 13, "a.mp4#2": 13, "b.MKV": 13, "c.gif": 13, "d.png": 1}
