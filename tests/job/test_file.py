import os

import pytest
from support.commands import cli, finish, sets, start, status
from support.data import PROBE, data_files, probe


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rum"], "Did you mean run?"),
        (["run"], "give one job"),
        (["status"], "give one job or output"),
        (["run", "coyo", "--dry-run"], "A dry run is --skip-upload"),
        (["report", "encoded", "--output", "r.html"], "shardencode report encoded r.html"),
        (["run", "coyoo"], "Did you mean coyo?"),
        (["run", "coyo", "--batch", "3"], "--batch is not understood"),
        (["run", "coyo", "--input", "mine"], "needs --output too"),
        (["run", "coyo", "--set", "input.path=mine"], "needs --output too"),
        (["run", "coyo", "in", "out"], "Locations go after --input"),
        (["run", "coyo", "--output", __file__], "an output is a folder"),
        (["run", "sdxl"], "input.path is not set. Give --input"),
        (["run", "coyo", "--set", "run.batchsize=3"], "Did you mean batch_size?"),
        (["run", "coyo", "--set", "runs.batch_size=3"], "Did you mean run?"),
        (["run", "coyo", "--set", "encoders.f61.model=x"], "Did you mean f16?"),
        (["run", "coyo", "--set", "encoders.f16.precision=half"], 'one of "auto"'),
        (["run", "coyo", "--set", "output.fields.x=clip.state"], "Did you mean clip.states?"),
        (["run", "coyo", "--set", 'output.fields."../x"=clip.states'], "cannot be part of a file name"),
        (["run", "coyo", "--set", "input.secret_key=abc"], "credentials do not belong"),
        (["run", "coyo", "--output", "s3://key:hunter2@bucket/x"], "holds a password"),
        (["run", "coyo", "--input", "pipe:cat x.tar", "--output", "o"], "must be a path or a URL"),
        (["run", "coyo", "--set", "output.fields.x={value='input.x', default=2020-01-01}"], "Put it in quotes"),
        (["run", "coyo", "--batch_size", "0"], "at least 1"),
        (["run", "coyo", "--start-shard", "5", "--end-shard", "2"], "no range"),
        (["run", "coyo", "--start-shard", "5", "--rank", "0/2"], "Give --end-shard too"),
        (["run", "coyo", "--rank", "2/2"], "is not I/N"),
        (["run", "coyo", "--slurm"], "outside a Slurm job"),
        (["run", "coyo", "--input", "nowhere", "--output", "o"], "empty or does not exist"),
        (["run", "csv_chunks"], "imagenet_train.csv is not in"),
        (["status", "nowhere"], "is not an output"),
        (["export", "nowhere"], "needs a destination"),
    ],
)
def test_wrong_usage_is_named(arguments, message):
    result = cli(*arguments, code=2)
    assert message in result.err and "Traceback" not in result.err and "hunter2" not in result.err
    assert not result.out and not os.listdir()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_job_files_as_editors_save_them(tmp_path, source, save):
    (tmp_path / "JOB.TOML").write_bytes(save(PROBE.read_text().replace("probe.py", str(PROBE.with_suffix(".py")))))
    cli("run", "JOB.TOML", "--input", source, "--output", "odd")
    cli("run", *probe(source, "clean"))
    assert data_files(tmp_path / "odd") == data_files(tmp_path / "clean")


def test_endless_times_and_a_nan_default_are_values_like_any_other(tmp_path, source, out):
    odd = ["--set", "run.stall_seconds=inf", "--set", "output.fields.x={value='input.x', default=nan}"]
    arguments = probe(source, out, *odd, output__fields__colour="probe.colour")
    assert finish(start("run", *arguments, log="log")) == 0 and "Traceback" not in (tmp_path / "log").read_text()
    assert "Nothing to encode" in cli("run", *arguments).out


def test_an_output_may_have_its_jobs_name(source):
    cli("run", *probe(source, "coyo"))
    assert status("coyo")["shards"]["done"] == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("filler: int = 0", "filler = 0", "`filler: int = ...`"), ("import time", "import timme", "line 7")],
)
def test_a_slip_in_an_own_encoder_is_named(tmp_path, source, out, old, new, message):
    (tmp_path / "mine.py").write_text(PROBE.with_suffix(".py").read_text().replace(old, new))
    arguments = probe(source, out, encoders__probe__type="mine.py:Probe", encoders__probe__filler=1)
    assert message in cli("run", *arguments, code=2).err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[input]\npath = “data”\n".encode(), ["line 2", "straight quotes"]),
        ("[input]\npath\xa0= 'data'\n".encode(), ["line 2", "no-break space"]),
        ("[input]\n\u200bpath = 'data'\n".encode(), ["line 2", "zero width space"]),
        (b"```toml\n[input]\n```\n", ["line 1", "Markdown fence"]),
        ("# café\n".encode("cp1252"), ["job.toml is not UTF-8"]),
    ],
)
def test_a_broken_job_file_is_named_with_its_line_and_cause(tmp_path, text, words):
    (tmp_path / "job.toml").write_bytes(text)
    message = cli("run", "job.toml", code=2).err
    assert all(word in message for word in words) and ("quotes" in message) == ("“".encode() in text)


def test_a_model_that_is_not_there_is_never_replaced(source, out, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    absent = sets(encoders__f16__model="nobody/no-such-model")
    log = cli("run", "coyo", "--input", source, "--output", out, *absent, code=1).err
    assert "nobody/no-such-model" in log and "shardencode prepare" in log and not data_files(out)
