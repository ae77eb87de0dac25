"""Layouts from other tools, which are read rightly, or refused with the setting that reads them."""

import gzip
import json
import os

import pytest
from support.layouts import (
    BLUE,
    GREEN,
    RED,
    TABLES,
    TYPES,
    flat,
    jsonl_of,
    parquet_of,
    photo,
    run,
    tar_of,
    texts,
    write,
    written,
)

import shardencode

ROW = {"key": "a", "image": flat(RED), "text": "red"}
PICTURE = {"a.png": flat(RED)}
CARD = "---\nconfigs:\n- config_name: {}\n  metadata_filenames: [new.csv]\n- config_name: old\n---\n"
TWO_TABLES = PICTURE | {"metadata.csv": "file_name,text\na.png,old\n", "new.csv": "file_name,text\na.png,red\n"}
LISTED = {"file_name": "a.png", "text": "red"}
WHOLE = tar_of({f"{n}.png": photo(n) for n in range(4)})
PACKED = gzip.compress(WHOLE)


def table(form, **cells):
    return {f"set.{form}": TABLES[form]([{"key": "a", "text": "red"} | cells])}


READ = {
    "aborted Spark job": ("parquet", {"0.parquet": parquet_of([ROW]), "_temporary/0/1.parquet": parquet_of([ROW])}, {}),
    "Delta log": ("parquet", {"0.parquet": parquet_of([ROW]), "_delta_log/1.checkpoint.parquet": "log"}, {}),
    "card's metadata": ("folder", TWO_TABLES | {"README.md": CARD.format("default")}, {}),
    "chosen metadata": ("folder", TWO_TABLES | {"README.md": CARD.format("new")}, {"input__config": "new"}),
    "metadata.json": ("folder", PICTURE | {"metadata.json": json.dumps([LISTED])}, {}),
    "metadata.jsonl.gz": ("folder", PICTURE | {"metadata.jsonl.gz": gzip.compress(jsonl_of([LISTED]).encode())}, {}),
    "metadata twice": ("folder", PICTURE | {f"metadata.{form}": TABLES[form]([LISTED]) for form in TABLES}, {}),
    "other metadata.json": ("folder", PICTURE | {"a.txt": "red", "metadata.json": '{"licence": "free"}'}, {}),
    "list of one image": ("parquet", table("parquet", image=[{"bytes": flat(RED)}]), {}),
    **{
        f"{case} in {form}": (TYPES[form], {"set/007.png": flat(RED)} | table(form, photo=cell), settings)
        for form in ("jsonl", "parquet")
        for case, cell, name in [
            ("list of one path", ["007.png"], "photo"),
            ("list of paths", ["other.png", "007.png"], "photo.1"),
            ("moved folder", "/elsewhere/set/007.png", "photo"),
            ("path from Windows", "D:\\data\\set\\007.png", "photo"),
            ("number for a name", 7, "photo"),
        ]
        for settings in [{"input__image": name, "input__root": "in/set"}]
    },
}
REFUSED = {
    "old Delta files": ("parquet", {"0.parquet": "", "_delta_log/1.json": '{"remove":{}}'}, {}, "earlier versions"),
    "no default metadata": ("folder", TWO_TABLES | {"README.md": CARD.format("new")}, {}, "input.config"),
    "two metadata files": ("folder", TWO_TABLES | {"metadata.jsonl": jsonl_of([LISTED])}, {}, "metadata.csv differ"),
    "two caption files": ("folder", PICTURE | {"a.txt": "red", "a.caption": "a square"}, {}, '"txt" or "caption"'),
    "caption in JSON": ("folder", PICTURE | {"a.json": '{"caption": "red"}'}, {}, "json.caption; set input.text"),
    "tags": ("folder", PICTURE | {"m.json": '{"a.png": {"tags": "a"}}'}, {"input__captions": "in/m.json"}, "tags"),
    "halves of a tar": ("webdataset", {"0.tar": WHOLE[:12000], "1.tar": WHOLE[12000:24000]}, {}, "join"),
    "halves of a gzip": ("webdataset", {"0.tar.gz": PACKED[:9000], "1.tar.gz": PACKED[9000:18000]}, {}, "join"),
    "parts from split": ("webdataset", {"set.tar.gz.aa": "", "set.tar.gz.ab": ""}, {}, "join"),
    "one id": ("manifest", {"set.jsonl": jsonl_of([{"id": 1, "image": n} for n in "ab"]), "a": ""}, {}, "input.key"),
    "one key": ("parquet", {"0.parquet": parquet_of([ROW | {"image": photo(n)} for n in range(9)])}, {}, "input.key"),
    **{
        f"{case} in {form}": (TYPES[form], table(form, **{name: cell}), {"input__image": name} if named else {}, words)
        for form in ("jsonl", "parquet")
        for case, name, cell, named, words in [
            ("addresses", "URL", "https://pictures.invalid/a.jpg", False, "download"),
            ("named addresses", "URL", "https://pictures.invalid/a.jpg", True, "download"),
            ("absolute paths", "image", "/elsewhere/a.png", False, "absolute"),
            ("several paths", "photos", ["a.png", "b.png"], True, "photos.0"),
        ]
    },
}


@pytest.mark.parametrize(("kind", "files", "settings"), READ.values(), ids=READ)
def test_it_is_read(kind, files, settings):
    write(files)
    run(kind, "in/set.jsonl" if kind == "manifest" else "in", **settings)
    assert [(written()[s["__key__"]]) for s in shardencode.Dataset("out")] == [(RED, "red")]


@pytest.mark.parametrize(("kind", "files", "settings", "words"), REFUSED.values(), ids=REFUSED)
def test_it_is_refused_with_the_way_out(kind, files, settings, words):
    write(files)
    log = run(kind, "in/set.jsonl" if kind == "manifest" else "in", code=None, **settings).replace(os.getcwd(), "")
    assert "error" in log and words in log and "damaged" not in log


def test_the_setting_that_a_refusal_names_works_for_the_same_output():
    write(PICTURE | {"a.json": '{"caption": "red"}'})
    run("folder", code=1)
    run("folder", input__text="json.caption")
    assert written() == {"a.png": (RED, "red")}


def test_a_partitioned_table_has_the_columns_in_its_folders_names():
    write({"label=tabby%20cat/0.parquet": parquet_of([ROW]), "label=dog/0.parquet": parquet_of([ROW | {"key": "b"}])})
    run("parquet", output__fields__label="input.label")
    assert written(field="label") == {"a": (RED, "tabby cat"), "b": (RED, "dog")}


def test_a_lone_compressed_caption_is_a_sample():
    write({"0.tar": tar_of({"a.txt.gz": gzip.compress(b"red")})})
    texts("webdataset")
    assert [sample["txt"] for sample in shardencode.Dataset("out")] == ["red"]


def test_the_number_in_a_folders_name_is_its_repeats():
    write({"30_red car/a.png": flat(RED), "2_blue/more/a.png": flat(BLUE), "2019_green/a.png": flat(GREEN)})
    assert "in/2_blue/more are not stored" in run("folder", input__text="label")
    assert list(written().values()) == [(GREEN, "2019_green"), (BLUE, "more"), (RED, "red car")]
    stored = {"output__fields__repeats__value": "input.repeats", "output__fields__repeats__dtype": "int32"}
    assert "not stored" not in run("folder", out="second", input__text="label", **stored)
    assert [int(count) for _, count in written("second", "repeats").values()] == [1, 2, 30]
    run("folder", out="classes", input__missing_text="empty", output__fields__label="input.label")
    assert written("classes", "label")["30_red car/a.png"] == (RED, "30_red car")
