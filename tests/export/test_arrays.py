import itertools
import json
import os
import shutil
import signal

import numpy as np
import pytest
from support.commands import cli, finish, sets, start
from support.data import MODELS, colour, flat_png, members, probe, read_tar, write_tar

from benchmarks import plain
from shardencode.export import arrays


def die_in_the_third_shard():
    append = arrays._Export._append

    def dying(self, finished, files):
        for count, key in enumerate(append(self, finished, files)):
            if (finished.shard.number, count) == (2, 3):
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


def test_two_splits_never_share_an_array(tmp_path):
    for split, numbers in {"train": (0, 1), "test": (2,)}.items():
        write_tar(tmp_path / f"in/{split}/0.tar", [member for n in numbers for member in members(str(n), n)])
        cli("run", *probe("in", "out", run__workers=0))
        cli("export", "out", "arrays")
    assert sorted(os.listdir("arrays")) == ["test", "train"]
    assert np.load("arrays/train/probe.colour.npy").tolist() == [colour(0), colour(1)]
    assert np.load("arrays/test/probe.colour.npy").tolist() == [colour(2)]
    assert json.loads((tmp_path / "arrays/test/index.json").read_text()) == {"2": 0}
