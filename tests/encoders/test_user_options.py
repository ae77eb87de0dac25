"""The keys of a user's encoder, and the hash of its code."""

import json
from pathlib import Path

import pytest
from support.commands import cli, sets
from support.data import read_tar

from shardencode.encoders.code_hash import code_hash

ENCODER = """
import enum, pathlib, typing
import numpy as np, shardencode

class Colour(enum.Enum):
    RED = "red"

class Mine(shardencode.Encoder):
    option: {hint} = None
    token: str = "cls"

    def prepare(self, sample):
        return np.frombuffer(repr(self.option).encode(), np.uint8)

    def encode(self, batch):
        return batch
"""


def run(source, hint, *more, code=0, **keys):
    Path("mine.py").write_text(ENCODER.format(hint=hint))
    Path("job.toml").write_text('[encoders.e]\ntype = "mine.py:Mine"\n[run]\nworkers = 0')
    settings = sets(**{f"encoders__e__{key}": value for key, value in keys.items()})
    return cli("run", "job.toml", "--input", source, "--output", "out", *settings, *more, code=code)


def recipe():
    return json.loads(Path("out/_shardencode/manifest.json").read_text())["recipe"]


@pytest.mark.parametrize(
    ("hint", "written", "seen"),
    [
        ("tuple[float, int]", [1, 2], "(1.0, 2)"),
        ("tuple[str, float]", ["a", 0.5], "('a', 0.5)"),
        ("tuple[int, ...]", [1, 2, 3], "(1, 2, 3)"),
        ("tuple[int]", [1, 2, 3], "(1, 2, 3)"),
        ("pathlib.Path", "weights/", "PosixPath('weights')"),
        ("pathlib.Path | None", "a", "PosixPath('a')"),
        ("list[pathlib.Path]", ["a"], "[PosixPath('a')]"),
        ("str | pathlib.Path", "a", "'a'"),
        ("Colour", "red", "<Colour.RED: 'red'>"),
        ("np.ndarray", [1, 2], "[1, 2]"),
        ("typing.Any", [1, "a"], "[1, 'a']"),
        ("int | str", 5, "5"),
    ],
)
def test_an_option_has_its_annotated_type_and_the_recipe_has_what_was_written(source, hint, written, seen):
    run(source, hint, option=written)
    assert read_tar(Path("out/00000.tar"))["000000"]["e.features.npy"].tobytes().decode() == seen
    is_free_text = "'a'" in seen and "Path(" not in seen
    assert recipe()["encoders.e.option"][:7] == "hashed:" if is_free_text else recipe()["encoders.e.option"] == written


@pytest.mark.parametrize(
    ("hint", "written", "wanted"),
    [
        ("tuple[int, int]", [1, 2, 3], "a list of 2 items (a whole number, a whole number)"),
        ("pathlib.Path", True, "a Path"),
        ("int", 1.5, "a whole number"),
        ("Colour", "green", "a Colour"),
    ],
)
def test_a_value_of_another_type_is_refused(source, hint, written, wanted):
    assert f"encoders.e.option must be {wanted}, not" in run(source, hint, option=written, code=2).err


def test_an_option_may_be_named_token_but_may_not_hold_one(source):
    assert "credentials do not belong" in run(source, "int", token="hf_" + "a" * 34, code=2).err
    assert "credentials do not belong" in run(source, "int", *sets(input__token="x"), code=2).err
    run(source, "int", token="eos")
    assert "another encoders.e.token" in run(source, "int", code=2).err


def test_precision_and_dtype_take_each_others_spelling(source):
    run(source, "int", precision="bfloat16", dtype="fp16")
    assert (recipe()["encoders.e.precision"], recipe()["encoders.e.dtype"]) == ("bf16", "float16")
    assert "Nothing to encode" in run(source, "int", precision="bf16", dtype="float16").out


QUOTED = """name = f"{row['a']} {row['b']:>{width['c']}}" + f'<a href="{link}">'\n"""
RELEASED = "v09124541b600"  # Under Python 3.11.7.


def test_the_hash_is_the_one_of_python_3_11_whatever_runs_it():
    assert code_hash(QUOTED) == RELEASED == code_hash(f"# A comment.\n\n{QUOTED}")
    assert code_hash(QUOTED.replace("'a'", "'b'")) != RELEASED
