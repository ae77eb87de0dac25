import itertools
import json
import os
import shutil
import signal
import tempfile

import numpy as np
import pytest
from support import models
from support.commands import cli, finish, sets, start
from support.data import MODELS, colour, flat_png, members, probe, read_tar, write_imagenet, write_tar
from support.hub import Hub, commit_in_pairs
from support.servers import http_server

from benchmarks import plain
from shardencode.export import arrays


def die_in_the_third_shard():
    append = arrays._Export._append

    def dying(self, shard, receipt, files):
        for count, key in enumerate(append(self, shard, receipt, files)):
            if (shard.number, count) == (2, 3):
                while not json.loads((self._folder / ".shardencode-export.json").read_text())["shards"]:
                    pass
                os.kill(os.getpid(), signal.SIGKILL)
            yield key

    arrays._Export._append, arrays._CHECKPOINT_BYTES = dying, 0


@pytest.mark.parametrize("sink", ["npy", "webdataset"])
def test_an_export_resumes_after_a_kill(tmp_path, source, out, sink):
    cli("run", *probe(source, out, output__type=sink, encoders__probe__filler=10_000))
    assert finish(start("export", out, "arrays", before=die_in_the_third_shard)) == -signal.SIGKILL
    assert all(name.startswith(".") for name in os.listdir("arrays"))
    for path in out.glob("00000.*"):  # What was exported before the kill is not read again.
        path.unlink()
    cli("export", out, "arrays")
    assert np.load("arrays/probe.colour.npy", mmap_mode="r").tolist() == [colour(n) for n in range(15)]
    assert np.load("arrays/probe.filler.npy", mmap_mode="r")[:, -1].tolist() == [10_000 + n for n in range(15)]
    assert json.loads((tmp_path / "arrays/index.json").read_text()) == {f"{n:06d}": n for n in range(15)}


def test_trimmed_rows_are_exported_end_to_end_through_a_kill(source, out):
    job = ["coyo", "--input", source, "--output", out, "--resolution", 32, *MODELS]
    write_tar(source / "00001.tar", [("a.png", flat_png(1)), ("a.txt", b"a caption of another length")])
    cli("run", *job, *sets(encoders__clip__trim=True))
    assert finish(start("export", out, "arrays", before=die_in_the_third_shard)) == -signal.SIGKILL
    cli("export", out, "arrays")
    stem = plain.CLIP.removesuffix(".pth")
    rows, offsets = np.load(f"arrays/{stem}.npy", mmap_mode="r"), np.load(f"arrays/{stem}.offsets.npy")
    stored = [sample[plain.CLIP] for path in sorted(out.glob("*.tar")) for sample in read_tar(path).values()]
    assert [rows[start:end].tolist() for start, end in itertools.pairwise(offsets)] == [s.tolist() for s in stored]
    assert offsets[-1] == len(rows) and len(set(map(len, stored))) > 1


def test_an_export_follows_its_output_and_overwrites_nothing_else(tmp_path, source, out, monkeypatch):
    cli("run", *probe(source, out, "--start-shard", 0))
    assert "is unfinished" in cli("export", out, "arrays", code=1).err
    cli("run", *probe(source, out))
    (tmp_path / "index.json").write_text("mine")
    assert "index.json exists" in cli("export", out, ".", code=2).err
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 100}))
        assert "100 B free" in cli("export", out, "arrays", code=1).err
    cli("export", out, "arrays")
    write_tar(source / "00003.tar", members("000000", 77))
    cli("run", *probe(source, out))
    cli("export", out, "arrays")
    index = json.loads((tmp_path / "arrays/index.json").read_text())
    assert len(index) == 16 and np.load("arrays/probe.colour.npy")[index["00003/000000"]].tolist() == colour(77)


def push(url, out):
    """The Hub's client reads its settings when it is imported, so it gets a process of its own."""
    env = {"HF_ENDPOINT": url, "HF_HOME": tempfile.mkdtemp(dir="."), "HF_TOKEN": "hf_dummy", "HF_HUB_DISABLE_XET": "1"}
    return finish(start("export", out, "hf://datasets/me/set", log="log", before=commit_in_pairs, env=env))


def test_a_hub_export_resumes_and_loads_as_splits(tmp_path, out):
    import datasets

    write_imagenet(tmp_path / "in")
    model = models.clip(tmp_path / "model")
    more = sets(encoders__clip__model=model, encoders__big__type="image", encoders__big__model="model")
    cli("run", "imagenet_clip", "--input", "in", "--output", out, *more, "--set", f'output.short_names."{model}"=b32')
    hub = Hub()
    hub.files["README.md"] = b"---\nlicense: mit\n---\nMy own words.\n"
    hub.refuses_upload = lambda number: number == 5
    with http_server(hub.handler) as url:
        assert push(url, out) == 1 and "Export again to resume" in (tmp_path / "log").read_text()
        assert len(hub.files) == 5 and b"not finished" in hub.files["README.md"]
        assert push(url, out) == 0
    assert hub.uploads == 9
    for name, data in hub.files.items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(data)
    loaded = datasets.load_dataset(str(tmp_path / "clone"), cache_dir=str(tmp_path / "cache"))
    sizes = {"train": 3, "validation": 2, "test": 1}
    assert loaded.num_rows == {f"{short}_{split}": size for short in ("b32", "big") for split, size in sizes.items()}
    card = hub.files["README.md"].decode()
    assert all(words in card for words in ("My own words.", "license: mit", '"encoders.clip.normalize": true'))
    assert str(tmp_path) not in card and "not finished" not in card


def listing(**splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': files}])}\n---\n".encode()


@pytest.mark.parametrize(
    ("theirs", "code"),
    [
        ({"data/train-00000-of-00002.parquet": b"images"}, 2),
        ({"README.md": listing(train="pictures/*")}, 2),
        ({"README.md": listing(test="pictures/*"), "pictures/0.parquet": b"images"}, 0),
    ],
)
def test_a_hub_export_replaces_only_its_own_splits(tmp_path, source, out, theirs, code):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.files |= theirs
    with http_server(hub.handler) as url:
        assert push(url, out) == code
        if code:
            assert hub.files == theirs and "did not write" in (tmp_path / "log").read_text()
            return
        write_tar(source / "00003.tar", members("more", 1))
        cli("run", *probe(source, out))
        assert push(url, out) == 0
    assert hub.files.keys() == {*theirs, *(f"data/train-0000{n}-of-00004.tar" for n in range(4))}
    assert b"pictures/*" in hub.files["README.md"] and b"data/train-*" in hub.files["README.md"]


def test_a_hub_export_hides_no_split_that_the_card_does_not_list(tmp_path, source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.files |= {"test.csv": b"rows", ".gitattributes": b"", "assets/banner.png": b"picture", "LICENSE.txt": b"words"}
    hub.files["train/cats/1.jpg"] = b"picture"
    with http_server(hub.handler) as url:
        assert push(url, out) == 2 and "would hide test.csv, train/cats/1.jpg in" in (tmp_path / "log").read_text()
        del hub.files["test.csv"], hub.files["train/cats/1.jpg"]
        assert len(hub.files) == 3 and push(url, out) == 0


def test_a_hub_export_without_splits_is_not_mixed_with_an_earlier_one(tmp_path, source, out):
    cli("run", *probe(source, out, output__type="files"))
    cli("run", *probe(source / "00000.tar", "smaller", output__type="files"))
    hub = Hub()
    with http_server(hub.handler) as url:
        assert push(url, "smaller") == 0 and push(url, out) == 0
        before = dict(hub.files)
        assert push(url, "smaller") == 2 and "would be mixed" in (tmp_path / "log").read_text()
    assert hub.files == before


def test_a_second_export_that_stops_says_so_in_the_card_and_keeps_its_words(source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    with http_server(hub.handler) as url:
        assert push(url, out) == 0
        hub.files["README.md"] = hub.files["README.md"].replace(b"<!-- end -->", b"My words.")
        write_tar(source / "00003.tar", members("more", 1))
        cli("run", *probe(source, out))
        hub.refuses_upload = lambda _: True
        assert push(url, out) == 1
    assert b"not finished" in hub.files["README.md"] and b"My words." in hub.files["README.md"]


def test_a_card_edited_during_the_upload_keeps_the_edit(source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.refuses_upload = lambda _: hub.files.update({"README.md": hub.files["README.md"] + b"\nMeanwhile.\n"})
    with http_server(hub.handler) as url:
        assert push(url, out) == 0
    assert b"Meanwhile." in hub.files["README.md"] and b"not finished" not in hub.files["README.md"]


def test_a_card_that_may_not_be_read_names_the_token(tmp_path, source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.files["README.md"], answer = b"words", hub.answer
    hub.answer = lambda path, *rest: (403, b"") if "/resolve/" in path else answer(path, *rest)
    with http_server(hub.handler) as url:
        assert push(url, out) == 1
    assert "the Hub answered 403.\nSet HF_TOKEN" in (tmp_path / "log").read_text()
