"""The docs' examples. An `sh` block is run, a block that starts with `# NAME` is that file, and `console` is parsed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image
from support.commands import cli
from support.data import PHOTOS, ROOT

from shardencode import Dataset, encoders, sources
from shardencode.cli.arguments import job_file_of
from shardencode.cli.parser import parse

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, kind=r"\w+"):
    return re.findall(rf"^```({kind})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def follow(page):
    for kind, text in blocks(page):
        if name := re.match(r"# ([^\s/]+\.(?:py|toml|csv))\n", text):
            Path(name[1]).write_text(text[name.end() :] if kind == "csv" else text)
        elif kind == "toml":
            tomllib.loads(text)
        for program, *arguments in map(shlex.split, text.splitlines()) if kind == "sh" else ():
            if ">" in arguments:
                Path(arguments[-1]).write_text(cli(*arguments[:-2]).out)
            elif program == "shardencode":
                cli(*arguments)
            else:
                subprocess.run([sys.executable, *arguments], check=True)


@pytest.fixture
def own_data():
    os.mkdir("pictures")
    for name, caption in json.loads((PHOTOS / "captions.json").read_text()).items():
        Path(shutil.copy(PHOTOS / name, "pictures")).with_suffix(".txt").write_text(caption)
    os.mkdir("numbers")
    for split in ("train", "val"):
        Path(f"numbers/imagenet_{split}.csv").write_text("3,0,255\n1,51,102\n0,9,9\n")


@pytest.mark.hub
def test_from_the_readme_to_training(own_data):
    follow(ROOT / "README.md")
    follow(ROOT / "docs/training.md")
    assert "6 samples written" in cli("verify", "encoded", "--deep").out


@pytest.mark.hub
def test_curating_drops_the_wrong_captions_and_the_copies(own_data):
    photos = sorted(path.name for path in Path("pictures").glob("*.jpg"))
    for at, name in enumerate(photos):  # Every other copy has the caption of its neighbour.
        copy = Path("pictures", f"{'wrong' if at % 2 else 'with-copy'}-{name}")
        Image.open(f"pictures/{name}").reduce(2).save(copy)
        shutil.copy(Path("pictures", photos[at - at % 2]).with_suffix(".txt"), copy.with_suffix(".txt"))
    follow(ROOT / "docs/curating.md")
    assert [line.split("\t")[1] for line in cli("status", "best", "--filtered").out.splitlines()] == [
        f"wrong-{name}" for name in photos[1::2]
    ]
    before, after = ({sample["__key__"]: sample for sample in Dataset(name)} for name in ("final", "recaptioned"))
    assert list(before) == list(after) == photos and after["cat.jpg"].keys() > {"fit.score", "text.states"}
    assert [n for n in photos if not after[n]["text.states"].allclose(before[n]["text.states"], atol=1e-4)] == [
        "cat.jpg"
    ]


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if blocks(p, "sh") and p.stem not in ("training", "curating")], ids=lambda p: p.stem
)
def test_a_pages_commands_work(own_data, page):
    follow(page)
    assert list(Path().glob("*/_shardencode/receipts/*"))


def test_a_new_source_and_a_new_encoder_take_a_file_and_a_line_each(tmp_path, monkeypatch):
    page = ROOT / "docs/contributing.md"
    lines = re.findall(r'`"(\w+)": "(\w+:\w+)"`', page.read_text())
    for package, (kind, place), (_, code) in zip((sources, encoders), lines, blocks(page, "python"), strict=True):
        (tmp_path / f"{kind}.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        monkeypatch.setitem(package.TYPES, kind, place)
    Path("captions.txt").write_text("a cab\nno\n")
    Path("job.toml").write_text('[input]\ntype = "lines"\n[encoders.e]\ntype = "letters"')
    cli("run", "job.toml", "--input", "captions.txt", "--output", "out")
    assert [sample["e.counts"].tolist() for sample in Dataset("out")] == [[2, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_other_commands_parse(page):
    for target in re.findall(r"\]\(((?!http)[^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert path.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings),
        ]
    for _, text in blocks(page, "console"):
        for line in text.replace("python -m shardencode.", "shardencode ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "shardencode" and arguments[0] != "export":
                assert job_file_of(parse(arguments)).table
