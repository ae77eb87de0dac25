import numpy as np
import pandas as pd
import pytest
import torch
from support.commands import cli, sets, status
from support.comparing import close

import shardencode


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


def values_of(tmp_path, text, code=0):
    (tmp_path / "train.csv").write_text(text)
    (tmp_path / "job.toml").write_text(
        'input.type = "numeric_csv"\noutput.fields.v = { value = "input.values", dtype = "float64" }'
    )
    result = cli("run", "job.toml", "--input", "train.csv", "--output", "out", *sets(run__workers=0), code=code)
    return result.out + result.err if code else [sample["v"].tolist() for sample in shardencode.Dataset("out")]


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("separator", [";", "\t", ","])
def test_decimal_commas(tmp_path, separator, header):
    values = ROWS[:, 1:] / 8 - 3
    table = pd.DataFrame(values, ROWS[:, 0]).add_prefix("pixel").rename_axis("label")
    assert values_of(tmp_path, table.to_csv(sep=separator, decimal=",", header=header)) == values.tolist()


def test_a_comma_that_may_mark_thousands_is_not_guessed_at(tmp_path):
    assert "decimal comma or a mark for thousands" in values_of(tmp_path, "1\t1,234\t5\n2\t7\t12,000\n", code=2)
    assert values_of(tmp_path, "1;0,5;2\n2;1.234;7\n3;1,234;7\n") == [[0.5, 2], [1.234, 7]]
    assert "may mark thousands" in cli("status", "out", "--skipped").out


@pytest.mark.parametrize(
    ("header", "short"), [("label,a,b,c\n", "1,5,6,\n"), ("label,a,b,c\n", "1,5,6\n"), ("", "1,5,6,\n")]
)
def test_rows_with_an_empty_last_column_are_the_bad_ones(tmp_path, header, short):
    log = values_of(tmp_path, header + short * 30 + "2,7,9,4\n", code=1)
    assert "30 of" in log and ("last column is empty" if short.endswith(",\n") else "the table has 4") in log
    assert values_of(tmp_path, header + short * 3 + "2,7,9,4\n") == [[7, 9, 4]]


def test_a_last_column_that_is_always_empty_is_no_column(tmp_path):
    assert values_of(tmp_path, "label,a,b,notes\n1,5,6,\n2,7,9,\n") == [[5, 6], [7, 9]]
