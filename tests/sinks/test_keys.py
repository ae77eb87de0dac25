import os
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import cli
from support.data import colour, data_files, flat_png, members, probe, write_tar
from support.odd_tars import encoded

from shardencode.sinks.members import escape, unescape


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


def test_no_key_leaves_the_output_folder(tmp_path, out):
    keys = ["../../../escaped", f"{tmp_path}/absolute", "$(touch shell)", "new\nline", "n" * 300]
    write_tar(tmp_path / "in/0.tar", [entry for key in keys for entry in members(key, 1)])
    cli("run", *probe(tmp_path / "in", out, output__type="files"))
    assert sorted(os.listdir(tmp_path)) == ["in", "out"] and len(data_files(out / "probe.colour")) == 4
    assert "key too long" in cli("status", out, "--skipped").out


def test_an_ascii_locale_that_cannot_spell_a_key_says_the_way_out(tmp_path, out):
    write_tar(tmp_path / "in/0.tar", members("caf\u00e9", 1))
    command = [sys.executable, "-m", "shardencode", "run", *map(str, probe(tmp_path / "in", out, output__type="files"))]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    result = subprocess.run(command, capture_output=True, text=True, env=ascii_only)
    assert result.returncode == 1 and "Set PYTHONUTF8=1" in result.stderr and "Traceback" not in result.stderr
    subprocess.run(command, check=True, env=ascii_only | {"PYTHONUTF8": "1"})
    assert list(out.glob("*/0/caf\u00e9.*"))
