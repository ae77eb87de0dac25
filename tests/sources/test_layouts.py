"""Each habit of keeping a dataset, in every source where it can occur."""

import bz2
import gzip
import json
import lzma
import os
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from pyarrow import feather
from support.commands import cli, status
from support.data import ROOT
from support.layouts import (
    BLUE,
    GREEN,
    POINTER,
    RED,
    TABLES,
    TYPES,
    as_base64,
    csv_of,
    flat,
    job,
    jsonl_of,
    parquet_of,
    run,
    skipped,
    tar_of,
    write,
    written,
    zip_of,
)

import shardencode
from shardencode.sources import json_list

PICTURES = {"r.png": flat(RED), "g.png": flat(GREEN), "b.png": flat(BLUE)}


def from_table(form, rows, **settings):
    write(PICTURES | {f"set.{form}": TABLES[form](rows)})
    return run(TYPES[form], f"in/set.{form}", **settings)


@pytest.mark.parametrize("form", TABLES)
@pytest.mark.slow
def test_an_image_folder_with_metadata_is_what_datasets_loads(form):
    import datasets

    for split, names in {"train": ["r.png", "deep/g.png"], "test": ["b.png"]}.items():
        rows = [{"file_name": name, "text": f"{split} {name}", "label": 7} for name in names]
        write({name: PICTURES[name[-5:]] for name in names} | {f"metadata.{form}": TABLES[form](rows)}, f"in/{split}")
    write({"train/unlisted.png": flat(RED)})
    run("folder", output__fields__label="input.label")
    for split, theirs in datasets.load_dataset("imagefolder", data_dir="in", cache_dir="cache").items():
        expected = {(row["image"].getpixel((0, 0)), row["text"]) for row in theirs}
        assert set(written(split=split).values()) == expected
    assert {key: int(label) for key, (_, label) in written(field="label").items()} == dict.fromkeys(
        ["test/b.png", "train/deep/g.png", "train/r.png"], 7
    )
    assert status("out")["samples"]["filtered"] == 1 and not skipped()


def test_metadata_as_people_edit_it():
    rows = [("sub\\r.png", "one"), ("./sub/r.png", "two"), ("g.png", "own"), ("gone.png", "lost")]
    table = csv_of([{"File Name": name, "Caption": text} for name, text in rows], ";")
    write({"sub/r.png": flat(RED), "g.png": flat(GREEN), "g.txt": "own", "Metadata.CSV": table.encode("utf-16")})
    run("folder", input__shard_size=1)
    assert written() == {"g.png": (GREEN, "own"), "sub/r.png": (RED, "one"), "sub/r.png#2": (RED, "two")}
    assert "is in the metadata, and not in the folder" in skipped()["gone.png"]
    write({"Metadata.CSV": table.replace("two", "edited")})
    assert status("out")["shards"]["stale"] == 1


def test_a_caption_file_that_differs_from_the_metadata_stops_the_run():
    write({"a.png": flat(RED), "a.txt": "own", "metadata.csv": "file_name,caption\na.png,listed\n"})
    assert "has two captions" in run("folder", code=2)
    run("folder", out="chosen", input__text="caption")
    assert written("chosen") == {"a.png": (RED, "listed")}


def test_metadata_can_name_another_image_and_need_not_be_about_images():
    row = {"image_file_name": "r.png", "mask_file_name": "g.png", "text": "pair"}
    write(PICTURES | {"metadata.jsonl": jsonl_of([row])})
    run("folder")
    run("folder", "in", "masks", input__image="mask")
    assert (written(), written("masks")) == ({"r.png": (RED, "pair")}, {"g.png": (GREEN, "pair")})
    write({"a.png": flat(RED), "a.txt": "red", "metadata.csv": "lesion,age\n1,2\n"}, "other")
    assert "metadata.csv is not read" in run("folder", "other", "third")
    assert written("third") == {"a.png": (RED, "red")}


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["train/cat", "Val/cat", "test/test tube"], ["train", "validation", "test"]),
        (["train2017", "val2017", "Test_2015", "cat"], ["train", "validation", "test", "train"]),
        (["4_test", "10_val kilmer"], ["train"] * 2),
        (["bullet train", "test tube", "cat"], ["train"] * 3),
    ],
)
def test_a_folder_is_the_label_and_may_be_a_split(folders, splits):
    write({f"{folder}/1.png": flat(RED) for folder in folders})
    run("folder", output__fields__label="input.label", input__missing_text="empty")
    got = {key: (split, label) for split in splits for key, (_, label) in written(field="label", split=split).items()}
    assert got == {f"{f}/1.png": (split, f.rpartition("/")[2]) for f, split in zip(folders, splits, strict=True)}


def test_files_beside_an_image_are_read_when_the_job_names_them():
    write({"7/a.png": flat(RED), "7/a.CLS": "3", "7/a.npz": "cache", "cat/b.png": flat(BLUE)})
    fields = {"output__fields__cls__value": "input.cls", "output__fields__label__value": "input.label"}
    for name in ("cls", "label"):
        fields |= {f"output__fields__{name}__default": -1, f"output__fields__{name}__dtype": "int32"}
    run("folder", input__missing_text="empty", **fields)
    assert [(s["cls"], s["label"]) for s in shardencode.Dataset("out")] == [(3, 7), (-1, -1)]
    write({"7/a.npz": "another cache"})
    assert status("out")["shards"]["done"] == 1
    write({"7/a.CLS": "14"})
    assert status("out")["shards"]["stale"] == 1
    write({"7/a.CLS": "3", "cat/b.cls": "4"})
    assert (
        "2 samples"
        in cli("run", *job("folder", input__missing_text="empty", output__fields__c="input.cls"), "--skip-upload").out
    )


@pytest.mark.parametrize("spelling", ["{cwd}/in/sub/{}.png", "sub\\{}.png", "sub/{}", "{}"])
def test_kohyas_metadata_map(spelling):
    values = {"r": {"caption": "red", "tags": "a, b"}, "g": {"caption": "green", "tags": "c"}}
    document = {spelling.format(stem, cwd=os.getcwd()): value for stem, value in values.items()}
    write({"sub/r.png": flat(RED), "sub/g.png": flat(GREEN), "meta.json": json.dumps(document)})
    run("folder", input__captions="in/meta.json", output__fields__tags="input.tags")
    assert written() == {"sub/g.png": (GREEN, "green"), "sub/r.png": (RED, "red")}
    assert written(field="tags")["sub/r.png"][1] == "a, b"


@pytest.mark.parametrize("form", TABLES)
def test_a_list_of_captions_in_a_cell(form):
    cells = [str(["red", "it's"]), str(np.array(["green", "long " * 20])), json.dumps(["blüe", "x"])]
    rows = [{"key": name, "image": name, "captions": cell} for name, cell in zip(PICTURES, cells, strict=True)]
    assert "list of captions" in from_table(form, rows)
    assert list(written().values()) == [(RED, "red"), (GREEN, "green"), (BLUE, "blüe")]
    from_table(form, rows, out="second", input__text="captions.1")
    assert [text for _, text in written("second").values()] == ["it's", ("long " * 20).strip(), "x"]


@pytest.mark.parametrize("kind", ["folder", "webdataset"])
def test_caption_files_as_editors_leave_them(kind):
    captions = {"r.txt": "red \r\n  \r\n", "g.txt": "\ngreen \rsecond\t\n".encode("utf-16"), "b.txt": '["a", "b"]'}
    files = dict(sorted((PICTURES | captions | {"z.png": flat(RED), "z.txt": "solo, 狗, red".encode("gbk")}).items()))
    write(files if kind == "folder" else {"0.tar": tar_of(files)})
    log = run(kind)
    assert [text for _, text in written().values()][:3] == ['["a", "b"]', "\ngreen \rsecond", "red"]
    assert "looks like a list" in log and "input.encoding" in log
    run(kind, "in", "first", input__text="txt.0")
    assert [text for _, text in written("first").values()][:3] == ["a", "green", "red"]


COMPRESSORS = {"gz": gzip.compress, "BZ2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


@pytest.mark.parametrize("text", [None, "txt", "json.caption"])
@pytest.mark.parametrize("kind", ["folder", "webdataset"])
def test_compressed_fields_are_unpacked(kind, text):
    files = {}
    for suffix, compress in COMPRESSORS.items():
        files |= {f"{suffix}.png": flat(RED), f"{suffix}.txt.{suffix}": compress(b"red\n")}
        files[f"{suffix}.json.{suffix}"] = compress(b'{"caption": "red"}')
    files |= {"cut.png": flat(RED), "cut.txt.zst": zstandard.compress(b"red" * 99)[:-3], "cut.json.gz": b"\x1f\x8b"}
    files |= {"huge.png": flat(RED), "huge.txt.gz": (huge := gzip.compress(bytes(2 << 20))), "huge.json.gz": huge}
    write(files if kind == "folder" else {"0.tar": tar_of(files)})
    run(kind, run__max_sample_mb=1, **({"input__text": text} if text else {}))
    assert list(written().values()) == [(RED, "red")] * 4
    assert [reason.partition(":")[0] for reason in skipped().values()] == ["damaged compression", "sample too large"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_compressed_list_is_read_and_a_cut_one_is_damaged(form, suffix):
    packed = COMPRESSORS[suffix](TABLES[form]([{"image": name, "text": name} for name in PICTURES]).encode())
    write(PICTURES | {(name := f"set.{form}.{suffix}"): packed[:-4]})
    assert f"{name} is damaged" in run(TYPES[form], f"in/{name}", code=2)
    write({name: packed})
    run(TYPES[form], f"in/{name}")
    assert list(written().values()) == [(RED, "r.png"), (GREEN, "g.png"), (BLUE, "b.png")]


def test_compressed_members_by_their_whole_names():
    packed = gzip.compress(b"red")
    members = {"a.png.gz": gzip.compress(flat(RED)), "a.txt.gz": packed, "b.v2.png": flat(RED), "b.v2.txt.gz": packed}
    write({"0.tar": tar_of(members)})
    run("webdataset")
    assert written() == {"a": (RED, "red"), "b.v2": (RED, "red")}
    run("webdataset", "in", "named", input__text="txt.gz")
    assert written("named")["a"] == (RED, "red")


@pytest.mark.parametrize("form", [*TABLES, "tar"])
def test_rows_that_share_an_id_and_an_image_are_each_a_sample(form):
    rows = [("r.png", "one"), ("r.png", "two"), ("r.png", "two"), ("g.png", "other image"), ("r.png", "three")]
    if form == "tar":
        write({"0.tar": tar_of([m for name, text in rows for m in (("5.png", PICTURES[name]), ("5.txt", text))])})
        run("webdataset")
    else:
        from_table(form, [{"id": 5, "image": name, "caption": text} for name, text in rows], input__key="id")
    assert written() == {"5": (RED, "one"), "5#2": (RED, "two"), "5#3": (RED, "three")}
    assert status("out")["samples"]["skipped"] == 2 and "repeated key" in skipped()["5"]


@pytest.mark.parametrize("form", TABLES)
def test_base64_images(form):
    jpeg = as_base64(flat(GREEN, "JPEG")).replace("/", "_").replace("+", "-").rstrip("=")
    cells = [as_base64(flat(RED)), jpeg, f"data:image/webp;base64,{as_base64(flat(BLUE, 'WEBP', lossless=True))}"]
    rows = [{"key": str(n), "image": cell, "caption": "c"} for n, cell in enumerate(cells)]
    from_table(form, rows, output__fields__json="input.meta")
    assert written(field="json") == {
        k: (c, {"key": k, "caption": "c"}) for k, c in zip("012", (RED, GREEN, BLUE), strict=True)
    }


def test_a_list_with_too_much_base64_is_sent_to_parquet(monkeypatch):
    monkeypatch.setattr(json_list, "_MOST_INLINE_MB", 1)
    rows = [{"image": as_base64(flat(RED) + bytes(500_000)), "caption": "c"}] * 2
    assert "base64" in from_table("csv", rows, code=2)


@pytest.mark.parametrize("header", ["File Name", "FileName", "image-path", "Image Name"])
@pytest.mark.parametrize("form", TABLES)
def test_other_spellings_of_the_column_of_paths(form, header):
    write(PICTURES, "pictures")
    from_table(form, [{"key": "a", header: "g.png", "Caption": "green"}], input__root="pictures")
    assert written() == {"a": (GREEN, "green")}


def test_input_root_is_where_a_parquet_tables_paths_start():
    write({"a.png": flat(RED)}, "pictures")
    rows = [{"key": "a", "where": "a.png", "text": "red"}]
    assert "input.root" in from_table("parquet", rows, input__image="where", code=1) + str(skipped())
    from_table("parquet", rows, out="rooted", input__image="where", input__root="pictures")
    assert written("rooted") == {"a": (RED, "red")}
    write({"a.png": flat(BLUE, "BMP")}, "pictures")
    assert status("rooted")["shards"]["stale"] == 1


def test_masks_that_a_filter_leaves_out_do_not_fail_the_shard():
    for n in range(6):
        write({f"{n}.png": flat(RED), f"{n}.txt": "red", f"{n}-masklabel.png": flat(255, mode="L")})
    run("folder", filters__masks__field="key", filters__masks__exclude=["*-masklabel.png"])
    assert written() == {f"{n}.png": (RED, "red") for n in range(6)}


def test_a_folder_has_images_under_rarer_extensions():
    kinds = {"a.MPO": "MPO", "b.j2k": "JPEG2000", "c.apng": "PNG"}
    write({name: flat(RED, kind) for name, kind in kinds.items()})
    run("folder", input__missing_text="empty")
    assert written() == dict.fromkeys(kinds, (RED, ""))


@pytest.mark.parametrize(("kind", "made"), [("folder", "files"), ("webdataset", "webdataset"), ("parquet", "parquet")])
def test_what_img2dataset_wrote_is_encoded_whole(kind, made):
    """img2dataset 1.47.0 made this, with 30 URLs a shard, from a loopback server that had 23 of 40 pictures.

    Picture n has the colour (8n, 100, 200). Those from 30 on, and every fourth, were a 404 or an HTML page.
    """
    with tarfile.open(ROOT / "tests/data/img2dataset.tar.gz") as archive:
        archive.extractall(filter="data")
    run(kind, made)
    got = {text: colour for colour, text in written().values()}
    assert got.keys() == {f"café {n}" for n in range(30) if n % 4 != 3} and not skipped()
    assert all(abs(np.subtract(colour, (8 * int(text[5:]), 100, 200))).max() < 4 for text, colour in got.items())
    assert status("out")["samples"].get("filtered", 0) == 17 * (kind == "parquet")


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_failed_downloads_in_a_list_are_filtered(form):
    rows = [{"key": str(n), "image": "gone.png", "text": "c", "status": "failed_to_download"} for n in range(9)]
    from_table(form, [*rows, {"key": "ok", "image": "r.png", "text": "c", "status": "success"}])
    assert list(written()) == ["ok"] and status("out")["samples"]["filtered"] == 9


INNER = {f"n0{n}.tar": tar_of({f"n0{n}_1.JPEG": flat(RED, "JPEG")}) for n in range(5)}
ZIP = zip_of({"a.png": flat(RED), "a.txt": "red"})


@pytest.mark.parametrize(
    ("kind", "path", "files", "words"),
    [
        ("webdataset", "in", {"train.tar": tar_of(INNER)}, "unpack"),
        ("webdataset", "in", {"train.tar": tar_of({"a.tar.gz": b"..."})}, "unpack"),
        ("webdataset", "in", {"train.tar": tar_of({"a.zip": ZIP})}, "unpack"),
        *((kind, "in/set.zip", {"set.zip": ZIP}, "unpack") for kind in ("webdataset", "folder", "parquet", "csv")),
        *((kind, "in", {"set.ZIP": ZIP}, "unpack") for kind in ("webdataset", "folder", "parquet")),
        ("numeric_csv", "in/a.csv.zst", {"a.csv.zst": zstandard.compress(b"1,2")}, "unpack"),
        ("webdataset", "in", {"0.tar": POINTER}, "git lfs"),
        ("parquet", "in", {"train-00000-of-00001.parquet": POINTER}, "git lfs"),
        ("parquet", "in", {"0.arrow": POINTER}, "git lfs"),
        *((kind, "in/a.csv", {"a.csv": POINTER}, "git lfs") for kind in ("csv", "manifest", "numeric_csv")),
        *(("folder", "in", {"a.png": flat(RED), f"metadata.{form}": POINTER}, "git lfs") for form in TABLES),
        ("folder", "in", {"a.png": POINTER, "a.txt": "red"}, "git lfs"),
        ("folder", "in", {"a.png": flat(RED), "a.txt": POINTER}, "git lfs"),
    ],
)
def test_a_healthy_file_that_is_not_read_is_named_for_what_it_is(kind, path, files, words):
    write(files)
    result = cli("run", *job(kind, path), code=None)
    log = (result.out + result.err).replace(os.getcwd(), "").lower()
    assert result.code and words in log and "damaged" not in log and "traceback" not in log


@pytest.mark.parametrize(
    ("name", "compression"), [("a.feather", "lz4"), ("a.arrow", "uncompressed"), ("a.FEATHER", "zstd")]
)
def test_feather_files_are_read_and_a_cut_one_is_damaged(name, compression):
    rows = [{"key": str(n), "image": flat(RED), "text": "red"} for n in range(70)]
    table = pa.Table.from_pylist(rows)
    os.mkdir("in")
    feather.write_feather(
        table.set_column(2, "text", table["text"].dictionary_encode()), f"in/{name}", compression, chunksize=40
    )
    run("parquet")
    assert written() == {str(n): (RED, "red") for n in range(70)}
    write({name: Path("in", name).read_bytes()[:-20]})
    assert "damaged" in run("parquet", code=1)


def test_a_feather_copy_beside_parquet_files_is_no_second_shard():
    write({"a.parquet": parquet_of([{"key": "a", "image": flat(RED), "text": "red"}]), "a.feather": "a copy"})
    run("parquet")
    assert written() == {"a": (RED, "red")}


def test_a_tar_from_pzstd_is_read():
    """pzstd writes each frame after a skippable one, which holds its size."""
    archive = tar_of({"a.png": flat(RED), "a.txt": "red"})
    frames = [zstandard.compress(archive[at : at + 4096]) for at in range(0, len(archive), 4096)]
    write({"0.tar.zst": b"".join(b"\x50\x2a\x4d\x18\4\0\0\0" + len(f).to_bytes(4, "little") + f for f in frames)})
    run("webdataset")
    assert written() == {"a": (RED, "red")}
