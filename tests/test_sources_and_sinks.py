"""Every source with every sink, and the files that describe an input as people save them."""

import csv
import io
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import cli, finish, sets, start, status, until
from support.data import PROBE, colour, data_files, flat_png, members, probe, write_pictures, write_tar

import shardencode
from shardencode import sinks, sources

NAMES = ["1.jpg", "1.png", "a/same.png", "b/same.png", "bad.png", "photo.png", "photo.v2.jpg", "y.png", "z.png"]
BAD = NAMES.index("bad.png")


def image_bytes(number):
    return b"junk" if number == BAD else flat_png(number)


def write_loose(folder, names=NAMES):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(image_bytes(number))


def make_input(kind, folder):
    """Nine samples in three shards. Returns the input's name in the folder, the keys, and the job's settings."""
    folder.mkdir()
    rows = [{"file_name": name, "caption": f"caption {number}"} for number, name in enumerate(NAMES)]
    if kind == "webdataset":
        keys = [f"n{number}/{name[:-4]}" for number, name in enumerate(NAMES)]
        entries = [
            m for n, k in enumerate(keys) for m in ((f"{k}.png", image_bytes(n)), (f"{k}.txt", b"caption %d" % n))
        ]
        for shard in range(3):
            write_tar(folder / f"{shard}.tar", entries[6 * shard :][:6])
        return "", keys, {}
    if kind == "parquet":
        table = pa.Table.from_pylist([row | {"image": {"bytes": image_bytes(n)}} for n, row in enumerate(rows)])
        for shard in range(3):
            pq.write_table(table[3 * shard :][:3], folder / f"{shard}.parquet")
        return "", NAMES, {"input__key": "file_name"}
    write_loose(folder)
    if kind == "folder":
        for row in rows:
            (folder / f"{row['file_name']}.txt").write_text(row["caption"])
    elif kind == "manifest":
        (folder / "list").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        (folder / "list").write_text("file_name,caption\n" + "".join(",".join(row.values()) + "\n" for row in rows))
    return "" if kind == "folder" else "/list", NAMES, {"input__shard_size": 3}


def through_a_kill_and_three_ranks(tmp_path, arguments, output, held):
    gate = tmp_path / "gate"
    process = start("run", *arguments, env={"PROBE_HOLD_AT": held, "PROBE_GATE": str(gate)})
    until(lambda: gate.with_suffix(".waiting").exists() and status(output)["shards"]["done"] == 1)
    os.kill(process.pid, signal.SIGKILL)
    finish(process)
    assert [finish(rank) for rank in [start("run", *arguments, "--rank", f"{n}/3") for n in range(3)]] == [0, 0, 0]
    cli("verify", output, "--deep")


IMAGE_SOURCES = sorted(sources.TYPES.keys() - {"numeric_csv", "random"})


@pytest.mark.parametrize("sink", sinks.TYPES)
@pytest.mark.parametrize("kind", IMAGE_SOURCES)
def test_the_contract(tmp_path, bucket, kind, sink):
    name, keys, settings = make_input(kind, tmp_path / "in")
    settings |= {"input__type": kind, "output__type": sink, "run__batch_size": 1, "run__workers": 1}
    settings |= {"output__fields__colour": "probe.colour", "output__fields__txt": "input.text"}
    settings |= {"output__fields__png": "input.image"}
    output = f"{bucket.url}/out"
    through_a_kill_and_three_ranks(
        tmp_path, probe(bucket.upload(tmp_path / "in") + name, output, **settings), output, keys[5]
    )

    got = [(s["__key__"], s["colour"].tolist(), s["txt"], s["png"]) for s in shardencode.Dataset(output)]
    assert got == [(key, colour(n), f"caption {n}", flat_png(n)) for n, key in enumerate(keys) if n != BAD]
    assert cli("status", output, "--skipped").out.split("\t")[1] == keys[BAD]
    cli("export", output, "arrays")
    index, array = json.loads((tmp_path / "arrays/index.json").read_text()), np.load("arrays/colour.npy")
    assert [(key.removeprefix(f"{bucket.url}/in/"), array[row].tolist()) for key, row in index.items()] == [
        g[:2] for g in got
    ]


@pytest.mark.parametrize("sink", sinks.TYPES)
@pytest.mark.parametrize("kind", ["numeric_csv", "random"])
def test_the_contract_for_rows_of_numbers(tmp_path, bucket, kind, sink):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/t.csv").write_text("".join(f"{n},{'x' if n == BAD else 10 * n},5\n" for n in range(9)))
    settings = {"input__type": kind, "input__shard_size": 3, "output__type": sink, "run__batch_size": 1}
    settings |= {"encoders__probe__type": f"{PROBE.with_suffix('.py')}:RowProbe", "output__fields__row": "probe.colour"}
    more = ["--set", "input.rows={t=9}", "--set", "input.width=2"] if kind == "random" else []
    url, output = bucket.upload(tmp_path / "in") + "/t.csv", f"{bucket.url}/out"
    through_a_kill_and_three_ranks(tmp_path, probe(url, output, *more, **settings), output, "t-5")
    rows = {sample["__key__"]: sample["row"].tolist() for sample in shardencode.Dataset(output)}
    if kind == "random":
        cli("run", *probe(url, "again", *more, **settings))
        assert [sample["row"].tolist() for sample in shardencode.Dataset("again")] == list(rows.values())
        assert len(set(map(tuple, rows.values()))) == 9
    else:
        assert rows == {f"t-{n}": [n, 10 * n, 5] for n in range(9) if n != BAD}


def captions_of(source, output, code=0, **settings):
    stored = {"output__fields__colour": "probe.colour", "output__fields__txt": "input.text"}
    result = cli("run", *probe(source, output, run__workers=0, **stored, **settings), code=code)
    return result.err if code else [(s["__key__"], int(s["colour"][0]), s["txt"]) for s in shardencode.Dataset(output)]


@pytest.mark.parametrize("sink", ["webdataset", "files"])
def test_a_folder_that_changes_redoes_only_what_changed(tmp_path, out, sink):
    folder, settings = tmp_path / "in", {"input__type": "folder", "input__shard_size": 2, "output__type": sink}
    names = [f"{letter}.PNG" for letter in "bcdefghi"]
    folder.mkdir()
    for number, name in enumerate(names):
        (folder / name).write_bytes(flat_png(number))
        (folder / name).with_suffix(".TXT").write_text("old\n")
    captions_of(folder, out, **settings)
    (folder / "a.png").write_bytes(flat_png(50))
    (folder / "a.txt").write_text("added")
    (folder / "d.TXT").write_text("new\n")
    for name in ("f.PNG", "h.PNG", "i.PNG"):
        (folder / name).unlink()
    assert status(out)["shards"] == {"total": 5, "done": 1, "failed": 0, "stale": 3, "pending": 1, "missing": 0}
    expected = [("b.PNG", 0, "old"), ("c.PNG", 1, "old"), ("d.PNG", 2, "new"), ("e.PNG", 3, "old"), ("g.PNG", 5, "old")]
    assert "empty the shards 3" in captions_of(folder, out, code=2, **settings)
    assert captions_of(folder, out, input__allow_missing=True, **settings) == [*expected, ("a.png", 50, "added")]
    assert not [name for name in data_files(out) if "f.PNG" in name or "h.PNG" in name]

    write_loose(tmp_path / "other", ["x.png"])
    assert "would erase them" in captions_of(tmp_path / "other", out, code=2, **settings)
    write_pictures(tmp_path / "other", ["a.png", "b.PNG", "c.PNG", "d.PNG", "x.png"])
    assert "lacks 6 of the 6 samples" in captions_of(tmp_path / "other", out, code=2, **settings)
    folder.rename("moved")
    assert captions_of("moved", out, **settings) == [*expected, ("a.png", 50, "added")]
    shutil.rmtree("moved")
    write_loose(tmp_path / "moved", ["x.png"])
    assert "would erase them" in captions_of("moved", out, code=2, **settings)


@pytest.mark.parametrize(
    ("source", "settings", "code", "message"),
    [
        ("in", {"input__type": "folder"}, 1, "metadata.jsonl --set input.type=manifest"),
        ("in", {"input__type": "folder"}, 1, "put it in a .txt file beside the picture"),
        ("in", {"input__type": "folder", "input__captions": "in/metadata.jsonl"}, 2, "--set input.type=manifest"),
        ("in", {"input__type": "manifest"}, 2, "in/metadata.jsonl"),
        ("in/a.png", {"input__type": "folder"}, 2, "is a file or a pattern"),
        ("in/*.png", {"input__type": "folder"}, 2, "is a file or a pattern"),
    ],
)
def test_a_near_miss_is_shown_the_way(tmp_path, out, source, settings, code, message):
    write_loose(tmp_path / "in", ["a.png"])
    (tmp_path / "in/metadata.jsonl").write_text('{"file_name": "a.png", "text": "a"}')
    result = cli("run", *probe(source, out, **settings), code=code)
    assert message in result.out + result.err


def test_a_caption_map_matches_paths_however_they_are_written(tmp_path, out):
    write_loose(tmp_path / "real", ["a.png", "b.png", "sub/c.png", "d.png"])
    (tmp_path / "link").symlink_to("real")
    paths = [str(tmp_path / "real/a.png"), "./b.png", "sub\\c.png", "real/d.png"]
    (tmp_path / "map.json").write_text(json.dumps(dict(zip(paths, "ABCD", strict=True))), "utf-16")
    settings = {"input__type": "folder", "input__captions": "map.json", "input__shard_size": 1}
    assert [text for _, _, text in captions_of("link", out, **settings)] == ["A", "B", "D", "C"]
    (tmp_path / "map.json").write_text(json.dumps(dict(zip(paths, "AXCD", strict=True))))
    assert status(out)["shards"]["stale"] == 1
    (tmp_path / "map.json").write_text('{"/elsewhere/a.png": "A"}')
    assert "no path in map.json names an image" in captions_of("link", out, code=2, **settings)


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
        ("csv", table_text(delimiter=";").encode("cp1252"), None),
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
        ("manifest", json.dumps(COCO, ensure_ascii=False).encode("cp1252"), None),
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


def test_the_parquet_card_keeps_the_splits_apart_after_a_failed_first_try(tmp_path, out):
    import datasets

    sizes = {"00000": 2, "00001": 0, "val_00000": 3, "val[b]": 1, "test": 0, "test-1": 1}
    for name, count in sizes.items():
        write_tar(tmp_path / f"in/{name}.tar", [m for number in range(count) for m in members(f"s{number}", number)])
    cli("run", *probe("in/00000.tar", out, output__type="parquet", input__text="blurb"), code=1)
    cli("run", *probe("in", out, output__type="parquet"))
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert loaded.num_rows == {"train": 2, "validation": 4, "test": 1}


def test_a_comma_outside_quotes_is_no_shorter_caption(tmp_path, out):
    write_loose(tmp_path, ["a.png", "b.png"])
    (tmp_path / "list.csv").write_text("a.png,a cat, asleep\nb.png,a dog\nb.png,a hound\n")
    got = captions_of("list.csv", out, input__type="csv", input__columns=["image", "caption"])
    assert got == [("b.png", 1, "a dog"), ("b.png#2", 1, "a hound")]
    assert "too many cells: line 1" in cli("status", out, "--skipped").out


def test_parquet_has_one_schema_though_a_shard_is_all_null(tmp_path, out):
    (tmp_path / "in").mkdir()
    for shard, score in enumerate([None, 0.5]):
        columns = {"jpg": [flat_png(shard)], "TEXT": ["x"], "score": pa.array([score], pa.float32())}
        pq.write_table(pa.table(columns), tmp_path / f"in/{shard}.parquet")
    (tmp_path / "in/2.parquet").write_bytes((tmp_path / "in/1.parquet").read_bytes()[:-20])
    stored = {"output__fields__c": "probe.colour", "output__fields__score": "input.score"}
    log = cli("run", *probe("in", out, input__type="parquet", output__type="parquet", **stored), code=1).err
    first, second = (pq.read_table(out / f"{shard}.parquet") for shard in range(2))
    assert first.schema == second.schema and second["score"].type == pa.float32() and "2.parquet is damaged" in log
    assert second.to_pylist() == [{"key": "1-000000", "c": colour(1), "score": 0.5}]


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        ({"x": [1]}, {"x": [2.0]}, 2),
        ({"y": [1]}, {"x": [2]}, "2"),
        ({"x": [1]}, {"y": [2]}, 0),
        ({"x": [None]}, {"x": ["a"]}, "a"),
    ],
)
def test_parquet_keeps_its_schema_when_the_first_input_is_gone(tmp_path, out, first, second, stored):
    (tmp_path / "in").mkdir()
    (tmp_path / "job.toml").write_text('input.type = "parquet"\noutput.type = "parquet"')
    for shard, columns in enumerate([first, second]):
        pq.write_table(pa.table(columns), tmp_path / f"in/{shard}.parquet")
        cli(
            "run", "job.toml", "--input", "in", "--output", out, "--set", "output.fields.x={value='input.x', default=0}"
        )
        (tmp_path / f"in/{shard}.parquet").unlink()
    old, new = (pq.read_table(out / f"{shard}.parquet") for shard in range(2))
    assert old.schema == new.schema and new["x"].to_pylist() == [stored]


def test_a_damaged_parquet_output_does_not_stop_the_other_shards(tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "job.toml").write_text('input.type = "parquet"\noutput = {type = "parquet", fields.x = "input.x"}')
    for shard in range(2):
        pq.write_table(pa.table({"x": [shard]}), tmp_path / f"in/{shard}.parquet")
    cli("run", "job.toml", "--input", "in", "--output", out, "--start-shard", 0)
    data = (out / "0.parquet").read_bytes()
    footer = int.from_bytes(data[-8:-4], "little")
    (out / "0.parquet").write_bytes(data[: -8 - footer] + bytes(footer) + data[-8:])
    cli("run", "job.toml", "--input", "in", "--output", out)
    assert pq.read_table(out / "1.parquet")["x"].to_pylist() == [1]


def passed_on(tmp_path, out, values, code=0, name="x", **settings):
    rows = [{"id": number, "x": value} for number, value in enumerate(values)]
    (tmp_path / "list.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (tmp_path / "job.toml").write_text(f'[input]\ntype = "manifest"\n[output.fields."{name}"]\nvalue = "input.x"\n')
    result = cli("run", "job.toml", "--input", "list.jsonl", "--output", out, *sets(**settings), code=code)
    return result.err if code else [sample[name] for sample in shardencode.Dataset(out)]


@pytest.mark.parametrize("sink", ["webdataset", "files", "npy", "csv"])
@pytest.mark.parametrize("first", ["text", 5])
def test_a_passed_through_value_comes_back_as_it_was(tmp_path, out, sink, first):
    values = [first, None, "null", 123, "123", True, "true", "", [1, "a"], {"b": 0.5}]
    assert repr(passed_on(tmp_path, out, values, output__type=sink)) == repr(values)


def test_a_list_is_not_stored_as_text_under_an_arrays_extension(tmp_path, out):
    assert "Give that field a dtype" in passed_on(tmp_path, out, [[1], [2]], code=2, name="x.npy")


def test_parquet_keeps_arrays_of_differing_shapes(tmp_path, out):
    boxes = [[], [[1, 2, 3, 4], [5, 6, 7, 8]], [[9, 10]], [[], []], [[11], [12], [13]]]
    settings = {"output__type": "parquet", "output__fields__x__dtype": "float32"}
    assert [array.tolist() for array in passed_on(tmp_path, out, boxes, **settings)] == boxes
    assert pq.read_table(out / "00000.parquet")["x"].to_pylist() == boxes
    assert "number of dimensions" in passed_on(tmp_path, "flat", [[[1]], [2]], code=1, **settings)


@pytest.mark.parametrize(
    ("first", "second", "code"), [(5, 5.75, 1), ({"a": 1}, {"a": 1, "b": 2}, 1), (0.5, 6, 0), (0.5, float("nan"), 0)]
)
def test_parquet_changes_no_value_to_fit_the_first_shards_type(tmp_path, out, first, second, code):
    (tmp_path / "in").mkdir()
    for shard, value in enumerate([first, second]):
        pq.write_table(pa.table({"x": [value]}), tmp_path / f"in/{shard}.parquet")
    (tmp_path / "job.toml").write_text('input.type = "parquet"\noutput = {type = "parquet", fields.x = "input.x"}')
    log = cli("run", "job.toml", "--input", "in", "--output", out, code=code).err
    assert ("does not fit the column x" in log) == bool(code) != (out / "1.parquet").exists()


def test_the_price_of_a_list_without_images_counts_all_rows(tmp_path):
    (tmp_path / "list.jsonl").write_text("".join(f'{{"id": {n}, "text": "a"}}\n' for n in range(1000, 6000)))
    (tmp_path / "job.toml").write_text('input.type = "manifest"\noutput.fields.txt = "input.text"')
    assert "about 5,000 in 5 shards" in cli("run", "job.toml", "--input", "list.jsonl", "--skip-upload").out


def test_a_dataset_saved_to_disk_is_an_input(tmp_path, out):
    import datasets

    data = datasets.Dataset.from_dict({"image": [{"bytes": flat_png(3), "path": None}], "text": ["three"]})
    datasets.DatasetDict(test=data.cast_column("image", datasets.Image())).save_to_disk("saved")
    assert [row[1:] for row in captions_of("saved", out, input__type="parquet")] == [(3, "three")]
    assert len(shardencode.Dataset(out, split="test")) == 1


@pytest.mark.parametrize("sink", ["npy", "parquet", "files"])
def test_files_of_several_parts_are_whole(source, out, sink):
    cli("run", *probe(source, out, output__type=sink, encoders__probe__filler=700_000, output__part_mb=5))
    cli("verify", out, "--deep")
    expected = np.arange(5, 10)[:, None] + np.arange(700_001, dtype=np.float32)
    if sink == "npy":
        stored = np.load(out / "00001.probe.filler.npy", mmap_mode="r")
    elif sink == "parquet":
        stored = np.stack(pq.read_table(out / "00001.parquet")["probe.filler"].to_numpy())
    else:
        stored = np.stack([np.load(path) for path in sorted(out.glob("probe.filler/00001/*.npy"))])
    np.testing.assert_array_equal(stored, expected)
