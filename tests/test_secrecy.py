"""Nothing that may be a credential is stored or printed."""

import json
from pathlib import Path

import pytest
from support.commands import cli, sets
from support.data import probe, write_pictures

import shardencode
from shardencode.secrecy import without_credentials

ENCODER = """
import os, pathlib, typing
import numpy, shardencode

class Mine(shardencode.Encoder):
    dsn: str = "host=db password=hunter2"
    auth: dict[str, list[str]] | None = None
    port: int = 0
    model: str = "https://ann:hunter2@models.example/m"
    revision: str = "v1"
    pooling: typing.Literal["mean", "max"] = "mean"
    notes: pathlib.Path = pathlib.Path("nowhere/notes")

    def load(self, device):
        if os.environ.get("FAIL") == "load":
            raise OSError(2, "cannot connect", self.dsn)

    def prepare(self, sample):
        if os.environ.get("FAIL") == "prepare":
            raise KeyError(self.auth)
        if sample.key == "000001":
            raise shardencode.BadSample(f"no row: {self.dsn} lacks it")
        return numpy.zeros(1)

    def encode(self, batch):
        return batch
"""
JOB = """
encoders.e = { type = "mine.py:Mine", auth = { header = ["Bearer hunter2"] } }
output.fields = { e = "e.features", model = "e.model" }
run.workers = 0
"""


@pytest.fixture
def run(source):
    Path("mine.py").write_text(ENCODER)
    Path("job.toml").write_text(JOB)
    return lambda *more, code=0: cli("run", "job.toml", "--input", source, "--output", "out", *more, code=code)


def assert_kept(*results):
    assert [result for result in results if "hunter2" in result.out + result.err] == []
    assert [path for path in Path().glob("out*/**/*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


def test_an_own_encoder_s_text_is_compared_and_not_stored(run):
    first, other = run("--end-shard", 0), run(*sets(encoders__e__dsn="password=hunter2x"), code=2)
    rest, skipped = run(), cli("status", "out", "--skipped")
    assert "another encoders.e.dsn" in other.err and "Encoded 2 shards" in rest.out
    assert "no row: <dsn> lacks it" in skipped.out
    assert_kept(first, other, rest, skipped, cli("report", "out", "out/page.html"))
    assert "hashed:" not in Path("out/page.html").read_text()
    recipe = shardencode.Dataset("out").recipe
    assert [recipe[f"encoders.e.{key}"] for key in ("revision", "pooling", "notes")] == ["v1", "mean", "nowhere/notes"]


@pytest.mark.parametrize(("step", "shown"), [("load", "cannot connect: '<dsn>'"), ("prepare", "['<auth>']")])
def test_an_error_in_its_code_does_not_quote_the_text(run, monkeypatch, step, shown):
    monkeypatch.setenv("FAIL", step)
    failed = run(code=1)
    assert shown in failed.err and "mine.py" in failed.err
    assert_kept(failed, cli("status", "out"))


def test_text_in_a_key_of_another_type_is_not_printed(run):
    assert_kept(refused := run(*sets(encoders__e__port="hunter2"), code=2))
    assert "encoders.e.port must be a whole number" in refused.err


@pytest.mark.parametrize(
    "setting",
    [
        "output.path=s3://key:hun/ter2@bucket/x",
        "output.path=key:hun/ter2@bucket/x",
        "input.path=https://ter2@127.0.0.1:9/a.tar",
        "input.path=sftp://ter2@127.0.0.1:9/a.tar",
        "input.path=http://127.0.0.1:9/a.tar?token=ter2",
        "input.endpoint_url=key:ter2@127.0.0.1:9",
        "output.endpoint_url=http://key:12/ter2@127.0.0.1:9",
        "output.endpoint_url=ter2@127.0.0.1:9",
        "output.extends=s3://key:hun/ter2@bucket/x",
        "input.join=s3://key:hun/ter2@bucket/x.csv",
    ],
)
def test_a_location_with_credentials_is_refused(source, out, setting):
    flags = {"input.path": "--input", "output.path": "--output"}
    key, _, value = setting.partition("=")
    result = cli("run", *probe(source, out), *([flags[key], value] if key in flags else ["--set", setting]), code=2)
    assert "holds a password" in result.err and "ter2" not in result.err and not out.exists()


def test_the_url_of_a_row_s_picture_loses_its_user_part(out):
    write_pictures(Path("in"), ["a.png"])
    rows = [{"image": name, "text": "a"} for name in ("a.png", "http://ann:hunter2@127.0.0.1:9/b.png")]
    Path("in/list.json").write_text(json.dumps(rows))
    assert_kept(cli("run", *probe("in/list.json", out, input__type="manifest", run__workers=0), code=None))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot reach s3://key:a/b@c@bucket/x now", "cannot reach s3://***@bucket/x now"),
        ("Invalid endpoint: key:a/b@host:9000", "Invalid endpoint: ***@host:9000"),
        ("'postgresql://ann:pw@db/x'", "'postgresql://***@db/x'"),
        ("hf://datasets/owner/name@main/data", None),
        ("s3://bucket/icons/a@2x.png", None),
        ("http://127.0.0.1:8080/a@2x.tar", None),
        ("abfs://container@account.example/x", None),
        ("/data/12:30@home/a@2x.png", None),
        ("simplecache::s3://bucket/a@b", None),
    ],
)
def test_only_credentials_are_taken_out(text, shown):
    assert without_credentials(text) == (shown or text)
