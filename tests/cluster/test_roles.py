"""Ranks that something other than a plain Slurm step has started."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import cli, status
from support.data import data_files, probe, receipts, write_shards
from support.tasks import as_task

from shardencode.cluster.roles import find_role
from shardencode.cluster.srun import _exporting_ours
from shardencode.ledger.plan import Range
from shardencode.pipeline.runtime.cpus import usable_cpus


def as_element(monkeypatch, element, first, last, count, step=1):
    array = {"ID": element, "MIN": first, "MAX": last, "COUNT": count, "STEP": step}
    more = {f"ARRAY_TASK_{name}": value for name, value in array.items()}
    as_task(monkeypatch, 0, 1, job=100 + element, ARRAY_JOB_ID=100, **more)


@pytest.mark.parametrize(("array", "place"), [((4, 2, 6, 3, 2), (1, 3)), ((9, 1, 9, 3, 1), (8, 9))])
def test_an_elements_rank_follows_from_its_id(monkeypatch, array, place):
    as_element(monkeypatch, *array)
    role = find_role(Range())
    assert (role.place.rank, role.place.ranks) == place


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_an_element_with_an_output_of_its_own_does_all_of_it(source, out, monkeypatch, scheme):
    as_element(monkeypatch, 7, 0, 7, 8)  # Its part of three shards is empty.
    cli("run", *probe(source, f"{scheme}{out}", run__workers=0))
    assert len(data_files(out)) == 3


def test_a_late_element_finds_its_part_done(source, out, monkeypatch):
    for element, words in ((1, "Encoded 3 shards"), (0, "Nothing to encode")):
        as_element(monkeypatch, element, 0, 1, 2)
        assert words in cli("run", *probe(source, out, run__workers=0)).out


def test_the_pods_of_an_indexed_job_are_ranks(source, out, monkeypatch):
    cli("prepare", *probe(source, out))
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "1")
    assert "Set JOB_COMPLETIONS" in cli("run", *probe(source, out), code=2).err
    monkeypatch.setenv("JOB_COMPLETIONS", "2")
    cli("run", *probe(source, out, run__workers=0))
    assert list(data_files(out)) == ["00002.tar"]


def test_the_processes_of_torchrun_are_ranks(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=6, each=4)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "shardencode", "run", *map(str, probe(source, out, run__workers=0))]
    gated = os.environ | {"PROBE_SECONDS": "0.2"}
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200, env=gated).stdout
    counts = dict(re.findall(r"Rank (\d): Encoded (\d) shard", shown))
    assert counts.keys() == {"0", "1"} and sum(map(int, counts.values())) == 6 == status(out)["shards"]["done"]
    assert len({receipt["rank"].rpartition(".")[0] for receipt in receipts(out)}) == 1


@pytest.mark.parametrize(("nodes", "in_step", "part"), [("3", False, (2, 3)), ("1", True, (1, 4))])
def test_each_node_of_torchrun_has_a_part_and_each_process_a_gpu(monkeypatch, nodes, in_step, part):
    given = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8", "GROUP_WORLD_SIZE": nodes}
    for name, value in (given | {"GROUP_RANK": str(int(nodes) - 1)}).items():
        monkeypatch.setenv(name, value)
    if in_step:
        as_task(monkeypatch, 1, 4)
    role = find_role(Range())
    assert (role.part, role.place.local_rank) == (part, 5)


def test_an_export_list_of_sruns_own_keeps_our_variables():
    assert _exporting_ours("--export=NONE") == "--export=SHARDENCODE_STEP,SHARDENCODE_CONCLUDE"
    assert _exporting_ours("--export=A,B=1") == "--export=A,B=1,SHARDENCODE_STEP,SHARDENCODE_CONCLUDE"


@pytest.mark.parametrize(
    ("line", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/pod", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
    ],
)
def test_a_cgroups_quota_bounds_the_cpus(tmp_path, monkeypatch, line, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    for name, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert usable_cpus(tmp_path) == cpus
