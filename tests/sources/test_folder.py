import json
import shutil

import pytest
from support.commands import cli, status
from support.data import data_files, flat_png, probe, write_pictures
from support.inputs import captions_of, write_loose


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
    assert status(out)["shards"] == {"total": 4, "done": 1, "failed": 0, "stale": 3, "pending": 0, "missing": 0}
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
        ("in", {"input__type": "folder"}, 1, "captions.jsonl --set input.type=manifest"),
        ("in", {"input__type": "folder"}, 1, "put it in a .txt file beside the picture"),
        ("in", {"input__type": "folder", "input__captions": "in/captions.jsonl"}, 2, "--set input.type=manifest"),
        ("in", {"input__type": "manifest"}, 2, "in/captions.jsonl"),
        ("in/a.png", {"input__type": "folder"}, 2, "is a file or a pattern"),
        ("in/*.png", {"input__type": "folder"}, 2, "is a file or a pattern"),
    ],
)
def test_a_near_miss_is_shown_the_way(tmp_path, out, source, settings, code, message):
    write_loose(tmp_path / "in", ["a.png"])
    (tmp_path / "in/captions.jsonl").write_text('{"file_name": "a.png", "text": "a"}')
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


def test_two_caption_files_of_one_picture_must_agree(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    for name, data in {"a.png": flat_png(1), "a.txt": b"old\n", "a.png.txt": b"new"}.items():
        (folder / name).write_bytes(data)
    assert "a.txt and a.png.txt are two captions" in captions_of(folder, out, code=2, input__type="folder")
    assert captions_of(folder, out, input__type="folder", input__text="txt") == [("a.png", 1, "new")]
    (folder / "a.txt").write_text("new\n")
    assert captions_of(folder, tmp_path / "equal", input__type="folder") == [("a.png", 1, "new")]
