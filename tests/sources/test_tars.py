import bz2
import gzip
import json
import lzma
import os
import shutil
import subprocess

import pytest
import zstandard
from support.cases import cases, tar
from support.commands import cli, sets
from support.data import MODELS, colour, members, probe, read_tar, receipts, write_tar
from support.odd_tars import GOOD, encoded

CASES = cases()
REASONS = {"image-400-megapixels": "too large", "image-empty": "empty", "json-invalid": "invalid JSON"}
REASONS |= {"image-missing": "missing image", "caption-missing": "missing caption"}
REASONS |= {"caption-windows-1252": "input.encoding"}


@pytest.fixture(scope="module")
def encoded_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    (folder / "in").mkdir()
    for name, case in CASES.items():
        for kind in case.keys() & {"tar", "clean"}:
            (folder / f"in/{name}-{kind}.tar").write_bytes(case[kind])
    more = ["--resolution", 32, *MODELS, *sets(run__max_failed_in_row=99)]
    return folder / "out", cli("run", "coyo", "--input", folder / "in", "--output", folder / "out", *more, code=1).err


@pytest.mark.parametrize("name", CASES)
def test_each_case_gives_its_right_result(encoded_cases, name):
    (out, log), case = encoded_cases, CASES[name]
    path, receipt = out / f"{name}-tar.tar", next((r for r in receipts(out) if r["shard"] == f"{name}-tar"), None)
    if case["result"] == "fail" or name == "two-tars-joined":
        assert not path.exists() and not receipt and f"{name}-tar.tar" in log
    elif "clean" in case:
        assert path.read_bytes() == (out / f"{name}-clean.tar").read_bytes() and receipt["written"]
    else:
        assert len(read_tar(path)) == receipt["written"] == case["written"]
        assert (
            [key for key, _ in receipt["skipped"]] == [case["skipped"]] * 1
            if "skipped" in case
            else not receipt["skipped"]
        )
        assert all(REASONS.get(name, "undecodable image") in reason for _, reason in receipt["skipped"])


@pytest.mark.parametrize("tool", ["tar --format=gnu", "tar --format=posix", "bsdtar", "bsdtar --format=gnutar"])
def test_tars_as_tools_write_them(tmp_path, tool):
    if not shutil.which(tool.split()[0]):
        pytest.skip(f"{tool} is not installed")
    keys = ["a", "sub/a", "sub/été 猫", "d" * 90 + "/" + "n" * 150, "z"]
    for number, key in enumerate(keys):
        for name, data in members(key, number):
            (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "tree" / name).write_bytes(data)
    for name in ("README.md", ".DS_Store", "LICENSE", "hard.txt", "sub/soft.txt", "gone.txt"):
        (tmp_path / "tree" / name).write_text("words")
    os.link(tmp_path / "tree/a.png", tmp_path / "tree/hard.png")
    os.symlink("../z.png", tmp_path / "tree/sub/soft.png")
    os.symlink("/etc/passwd", tmp_path / "tree/gone.png")
    command = [*tool.split(), "-cf", "-", "-C", tmp_path / "tree", "."]
    colours, receipt = encoded(tmp_path, subprocess.check_output(command, env=os.environ | {"LC_ALL": "C.UTF-8"}))
    assert colours == {key: colour(n) for n, key in enumerate(keys)} | {"hard": colour(0), "sub/soft": colour(4)}
    assert [(key, reason[:11]) for key, reason in receipt["skipped"]] == [("gone", "broken link")]
    assert receipt["notes"] == {"stray file": 3}


COMPRESSORS = {
    ".TAR.GZ": gzip.compress,
    ".tar.bz2": bz2.compress,
    ".txz": lzma.compress,
    ".tar.zst": zstandard.compress,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_tars(tmp_path, suffix):
    packed = COMPRESSORS[suffix](tar(GOOD))
    assert "is damaged" in encoded(tmp_path, packed[: len(packed) // 2], 1, f"00000{suffix}")[1]
    assert encoded(tmp_path, packed, name=f"00000{suffix}")[0] == {f"s{n}": colour(n) for n in range(4)}


def test_scattered_members_are_found_after_batches_were_written(tmp_path):
    entries = [member for number in range(30) for member in members(f"s{number}", number)]
    late = [entry for entry in entries if entry[0] != "s0.txt"] + [entries[1]]
    colours, receipt = encoded(tmp_path, late)
    assert colours == {f"s{n}": colour(n) for n in range(30)} and (receipt["read"], receipt["skipped"]) == (30, [])


def test_samples_whose_names_differ_after_a_dot_share_no_size_limit(tmp_path, out):
    entries = [(name, data.ljust(200_000, b" ")) for n in range(6) for name, data in members(f"frame.{n}", n)[::2]]
    write_tar(tmp_path / "in/0.tar", entries)
    cli("run", *probe("in", out, run__max_sample_mb=1, input__missing_text="empty"))
    colours = {key: sample["probe.colour.npy"].tolist() for key, sample in read_tar(out / "0.tar").items()}
    assert colours == {f"frame%2E{n}": colour(n) for n in range(6)}


def test_salvage_keeps_what_is_readable_and_says_so(tmp_path):
    joined_and_cut = tar(GOOD) + tar(members("late", 9) + members("lost", 10))[: 6 * 512 + 100]
    assert "input.salvage" in encoded(tmp_path, joined_and_cut, 1)[1]
    colours, receipt = encoded(tmp_path, joined_and_cut, input__salvage=True)
    assert list(colours) == ["s0", "s1", "s2", "s3", "late"] and "salvage" in str(receipt["notes"])


def test_img2datasets_count_is_checked(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/00000_stats.json").write_text(json.dumps({"successes": 5}))
    assert "holds 4 samples, and the _stats.json beside it says 5" in encoded(tmp_path, GOOD, 1)[1]
