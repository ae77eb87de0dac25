import os
import pty
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from support.commands import cli, finish, is_gone, start, status, until
from support.data import MODELS, data_files, probe
from support.tasks import as_task


def test_a_dry_launch_prints_the_script_and_the_split_and_starts_nothing(source, out):
    options = "--nodes 2 --gpus-per-node 1 --partition gpu --account lab --time 12:00:00 --dry-run".split()
    text = cli("launch", *probe(source, out, *options, slurm__qos="high", slurm__exclusive=False)).out
    for option in "nodes=2 ntasks-per-node=1 gpus-per-task=1 partition=gpu account=lab time=12:00:00 qos=high".split():
        assert f"#SBATCH --{option}\n" in text
    assert "exclusive" not in text and "rank 0: 2 shards: 0-1" in text and os.listdir() == ["in"]


def test_a_dry_launch_without_the_buckets_says_so_and_splits_the_range(bucket):
    result = cli("launch", "--dataset", "laion_5", "--nodes", 8, "--dry-run")
    assert "bucket does not exist" in result.err and "60,581 shards pending, on 64 ranks" in result.out
    assert "rank 0: 947 shards: 0-946" in result.out and "rank 63: 946 shards: 59635-60580" in result.out


@pytest.mark.parametrize(
    "setting", ['slurm.comment="a\\nrm -rf x"', 'slurm."a\\nb"=1', "slurm.wrap=id", "slurm.ntasks=x"]
)
def test_no_value_adds_a_line_to_the_script(source, out, setting):
    result = cli("launch", *probe(source, out, "--nodes", 1, "--dry-run", "--set", setting), code=2)
    assert "slurm." in result.err and not result.out


def test_a_local_launch_has_a_rank_for_each_device_and_one_display(tmp_path, source, out):
    cli("run", *probe(source, tmp_path / "clean"))
    arguments = probe(source, out, "--device", "cpu,cpu", run__log_seconds=0.2)
    gate = {"PROBE_HOLD_AT": "000006 000012", "PROBE_GATE": str(tmp_path / "gate")}
    process = start("launch", *arguments, log=tmp_path / "log", env=gate)
    until(lambda: (tmp_path / "log").exists() and "1/3 shards" in (tmp_path / "log").read_text())
    until(lambda: {mark.name.split(".")[3] for mark in out.glob("_shardencode/working/*.json")} == {"0", "1"})
    family = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, signal.SIGTERM)
    assert finish(process, 15) == 1 and status(out)["shards"]["done"] == 1
    until(lambda: all(is_gone(child.pid) for child in family), 10)
    assert "All 3 shards done" in cli("launch", *arguments).out
    assert data_files(out) == data_files(tmp_path / "clean")


def test_a_terminal_gets_a_bar(source, out):
    main, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    assert finish(start("run", *probe(source, out), log=os.ttyname(terminal), env={"PROBE_SECONDS": "0.2"})) == 0
    shown = os.read(main, 1 << 16).decode(errors="replace")
    assert "%|" in shown and "samples/s" in shown and "left" in shown


def test_these_commands_import_nothing_that_takes_seconds(source, out, monkeypatch):
    job = ["coyo", "--input", source, "--output", out, *MODELS]
    commands = [["--help"], ["prepare", *job], ["status", out], ["launch", *job, "--nodes", 1, "--dry-run"]]
    as_task(monkeypatch, 0, 9)
    cli("run", *job, "--resolution", 256, "--start-shard", 0, "--end-shard", 0, "--device", "cpu")
    as_task(monkeypatch, 8, 9)
    for command in [*commands, ["run", *job, "--start-shard", 0, "--end-shard", 0]]:
        line = [sys.executable, "-X", "importtime", "-m", "shardencode", *map(str, command)]
        result = subprocess.run(line, capture_output=True, text=True, check=True)
        imported = {entry.rpartition("|")[2].strip() for entry in result.stderr.splitlines()}
        assert "shardencode.cli" in imported and not imported & {"torch", "ml_dtypes"}
