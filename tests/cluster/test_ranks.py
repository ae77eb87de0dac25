import errno
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import cli
from support.data import data_files, probe, receipts, write_shards
from support.tasks import as_task

from shardencode.cluster.split import even_part
from shardencode.ledger.plan import Range
from shardencode.options import RunOptions
from shardencode.pipeline.runtime import device


@settings(derandomize=True, database=None, max_examples=300)
@given(st.sets(st.integers(0, 300)), st.integers(0, 300), st.integers(0, 300), st.integers(1, 100))
def test_the_split_is_whole_contiguous_and_even(pending, start, length, ranks):
    chosen = [number for number in sorted(pending) if number in Range(start, start + length)]
    parts = [even_part(chosen, rank, ranks) for rank in range(ranks)]
    assert [number for part in parts for number in part] == sorted(pending & set(range(start, start + length + 1)))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_without_hard_links_late_ranks_split_the_list_that_rank_0_published(tmp_path, out, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    source = write_shards(tmp_path / "in", shards=7, each=1)
    cli("run", *probe(source, out, "--start-shard", 1, "--end-shard", 2))
    for rank in (0, 2, 1):
        as_task(monkeypatch, rank, 3)
        cli("run", *probe(source, out, "--slurm"))
    ranks = {r["number"]: r["rank"][-1] for r in receipts(out) if r["rank"].startswith("job1")}
    assert ranks == {0: "0", 3: "0", 4: "1", 5: "1", 6: "2"}


def test_other_ranks_hear_why_rank_0_did_not_start(source, out, monkeypatch):
    as_task(monkeypatch, 1, 2)
    assert "rank 0 did not publish" in cli("run", *probe(source, out, run__start_seconds=1), code=1).err
    for rank in (0, 1):
        as_task(monkeypatch, rank, 2)
        assert "no .tar file" in cli("run", *probe("nowhere", out), code=2).err


def test_requeues_without_progress_end(source, out, monkeypatch):
    (source / "00000.tar").write_bytes(b"junk")
    logs = []
    for restart in range(5):
        as_task(monkeypatch, 0, 1, RESTART_COUNT=restart)
        logs.append(cli("run", *probe(source, out), code=1).err)
    assert ["requeued 3 times" in log for log in logs] == [False, False, False, False, True]


def test_a_shell_on_one_task_of_many_does_all_the_work(source, out, monkeypatch):
    as_task(monkeypatch, 0, 8, PTY_PORT=1)
    cli("run", *probe(source, out))
    assert len(data_files(out)) == 3


@pytest.mark.parametrize(("visible", "local_rank", "expected"), [(1, 5, "cuda:0"), (8, 5, "cuda:5")])
def test_a_rank_takes_its_own_gpu(monkeypatch, visible, local_rank, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    assert str(device.find_device(RunOptions().device, local_rank)) == expected
