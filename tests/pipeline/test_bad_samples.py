import gzip
import os
import pickle
import resource
import tarfile

import psutil
import pytest
from PIL import Image
from support.cases import saved, tar
from support.commands import cli, finish, start, status
from support.data import members, probe, write_tar
from support.odd_tars import GOOD, encoded


def test_other_field_names_are_shown_and_can_be_set_on_the_same_output(tmp_path):
    entries = [(name.replace(".txt", ".alt"), data) for n in range(8) for name, data in members(f"s{n}", n)]
    log = encoded(tmp_path, entries, 1)[1]
    assert "png, alt, json" in log and "input.text" in log
    assert len(encoded(tmp_path, entries, input__text="alt")[0]) == 8


def test_a_run_whose_samples_are_all_bad_fails_every_time(tmp_path):
    for _ in range(2):
        assert "all were bad" in encoded(tmp_path, [("a.png", b"junk"), ("a.txt", b"x")], 1)[1]


def cap_memory():
    limit = psutil.Process().memory_info().data + (1200 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


@pytest.mark.slow
def test_past_a_limit_comes_a_quick_skip_or_refusal(tmp_path, out):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    def with_member(key, name, data):
        return [entry for entry in members(key, 0) if entry[0] != f"{key}.{name}"] + [(f"{key}.{name}", data)]

    entries = with_member("pixels", "png", saved(Image.new("1", (30_000, 30_000))))
    entries += with_member("caption", "txt", b"a" * 5_000_000) + with_member("deep", "json", b"[" * 1_000_000)
    entries += with_member("pickle", "pth", pickle.dumps(Trap()))
    write_tar(tmp_path / "in/0.tar", entries)
    megabyte = gzip.compress(bytes(1 << 20))
    for name, size in (("1", 300), ("2", 3000)):
        header = tarfile.TarInfo("huge.png")
        header.size = size << 20
        (tmp_path / f"in/{name}.tar").write_bytes(
            gzip.compress(header.tobuf()) + megabyte * size + gzip.compress(tar(GOOD))
        )
    stored = {"output__fields__json": "input.meta", "output__fields__c": "probe.colour"}
    process = start("run", *probe(tmp_path / "in", out, **stored), log=tmp_path / "log", before=cap_memory)
    assert finish(process, 40) == 1 and "run.max_expansion" in (tmp_path / "log").read_text()
    skipped = dict(line.split("\t")[1:] for line in cli("status", out, "--skipped").out.splitlines())
    limits = {"pixels": "max_pixels", "caption": "max_caption_chars", "deep": "max_json_depth", "huge": "max_sample_mb"}
    assert skipped.keys() == limits.keys() and all(limit in skipped[key] for key, limit in limits.items())
    assert status(out)["samples"]["written"] == 5 and not (tmp_path / "unpickled").exists()
