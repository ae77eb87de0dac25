import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import psutil
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.cases import cases, picture, saved, tar
from support.commands import cli, finish, sets, start, status
from support.data import MODELS, colour, data_files, flat_png, members, probe, read_tar, receipts, write_tar

from benchmarks import plain
from shardencode.media.images import Decoded, decode_image
from shardencode.media.pixels import Pixels
from shardencode.media.tarstream import DamagedTar, TarStream
from shardencode.sinks.members import escape, unescape

CASES = cases()
REASONS = {"image-400-megapixels": "too large", "image-empty": "empty", "json-invalid": "invalid JSON"}
REASONS |= {"image-missing": "missing image", "caption-missing": "missing caption"}
GOOD = [member for number in range(4) for member in members(f"s{number}", number)]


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


def encoded(tmp_path, archive, code=0, name="00000.tar", **settings):
    """Each key's colour, and the receipt or the log."""
    (tmp_path / "in").mkdir(exist_ok=True)
    (tmp_path / "in" / name).write_bytes(archive if isinstance(archive, bytes) else tar(archive))
    result = cli("run", *probe(tmp_path / "in", tmp_path / "out", **settings), code=code)
    if code:
        return None, result.err
    samples = read_tar(tmp_path / "out/00000.tar")
    return {key: sample["probe.colour.npy"].tolist() for key, sample in samples.items()}, receipts(tmp_path / "out")[0]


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


def test_keys_that_collide_are_distinct_or_recorded(tmp_path):
    entries = [*members("photo", 1), *members("photo.V2", 2), *members("one", 3), ("one.jpg", flat_png(4))]
    entries += [*members("masked", 5), ("masked.mask.png", flat_png(6)), *members("photo", 7), *members("../../up", 8)]
    colours, receipt = encoded(tmp_path, entries)
    expected = {"photo": 1, "photo%2EV2": 2, "one": 4, "masked": 5, "%2E%2E/%2E%2E/up": 8}
    assert colours == {key: colour(number) for key, number in expected.items()}
    assert [(key, why.partition(":")[0]) for key, why in receipt["skipped"]] == [
        ("one.png", "second image"),
        ("photo", "repeated key"),
    ]


@settings(derandomize=True, database=None, max_examples=500)
@given(st.text("a./%25EF\n\0", min_size=1), st.booleans())
def test_an_escaped_key_stays_in_its_folder_and_comes_back(key, dots):
    name = escape(key, dots=dots)
    assert unescape(name) == key and name.isprintable() and not {"", ".", ".."} & set(name.split("/"))
    assert not dots or "." not in name.rpartition("/")[2]


def test_other_field_names_are_shown_and_can_be_set_on_the_same_output(tmp_path):
    entries = [(name.replace(".txt", ".alt"), data) for n in range(8) for name, data in members(f"s{n}", n)]
    log = encoded(tmp_path, entries, 1)[1]
    assert "png, alt, json" in log and "input.text" in log
    assert len(encoded(tmp_path, entries, input__text="alt")[0]) == 8


def test_a_run_whose_samples_are_all_bad_fails_every_time(tmp_path):
    for _ in range(2):
        assert "all were bad" in encoded(tmp_path, [("a.png", b"junk"), ("a.txt", b"x")], 1)[1]


@pytest.mark.parametrize(
    ("caption", "more", "text"),
    [
        ("ça va".encode("utf-16-le"), {}, "ça va"),
        ("ça va".encode("utf-32"), {}, "ça va"),
        (b"two\r\nlines\r\n", {}, "two\nlines"),
        (b"", {}, ""),
        ("привет мир".encode("cp1251"), {"input__encoding": "cp1251"}, "привет мир"),
        ("привет мир".encode("cp1251"), {}, None),
        ("猫の写真".encode("shift_jis"), {}, None),
        (b"", {"input__text": "json.half"}, "a �"),
        (b"", {"input__text": "json.none"}, None),
        (b"", {"input__text": "json.none", "input__missing_text": "empty"}, ""),
    ],
)
def test_captions_are_right_or_skipped(tmp_path, out, caption, more, text):
    entries = [("a.png", flat_png(0)), ("a.txt", caption), ("a.json", b'{"half": "a \\ud83d", "none": null}')]
    more |= {"output__fields__txt": "input.text", "output__fields__c": "probe.colour"}
    cli("run", *probe(write_tar(tmp_path / "0.tar", entries), out, **more), code=int(text is None))
    assert [sample["txt"].decode() for sample in read_tar(out / "0.tar").values()] == [text] * (text is not None)


def decoded(data, **more):
    settings = {"orient": True, "on_white": True, "max_pixels": 10**8, "draft": None} | more
    return np.asarray(decode_image(data, **settings).image).astype(int)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [(mode, "TIFF") for mode in ("L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "I", "F", "LAB")]
    + [("RGB", kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "JPEG2000", "PPM", "TGA", "QOI")],
)
def test_every_mode_and_format_gives_the_picture(mode, kind):
    grey = picture(0, (64, 48)).convert("L")
    image = grey.convert("RGB").convert(mode) if mode == "LAB" else grey.convert(mode)
    assert abs(decoded(saved(image, kind)) - np.asarray(grey)[..., None]).mean() < 3


def test_deep_pixels_are_scaled_and_not_clipped():
    grey = np.asarray(picture(0, (16, 16)).convert("L"))
    deep = grey.astype(np.uint16) * 257
    for array, kind in [
        (deep.astype(">u2"), "TIFF"),
        (deep, "PPM"),
        (deep.astype("i4"), "TIFF"),
        (grey / np.float32(255), "TIFF"),
    ]:
        assert (decoded(saved(Image.fromarray(array), kind)) == grey[..., None]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_does_unless_turned_off(orientation):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(picture(0, (9, 5)), exif=exif)
    assert (decoded(data) == np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))).all()
    assert (decoded(data, orient=False) == np.asarray(picture(0, (9, 5)))).all()


def test_a_transparent_palette_entry_is_white_unless_turned_off():
    data = saved(Image.new("RGB", (4, 4), "red").quantize(), transparency=0)
    assert decoded(data)[0, 0].tolist() == [255] * 3 and decoded(data, on_white=False)[0, 0].tolist() == [255, 0, 0]


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([16, 33, 64]))
def test_the_float_resize_is_torchs(width, height, resolution):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    ours = Pixels(resolution, resolution, "crop", "float_bilinear").apply(Decoded(image, image.size))
    np.testing.assert_allclose(ours, plain.preprocess(image, resolution).permute(1, 2, 0), atol=1e-4)


def read_members(data):
    try:
        return [(m.name, m.data) for m in TarStream(io.BufferedReader(io.BytesIO(data)), len(data))]
    except DamagedTar:
        return None


def small_tar(form):
    entries = [("a.txt", b"one"), ("n" * 120 + ".txt", b"two" * 200), ("b.txt", b""), ("c.txt", b"four")]
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as archive:
        for name, data in entries:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return entries, buffer.getvalue()


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_cut_at_any_offset_gives_all_or_fails(form):
    entries, data = small_tar(form)
    for packed in (data, gzip.compress(data), zstandard.compress(data)):
        assert read_members(packed) == entries
        assert all(read_members(packed[:offset]) in (None, entries) for offset in range(len(packed)))


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_damaged_header_gives_all_or_fails(form):
    entries, data = small_tar(form)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        listed = archive.getmembers()
    chance = np.random.default_rng(0)
    for header in {offset for member in listed for offset in (member.offset, member.offset_data - 512)}:
        assert read_members(data[:header] + bytes(512) + data[header + 512 :]) is None
        assert read_members(data[:header] + bytes(30720 - header)) is None
        for at in range(header, header + 512):
            flipped = bytes([data[at] ^ 1 << chance.integers(8)])
            assert read_members(data[:at] + flipped + data[at + 1 :]) in (None, entries)


def test_salvage_keeps_what_is_readable_and_says_so(tmp_path):
    joined_and_cut = tar(GOOD) + tar(members("late", 9) + members("lost", 10))[: 6 * 512 + 100]
    assert "input.salvage" in encoded(tmp_path, joined_and_cut, 1)[1]
    colours, receipt = encoded(tmp_path, joined_and_cut, input__salvage=True)
    assert list(colours) == ["s0", "s1", "s2", "s3", "late"] and "salvage" in str(receipt["notes"])


def test_img2datasets_count_is_checked(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/00000_stats.json").write_text(json.dumps({"successes": 5}))
    assert "holds 4 samples, and the _stats.json beside it says 5" in encoded(tmp_path, GOOD, 1)[1]


def cap_memory():
    limit = psutil.Process().memory_info().data + (1200 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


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


def test_no_key_leaves_the_output_folder(tmp_path, out):
    keys = ["../../../escaped", f"{tmp_path}/absolute", "$(touch shell)", "new\nline", "n" * 300]
    write_tar(tmp_path / "in/0.tar", [entry for key in keys for entry in members(key, 1)])
    cli("run", *probe(tmp_path / "in", out, output__type="files"))
    assert sorted(os.listdir(tmp_path)) == ["in", "out"] and len(data_files(out / "probe.colour")) == 4
    assert "key too long" in cli("status", out, "--skipped").out


@pytest.mark.parametrize("start", [b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n"])
def test_heic_and_jpeg_xl_are_skipped_with_the_way_out(tmp_path, start):
    colours, receipt = encoded(tmp_path, tar([*members("a", 1), ("b.jpg", start + bytes(64)), ("b.txt", b"words")]))
    ((key, reason),) = receipt["skipped"]
    assert list(colours) == ["a"] and key == "b" and "convert it to JPEG or PNG" in reason


def test_an_ascii_locale_that_cannot_spell_a_key_says_the_way_out(tmp_path, out):
    write_tar(tmp_path / "in/0.tar", members("caf\u00e9", 1))
    command = [sys.executable, "-m", "shardencode", "run", *map(str, probe(tmp_path / "in", out, output__type="files"))]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    result = subprocess.run(command, capture_output=True, text=True, env=ascii_only)
    assert result.returncode == 1 and "Set PYTHONUTF8=1" in result.stderr and "Traceback" not in result.stderr
    subprocess.run(command, check=True, env=ascii_only | {"PYTHONUTF8": "1"})
    assert list(out.glob("*/0/caf\u00e9.*"))
