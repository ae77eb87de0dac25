"""Both routes on real Slurm daemons, which tests/support/with-slurm starts."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import cli, status, until
from support.data import MODELS, PROBE, ROOT, data_files, probe, receipts, write_shards

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif("WITH_SLURM_DIR" not in os.environ, reason="Slurm is not installed, or this is not root"),
]

LAUNCH = [sys.executable, "-m", "shardencode.launch"]


def call(*command, code=0, env=None):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, env=env)
    assert result.returncode == code, result.stdout + result.stderr + logs()
    return result.stdout + result.stderr


def logs():
    return "".join(path.read_text() for path in [*Path().glob("slurm-*.out"), *Path().glob("*-logs/*.out")])


def submit(route, arguments, ranks=2, *options):
    if route == "sbatch":
        text = call("sbatch", "--nodes", ranks, "--ntasks-per-node=1", *options, ROOT / "slurm/job.slurm", *arguments)
    else:
        more = [word for option in options for word in ("--set", f"slurm.{option[2:]}")]
        text = call(*LAUNCH, *arguments, "--nodes", ranks, "--gpus-per-node", 1, *more)
    return re.search(r"job (\d+)", text)[1]


def about(job):
    return dict(re.findall(r"(\w+)=(\S*)", call("scontrol", "show", "job", job)))


def outcome(job):
    def has_ended():
        state = about(job)["JobState"]
        if state == "PENDING":  # Slurm holds a requeued job back for two minutes.
            subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], capture_output=True)
        return state in ("COMPLETED", "FAILED", "CANCELLED") and state

    return until(has_ended, 400, 0.5)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    yield
    call("scancel", "--user=root")


@pytest.fixture
def held(tmp_path, monkeypatch):
    """Four shards, whose last waits in its second batch until the gate exists."""
    source = write_shards(tmp_path / "in", shards=4, each=6)
    cli("run", *probe(source, tmp_path / "clean"))
    monkeypatch.setenv("PROBE_HOLD_AT", "000023")
    monkeypatch.setenv("PROBE_GATE", str(tmp_path / "gate"))
    return probe(source, tmp_path / "out", "--device", "cpu")


def wait_until_held(out):
    until(lambda: Path("gate.waiting").exists() and status(out)["shards"]["done"] == 3, 120, 0.3)
    return int(Path("gate.waiting").read_text())


@pytest.mark.parametrize("route", ["sbatch", "launch"])
def test_the_headline_commands_with_64_ranks(tmp_path, bucket, route):
    source = write_shards(tmp_path / "in", shards=3, each=4)
    job = ["--input", bucket.upload(source), *MODELS, "--resolution", 32, "--device", "cpu"]
    cli("run", "coyo", *job, "--output", tmp_path / "clean")
    job += ["--output", f"{bucket.url}/out"]
    if route == "sbatch":
        # With no environment active, the script finds the checkout's.
        bare = os.environ | {"PATH": "/usr/bin:/bin"} if (ROOT / ".venv").exists() else None
        call("sbatch", "--wait", ROOT / "slurm/coyo.slurm", *job, env=bare)
    else:
        assert "All 3 shards done" in call(*LAUNCH, "--dataset", "laion_5", "--nodes", 8, *job, "--wait")
    assert bucket.data_files() == data_files(tmp_path / "clean")
    assert (logs().count("Encoded 1 shard"), logs().count("no shard is left")) == (3, 61)


@pytest.mark.parametrize(
    ("route", "event"),
    [
        ("sbatch", "requeue"),
        ("sbatch", "time"),
        ("sbatch", "node"),
        ("sbatch", "grace"),
        ("launch", "preempt"),
        ("launch", "time"),
    ],
)
def test_a_job_comes_back_and_resumes_after_rank_0_has_finished(tmp_path, out, held, route, event):
    job = submit(route, held, 2, "--partition=gentle" if event == "grace" else "--partition=main")
    wait_until_held(out)
    until(lambda: "Rank 0: Encoded" in logs())
    if event == "requeue":
        call("scontrol", "requeue", job)
    elif event == "time":  # Slurm itself sends the signal, now that the limit is near.
        call("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    elif event in ("preempt", "grace"):
        call("sbatch", "--partition=urgent", "--nodes=8", "--exclusive", "--wrap=true")
    else:
        node = call("scontrol", "show", "hostnames", about(job)["NodeList"]).split()[-1]
        call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    until(lambda: about(job)["Restarts"] == "1", 120, 0.5)
    if event == "time":
        until(lambda: about(job)["JobState"] == "PENDING", 60, 0.5)
        call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    elif event == "node":
        subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"])  # It may be back by itself.
    until(lambda: about(job)["JobState"] == "PENDING", 60, 0.5)
    Path("gate").touch()
    assert outcome(job) == "COMPLETED" and data_files(out) == data_files(tmp_path / "clean")
    assert [receipt["rank"].split("-")[1] for receipt in receipts(out)] == ["0", "0", "0", "1"]


@pytest.mark.parametrize("route", ["sbatch", "launch"])
def test_a_killed_rank_fails_the_job_and_a_relaunch_of_another_size_ends_it(tmp_path, out, held, route, monkeypatch):
    monkeypatch.setenv("PROBE_HOLD_AT", "000005 000017")
    job = submit(route, held)
    until(lambda: Path("gate.waiting").exists() and len(Path("gate.waiting").read_text().split()) == 2, 120)
    assert f"Slurm job {job} is running" in call(*LAUNCH, *held, "--nodes", 1, code=2)
    os.kill(int(Path("gate.waiting").read_text().split()[0]), signal.SIGKILL)
    until(lambda: "Killed" in logs())
    Path("gate").touch()
    assert outcome(job) == "FAILED" and status(out)["shards"]["done"] == 2
    assert outcome(submit(route, held, 3)) == "COMPLETED" and data_files(out) == data_files(tmp_path / "clean")
    assert len({receipt["rank"] for receipt in receipts(out)}) == 3


def test_a_queued_launch_blocks_another_and_keeps_the_job_as_submitted(tmp_path, source, out):
    cli("run", *probe(source, tmp_path / "clean"))
    for name in ("probe.toml", "probe.py"):
        shutil.copy(PROBE.with_name(name), tmp_path)
    arguments = ["probe.toml", "--input", source, "--output", out, "--device", "cpu"]
    job = submit("launch", arguments, 1, "--hold=true")
    assert f"Slurm job {job} is pending" in call(*LAUNCH, *arguments, "--nodes", 1, code=2)
    for name in ("probe.toml", "probe.py"):
        (tmp_path / name).write_text("broken [")
    call("scontrol", "release", job)
    assert outcome(job) == "COMPLETED" and data_files(out) == data_files(tmp_path / "clean")


def test_a_script_without_srun_is_refused(source, out):
    command = " ".join(map(str, ["shardencode", "run", *probe(source, out)]))
    call("sbatch", "--wait", "--ntasks=64", f"--wrap={command}", code=2)
    assert "without srun" in logs() and not out.exists()


@pytest.mark.parametrize("request_for_gpus", ["gpus-per-task=1", "gres=gpu:1"])
def test_a_rank_that_cannot_use_its_gpu_fails(source, out, request_for_gpus):
    arguments = [*probe(source, out), "--nodes", 1, "--gpus-per-node", 1, "--set", f"slurm.{request_for_gpus}"]
    assert "only 0 of 3 shards" in call(*LAUNCH, *arguments, "--wait", code=1)
    assert "was allocated a GPU" in cli("status", out).out
