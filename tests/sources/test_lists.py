import csv
import io
import json
from pathlib import Path

import pytest
from support.commands import cli
from support.inputs import captions_of, write_loose

import shardencode

TABLE = [["id", "image", "caption"], ["007", "a.png", 'a café; "open", late'], ["7", "b.png", "two\nlines"]]
CLEAN = [("007", 0, TABLE[1][2]), ("7", 1, TABLE[2][2])]
OBJECTS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
COCO = {"images": [{"id": o["id"], "file_name": o["image"]} for o in OBJECTS]}
COCO["annotations"] = [{"image_id": o["id"], "caption": c} for o in OBJECTS for c in (o["caption"], "second")]


def table_text(rows=TABLE, **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\r\n", **dialect}).writerows(rows)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("kind", "data", "problem"),
    [
        ("csv", table_text().encode("utf-8-sig"), None),
        ("csv", table_text(delimiter=";").encode(), None),
        ("csv", table_text(delimiter=";").encode("cp1252"), "line 2, is not UTF-8; name its encoding"),
        ("csv", table_text(delimiter="\t").encode("utf-16"), None),
        ("csv", table_text(quoting=csv.QUOTE_ALL, lineterminator="\r").encode(), None),
        ("csv", ("sep=|\n" + table_text(delimiter="|")).encode(), None),
        (
            "csv",
            table_text([["My images", ""], [], ["ID ", " Image", "CAPTION"], TABLE[1], ["", ""], TABLE[2]]).encode(),
            None,
        ),
        ("csv", table_text([["Image", "caption list"], *TABLE]).encode(), None),
        ("csv", table_text([*TABLE[:2], TABLE[0], TABLE[2]]).encode(), None),
        ("csv", table_text(TABLE[1:]).encode(), "has no header"),
        ("csv", b'id,image,caption\n1,a.png,"open\n2,b.png,next\n', "line 2, cannot be read"),
        ("csv", b'image\tcaption\na.png\t"Best pizza\nb.png\ta pan of 12"\n', "line 2, opens a quote"),
        ("csv", b'caption,image\n"Best pizza,a.png\na pan of 12",b.png\n', "line 2, opens a quote"),
        ("csv", "id,image,caption\n1,a.png,привет\n".encode("cp1251"), "input.encoding"),
        ("csv", b"id,image,caption,caption\n1,a.png,x,y\n", "two columns named caption"),
        ("csv", b"PK\3\4....", "workbook"),
        ("manifest", json.dumps(OBJECTS, indent=1).replace("\n", "\r\n").encode("utf-8-sig"), None),
        ("manifest", "\n\n".join(json.dumps(o, ensure_ascii=False) for o in OBJECTS).encode("utf-16"), None),
        ("manifest", json.dumps(COCO, ensure_ascii=False).encode(), None),
        ("manifest", json.dumps(OBJECTS).encode()[:-1] + b",]", "is not valid JSON"),
        ("manifest", b'[{"file_name": "a.png", "file_name": "b.png"}]', "has two values"),
        ("manifest", b'[{"file_name": "val/a.png"}]', "Set input.root"),
    ],
)
def test_lists_as_people_save_them(tmp_path, out, kind, data, problem):
    write_loose(tmp_path, ["a.png", "b.png"])
    (tmp_path / "LIST.CSV").write_bytes(data)
    result = captions_of("LIST.CSV", out, code=2 if problem else 0, input__type=kind)
    assert problem in result and "LIST.CSV" in result if problem else result == CLEAN


def test_a_table_is_read_in_the_encoding_that_the_job_names(tmp_path, out):
    write_loose(tmp_path, ["a.png"])
    (tmp_path / "list.csv").write_text("image;caption\na.png;żółw\n", "cp1250")
    assert captions_of("list.csv", out, input__type="csv", input__encoding="cp1250") == [("a.png", 0, "żółw")]


def texts_of(path, out, *more, code=0):
    job = Path("texts.toml")
    job.write_text('input.type = "csv"\noutput.fields.txt = "input.text"')
    result = cli("run", job, "--input", path, "--output", out, *more, code=code)
    return result.err if code else [sample["txt"] for sample in shardencode.Dataset(out)]


def test_a_caption_of_column_names_is_no_header(tmp_path, out):
    captions = ["a car", "poster, text, image", "dog, brown, small"]
    (tmp_path / "list.tsv").write_text("id\tcaption\n" + "".join(f"{n}\t{c}\n" for n, c in enumerate(captions)))
    assert texts_of("list.tsv", out) == captions


def test_another_list_in_the_same_folder_is_another_input(tmp_path, out):
    for name in ("train", "val"):
        (tmp_path / f"{name}.csv").write_text(f"caption\n{name} one\n{name} two\n")
    texts_of("train.csv", out)
    assert "would erase them" in texts_of("val.csv", out, code=2)
    (tmp_path / "train.csv").rename("renamed.csv")
    assert texts_of("renamed.csv", out) == ["train one", "train two"]


def test_a_moved_list_may_gain_its_missing_images(tmp_path, out):
    write_loose(tmp_path / "first", ["a.png"])
    (tmp_path / "first/list.csv").write_text("image,caption\na.png,A\nb.png,B\nc.png,C\n")
    assert len(captions_of("first/list.csv", out, input__type="csv")) == 1
    write_loose((tmp_path / "first").rename(tmp_path / "second"), ["a.png", "b.png", "c.png"])
    assert len(captions_of("second/list.csv", out, input__type="csv")) == 3


def test_a_comma_outside_quotes_is_no_shorter_caption(tmp_path, out):
    write_loose(tmp_path, ["a.png", "b.png"])
    (tmp_path / "list.csv").write_text("a.png,a cat, asleep\nb.png,a dog\nb.png,a hound\n")
    got = captions_of("list.csv", out, input__type="csv", input__columns=["image", "caption"])
    assert got == [("b.png", 1, "a dog"), ("b.png#2", 1, "a hound")]
    assert "too many cells: line 1" in cli("status", out, "--skipped").out


def test_the_price_of_a_list_without_images_counts_all_rows(tmp_path):
    (tmp_path / "list.jsonl").write_text("".join(f'{{"id": {n}, "text": "a"}}\n' for n in range(1000, 6000)))
    (tmp_path / "job.toml").write_text('input.type = "manifest"\noutput.fields.txt = "input.text"')
    assert "about 5,000 in 5 shards" in cli("run", "job.toml", "--input", "list.jsonl", "--skip-upload").out
