import numpy as np
import pandas as pd
import pytest
import torch
from support.commands import cli, sets, status
from support.comparing import close


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


ROWS = np.column_stack([np.arange(7) % 10, np.random.default_rng(0).integers(0, 256, (7, 12))])
TEXT = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
HEADER = "label," + ",".join(f"pixel{n}" for n in range(12)) + "\n"


def chunks(tmp_path, train, *more, code=0):
    folder = tmp_path / "imagenet_data"
    folder.mkdir(exist_ok=True)
    (folder / "imagenet_train.CSV").write_bytes(train)
    if not (folder / "imagenet_val.csv").exists():
        (folder / "imagenet_val.csv").write_text(TEXT)
    return cli("run", "csv_chunks", *sets(input__shard_size=4, run__workers=0), *more, code=code)


@pytest.mark.parametrize(
    "train",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace(",", "\t").encode("utf-16"),
        TEXT.replace(",", ";").replace("\n", ";\n\n;;;\n").encode(),
        f"Données d'entraînement, 2026\n\n{HEADER}{TEXT}".encode("cp1252"),
        ("label," + ",".join(map(str, range(12))) + "\n" + TEXT.replace(",", ", ").rstrip()).encode(),
        "".join('"' + '","'.join(f"{value}.0" for value in row) + '"\r' for row in ROWS).encode(),
    ],
)
def test_csv_chunks(tmp_path, train):
    chunks(tmp_path, train)
    for split in ("train", "val"):
        for number, part in (("001", ROWS[:4]), ("002", ROWS[4:])):
            for name, expected in (("chunk", part[:, 1:] / 255), ("labels", np.eye(10)[part[:, 0]])):
                path = tmp_path / f"imagenet_data/{split}_{name}_{number}.csv"
                assert path.read_text() == pd.DataFrame(expected).to_csv(header=False, index=False)
                close(pd.read_csv(path, header=None), expected, 1e-15)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (pd.DataFrame(ROWS).to_csv(index=False), "may be a header or data"),
        (pd.DataFrame(ROWS).to_csv(), "first column"),
        ("a,b,label\n1,2,3\n", "first column"),
        ("p0,p1,p2,animal\n1,2,3,4\n", "first column"),
        ("", "no row of numbers"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, train, message):
    assert message in chunks(tmp_path, train.encode(), code=2).err


def test_bad_rows_are_skipped_by_line_and_the_rest_stay_aligned(tmp_path):
    lines = TEXT.splitlines()
    lines[0], lines[1], lines[2] = lines[0][1:], "10" + lines[1][1:], lines[2] + ",9"
    lines[4], lines[5] = "-1" + lines[4][1:], "2.5" + lines[5][1:]
    lines.append("total; 7 rows")
    chunks(tmp_path, "\n".join(lines).encode(), *sets(output__type="npy"))
    skipped = cli("status", "csv_chunks", "--skipped").out.splitlines()
    assert [f"line {n} of" in text for n, text in zip((1, 2, 3, 5, 6, 8), skipped, strict=True)] == [True] * 6
    for number, row in (("001", ROWS[3]), ("002", ROWS[6])):
        np.testing.assert_array_equal(np.load(f"imagenet_data/train_chunk_{number}.npy"), [row[1:] / 255], strict=True)
        assert np.load(f"imagenet_data/train_labels_{number}.npy").tolist() == [np.eye(10)[row[0]].tolist()]


def test_a_csv_that_shrinks_takes_its_last_chunk_along(tmp_path):
    chunks(tmp_path, TEXT.encode())
    (tmp_path / "imagenet_data/imagenet_train.CSV").write_text("".join(TEXT.splitlines(True)[:4]))
    assert status("csv_chunks")["shards"]["stale"] == 1
    assert "input.allow_missing" in cli("run", "csv_chunks", *sets(input__shard_size=4), code=1).err
    cli("run", "csv_chunks", *sets(input__shard_size=4, input__allow_missing=True))
    assert [path.name for path in tmp_path.glob("*/train_chunk*")] == ["train_chunk_001.csv"]


def test_csv_files_may_move_but_others_do_not_replace_their_chunks(tmp_path, out):
    chunks(tmp_path, TEXT.encode(), "--output", out)
    (tmp_path / "imagenet_data").rename("moved")
    job = ["csv_chunks", "--output", out, *sets(input__shard_size=4)]
    assert "Nothing to encode" in cli("run", *job, "--input", "moved").out
    (tmp_path / "other").mkdir()
    for split in ("train", "val"):
        (tmp_path / f"other/imagenet_{split}.csv").write_text("".join(TEXT.splitlines(True)[::-1]))
    assert "from another input" in cli("run", *job, "--input", "other", code=2).err
