import csv
import json
from pathlib import Path

from support.commands import cli
from support.data import write_tar
from support.outputs import without_index

from shardencode import Dataset

FORMULAS = ['=HYPERLINK("http://a","b")', "+1", "-2", "@SUM(A1)", "\t=1", " \r\n=1", "'=1", "\uff1d1"]
PLAIN = ["'tis", "a=b", 'a "b"\r\n"\nc\r\n', ""]


def test_text_stays_text_in_a_spreadsheet_and_is_read_as_it_was(tmp_path):
    texts = FORMULAS + PLAIN
    write_tar(
        tmp_path / "in/0.tar", [(f"{n}.json", json.dumps({"a": a, "n": -n}).encode()) for n, a in enumerate(texts)]
    )
    Path("job.toml").write_text('output = {type = "csv", fields = {a = "input.json.a", n = "input.json.n"}}')
    cli("run", "job.toml", "--input", "in", "--output", "out", "--set", "run.workers=0")
    with open("out/0.a.csv", newline="", encoding="utf-8") as file:
        assert [cell for (cell,) in csv.reader(file)] == [f"'{text}" for text in FORMULAS] + PLAIN
    assert Path("out/0.n.csv").read_text().splitlines()[1] == '"-1"'
    for output in ("out", without_index("out")):
        assert [(sample["a"], sample["n"]) for sample in Dataset(output)] == [(a, -n) for n, a in enumerate(texts)]
