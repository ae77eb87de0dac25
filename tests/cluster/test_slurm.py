"""Both routes on real Slurm daemons, which tests/support/with-slurm starts."""

import contextlib
import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.commands import cli, is_gone, status, until
from support.data import MODELS, PROBE, ROOT, colour, data_files, probe, receipts, write_shards

import shardencode

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif("WITH_SLURM_DIR" not in os.environ, reason="Slurm is not installed, or this is not root"),
]

CLUSTER = Path(os.environ.get("WITH_SLURM_DIR", ""))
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


def outcome(job, seconds=120):
    """`sbatch --wait` would notice the end up to half a minute late."""
    ends = ("COMPLETED", "FAILED", "CANCELLED")
    return until(lambda: (state := about(job)["JobState"]) in ends and state, seconds, 0.5)


def shorten_the_hold(job):
    """Slurm holds a requeued job for two minutes, so that its nodes forget the credential that they revoked.

    A job that starts in the very second of the revocation fails with "Job credential revoked".
    """
    call("scontrol", "update", f"JobId={job}", "StartTime=now+2")


def crash_node(job, rank):
    """Kill the job's last node. One that is only marked down returns at once, with a step that confuses Slurm."""
    node = call("scontrol", "show", "hostnames", about(job)["NodeList"]).split()[-1]
    task = psutil.Process(rank)
    for process in [psutil.Process(int((CLUSTER / f"{node}.pid").read_text())), task.parent(), *task.children(), task]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")  # Slurm would notice in five minutes.


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    daemon_logs = {path: path.stat().st_size for path in CLUSTER.glob("[ns]*.log")}
    yield
    # Shown for a failed test. A job that Slurm itself fails leaves no word in its own log.
    print(logs(), *(path.read_bytes()[start:].decode() for path, start in sorted(daemon_logs.items())), sep="")
    call("scancel", "--user=root")
    for node in {*call("sinfo", "--noheader", "--Node", "--states=down", "--format=%N").split()}:
        call("slurmd", "-N", node)
    until(
        lambda: call("sinfo", "--noheader", "--partition=main", "--states=idle", "--format=%D").strip() == "8", 60, 0.2
    )


@pytest.fixture
def held(tmp_path, monkeypatch):
    """Four shards, whose last waits in its second batch until the gate exists.

    Through fsspec there are no conditional writes, so rank 0 ends with its own part and does not take over.
    """
    source = write_shards(tmp_path / "in", shards=4, each=6)
    cli("run", *probe(source, tmp_path / "clean"))
    monkeypatch.setenv("PROBE_HOLD_AT", "000023")
    monkeypatch.setenv("PROBE_GATE", str(tmp_path / "gate"))
    return probe(source, f"local://{tmp_path}/out", "--device", "cpu")


def wait_until_held(out):
    """The pid of the held rank, once rank 0 has exited."""
    until(lambda: Path("gate.waiting").exists() and status(out)["shards"]["done"] == 3, 120, 0.3)
    (heartbeat,) = out.glob("_shardencode/ranks/*.0.json")
    until(lambda: is_gone(json.loads(heartbeat.read_text())["pid"]))
    return int(until(Path("gate.waiting").read_text))


@pytest.mark.parametrize("route", ["sbatch", "launch"])
def test_the_headline_commands_with_64_ranks(tmp_path, bucket, route):
    source = write_shards(tmp_path / "in", shards=3, each=4)
    job = ["--input", bucket.upload(source), *MODELS, "--resolution", 32, "--device", "cpu"]
    cli("run", "coyo", *job, "--output", tmp_path / "clean")
    job += ["--output", f"{bucket.url}/out"]
    if route == "sbatch":
        # With no environment active, the script finds the checkout's.
        bare = os.environ | {"PATH": "/usr/bin:/bin"} if (ROOT / ".venv").exists() else None
        submitted = call("sbatch", "--parsable", ROOT / "slurm/coyo.slurm", *job, env=bare).strip()
        assert outcome(submitted, 400) == "COMPLETED"
    else:
        assert "All 3 shards done" in call(*LAUNCH, "--dataset", "laion_5", "--nodes", 8, *job, "--wait")
    assert bucket.data_files() == data_files(tmp_path / "clean")
    assert sum(map(int, re.findall(r"Encoded (\d) shard", logs()))) == 3 and logs().count("no shard is left") == 61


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
    held_rank = wait_until_held(out)
    assert "Rank 0: Encoded" in logs()
    if event == "requeue":
        call("scontrol", "requeue", job)
    elif event == "time":  # Slurm itself sends the signal, now that the limit is near.
        call("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    elif event in ("preempt", "grace"):
        call("sbatch", "--partition=urgent", "--nodes=8", "--exclusive", "--wrap=true")
    else:
        crash_node(job, held_rank)
    until(lambda: {("Restarts", "1"), ("JobState", "PENDING")} <= about(job).items(), 180, 0.5)
    if event == "time":
        call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    until(lambda: is_gone(held_rank))
    Path("gate").touch()
    shorten_the_hold(job)
    assert outcome(job) == "COMPLETED" and data_files(out) == data_files(tmp_path / "clean")
    assert [receipt["rank"].split("-")[1] for receipt in receipts(out)] == ["0", "0", "0", "1"]


@pytest.mark.parametrize("route", ["sbatch", "launch"])
def test_on_the_even_split_a_killed_rank_fails_the_job_and_a_relaunch_ends_it(tmp_path, out, held, route, monkeypatch):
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


@pytest.fixture
def equal_shards(tmp_path, out, monkeypatch):
    """64 of four batches each. The ranks start together, as they do where each has its own cores."""
    monkeypatch.setenv("PROBE_SECONDS", "0.06")
    monkeypatch.setenv("PROBE_RANKS", "4")
    source = write_shards(tmp_path / "in", shards=64, each=4)
    return probe(source, out, "--device", "cpu", run__batch_size=1, run__workers=0)


def assert_all_64_are_right(out):
    assert [sample["probe.colour"].tolist() for sample in shardencode.Dataset(out)] == [colour(n) for n in range(256)]
    cli("verify", out, "--deep")


def test_a_rank_that_is_4_times_slower_does_9_shards_or_fewer(out, equal_shards, monkeypatch):
    monkeypatch.setenv("PROBE_SLOW_RANK", "2")
    assert outcome(submit("sbatch", equal_shards, 4)) == "COMPLETED"
    assert 1 <= sum(receipt["rank"].endswith(".2") for receipt in receipts(out)) <= 9
    assert_all_64_are_right(out)


@pytest.mark.parametrize(("route", "rank"), [("sbatch", 3), ("launch", 0)])
def test_the_job_finishes_the_shards_of_a_killed_rank_and_names_it(out, equal_shards, monkeypatch, route, rank):
    monkeypatch.setenv("PROBE_HOLD_AT", f"{64 * rank + 6:06d}")
    monkeypatch.setenv("PROBE_HOLD_RANK", str(rank))
    monkeypatch.setenv("PROBE_GATE", "gate")
    listed = ",".join(name for name in os.environ if name.startswith(("PROBE_", "AWS_", "PYTHON", "PATH", "OMP_")))
    job = submit(route, equal_shards, 4, *[f"--export={listed},SLURM_CONF"] * (route == "sbatch"))
    os.kill(int(until(lambda: Path("gate.waiting").exists() and Path("gate.waiting").read_text(), 120)), signal.SIGKILL)
    assert outcome(job) == "COMPLETED" and re.findall(r"rank (\d) on \S+ died", logs()) == [str(rank)]
    assert "all shards of this job are done" in logs() and "Nothing to encode" not in logs()
    assert f"repeating shard {16 * rank + 1}," in logs()
    assert_all_64_are_right(out)


def test_jobs_and_steps_from_an_interactive_shell_share_their_shards(source):
    def run(output):
        return shlex.join(map(str, probe(source, output, "--device", "cpu")))

    Path("session").write_text(f"""
        [ $SLURM_PROCID = 0 ] || exit 0 # The other tasks have no terminal, so their shells end at once.
        shardencode run {run("shell")}
        srun --overlap --ntasks=2 shardencode run {run("step")}
        sbatch --wait --nodes=2 --ntasks=2 --ntasks-per-node=1 {ROOT}/slurm/job.slurm {run("job")}
        sbatch --wait --ntasks=2 --wrap={shlex.quote(f"shardencode run {run('no-srun')}")} || echo $? >refused
    """)
    terminal = pty.openpty()
    shell = ["srun", "--pty", "--ntasks=2", "bash", "-e", "session"]
    code = subprocess.run(shell, stdin=terminal[1], stdout=terminal[1], stderr=terminal[1], timeout=200).returncode
    assert code == 0, os.read(terminal[0], 1 << 16).decode()
    for output, ranks in (("shell", 1), ("step", 2), ("job", 2)):
        beats = [json.loads(path.read_text()) for path in Path(output).glob("_shardencode/ranks/*")]
        lists = [json.loads(path.read_text()) for path in Path(output).glob("_shardencode/attempts/*[!g].json")]
        assert len({beat["attempt"] for beat in beats}) == 1 and sum(beat["done"] for beat in beats) == 3
        assert [published["ranks"] for published in lists] == [2] * (ranks - 1)
    assert Path("refused").read_text() == "2\n" and "without srun" in logs()


def test_an_element_of_an_array_requeues_only_itself(source, monkeypatch):
    monkeypatch.setenv("PROBE_HOLD_AT", "000000")
    monkeypatch.setenv("PROBE_GATE", "gate")
    arguments = shlex.join(map(str, probe(source, "out", "--device", "cpu")))
    script = f"exec bash {ROOT}/slurm/job.slurm {arguments} --output out$SLURM_ARRAY_TASK_ID"
    job = call("sbatch", "--parsable", "--array=0-1", "--requeue", f"--wrap={script}").strip()
    until(lambda: Path("gate.waiting").exists() and len(Path("gate.waiting").read_text().split()) == 2, 120)
    assert about(f"{job}_1")["JobId"] == job  # To scontrol, that id means the whole array.
    call("scancel", "--batch", "--signal=USR1", f"{job}_1")
    until(lambda: about(f"{job}_1")["Restarts"] == "1", 30, 0.2)
    assert {("Restarts", "0"), ("JobState", "RUNNING")} <= about(f"{job}_0").items()


def test_the_elements_of_an_array_share_the_shards(out, equal_shards):
    job = call("sbatch", "--parsable", "--array=2,5", "--ntasks-per-node=2", ROOT / "slurm/job.slurm", *equal_shards)
    assert [outcome(f"{job.strip()}_{element}") for element in (2, 5)] == ["COMPLETED"] * 2
    assert len({receipt["rank"] for receipt in receipts(out)}) == 4
    assert sum(map(int, re.findall(r"Encoded (\d+) shard", logs()))) == 64
    assert_all_64_are_right(out)


def test_launch_takes_sbatchs_variables_and_its_own_flags_outrank_them(source, out, monkeypatch):
    for name, value in {"PARTITION": "gentle", "ACCOUNT": "lab", "TIMELIMIT": "77"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    shown = about(submit("launch", [*probe(source, out), "--account", "mine"], 1, "--hold=true"))
    assert [shown[key] for key in ("Partition", "Account", "TimeLimit")] == ["gentle", "mine", "01:17:00"]


def test_a_queued_launch_blocks_another_and_keeps_the_job_as_submitted(tmp_path, source, out):
    cli("run", *probe(source, tmp_path / "clean"))
    for name in ("probe.toml", "probe.py"):
        shutil.copy(PROBE.with_name(name), tmp_path)
    arguments = ["probe.toml", "--input", source, "--output", out, "--device", "cpu"]
    job = submit("launch", arguments, 1, "--hold=true")
    holders = [path for path in Path("shardencode-logs").iterdir() if b"probe.py" in path.read_bytes()]
    assert [path.stat().st_mode & 0o777 for path in holders] == [0o600]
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
