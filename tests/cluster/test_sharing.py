"""Ranks that take over from each other. test_slurm.py has the same on real daemons."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from support.commands import cli, finish, start, status, task_of_step, until
from support.data import colour, data_files, probe, receipts, write_shards

import shardencode
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.cluster import attempt, sharing
from shardencode.cluster.split import Split, working_order
from shardencode.ledger.plan import Range
from shardencode.pipeline.work import Place
from shardencode.planning.setup import set_up
from shardencode.shard import Shard


def works(tmp_path, out, shards, ranks):
    arguments = probe(write_shards(tmp_path / "in", shards=shards, each=1), out)
    setup = set_up(job_of(parse(["run", *map(str, arguments)])), Range())
    return [
        sharing.SharedWork(setup, Place("attempt", rank, ranks), Split(setup.selected, ranks)) for rank in range(ranks)
    ]


def begin(work, count):
    """That many of its own shards. All but the last have ended."""
    for at, shard in enumerate(work.shards[:count]):
        assert work.may_begin(shard)
        if at < count - 1:
            work.end(shard)


def test_an_idle_rank_takes_from_the_end_of_the_longest_part(tmp_path, out):
    idle, ahead, behind = works(tmp_path, out, 15, 3)
    for work, count in ((idle, 5), (ahead, 3), (behind, 1)):
        begin(work, count)
    taken = [shard.number for shard in iter(idle.take_unstarted, None)]
    assert taken[:2] == [14, 13] and sorted(taken[2:4]) == [9, 12] and sorted(taken[4:]) == [8, 11]
    assert not behind.may_begin(behind.shards[1]) and behind.take_unstarted() is None


def test_a_shard_is_repeated_once_and_no_rank_waits_long(tmp_path, out, monkeypatch):
    monkeypatch.setattr(sharing, "_OVERDUE_SECONDS", 3600)
    monkeypatch.setattr(sharing, "LONGEST_WAIT", 0.1)
    holder, second, third = works(tmp_path, out, 1, 3)
    begin(holder, 1)
    assert second.take_overdue(lambda: None).number == 0 and third.take_overdue(lambda: None) is None


def test_a_shard_that_is_not_overdue_is_left_to_its_rank(tmp_path, out, monkeypatch):
    monkeypatch.setattr(sharing, "_OVERDUE_SECONDS", 3600)
    holder, idle = works(tmp_path, out, 1, 2)
    begin(holder, 1)
    looks = iter([lambda: None, lambda: None, lambda: holder.end(holder.shards[0])])
    assert idle.take_overdue(lambda: next(looks)()) is None and not [*looks]


def as_rank(monkeypatch, rank, ranks):
    for name, value in task_of_step(rank, ranks).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("conditions", ["honoured", "refused", "ignored"])
def test_ranks_take_over_only_where_conditional_writes_work(source, bucket, proxy, monkeypatch, conditions):
    def rule(request):
        if conditions != "honoured" and request.headers.pop("if-none-match", None) and conditions == "refused":
            return 501, "NotImplemented"
        return None

    proxy.rule, arguments = rule, probe(source, f"{bucket.url}/out")
    as_rank(monkeypatch, 0, 3)
    assert ("keep to the even split" in cli("run", *arguments).err) == (conditions != "honoured")
    assert len(bucket.data_files()) == (3 if conditions == "honoured" else 1)
    for rank in (2, 1):
        as_rank(monkeypatch, rank, 3)
        cli("run", *arguments)
    cli("verify", f"{bucket.url}/out", "--deep")


def test_another_rank_lists_the_shards_if_rank_0_is_dead(source, out, monkeypatch):
    monkeypatch.setattr(attempt, "SILENT_SECONDS", 0.2)
    as_rank(monkeypatch, 1, 2)
    assert "this rank lists them" in cli("run", *probe(source, out)).err and len(data_files(out)) == 3


def test_a_rank_0_that_is_slow_to_list_is_waited_for(source, out, monkeypatch):
    monkeypatch.setattr(attempt, "SILENT_SECONDS", 1.5)
    leader = start("run", *probe(source, out), before=list_slowly, env=task_of_step(0, 2))
    until(lambda: list(out.glob("_shardencode/attempts/*.setting-up.json")))
    as_rank(monkeypatch, 1, 2)
    assert "this rank lists them" not in cli("run", *probe(source, out)).err and finish(leader) == 0


def list_slowly():
    attempt._SIGN_SECONDS = 0.1
    attempt.set_up = lambda *arguments, **more: time.sleep(3) or set_up(*arguments, **more)


def test_a_local_launch_outlives_a_killed_rank_and_names_it(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=6, each=6)
    held = {"PROBE_HOLD_AT": "000023", "PROBE_HOLD_RANK": "1", "PROBE_GATE": str(tmp_path / "gate")}
    launch = start("launch", *probe(source, out, "--device", "cpu,cpu"), log="log", env=held | {"PROBE_SECONDS": "0.3"})
    os.kill(int(until(lambda: Path("gate.waiting").exists() and Path("gate.waiting").read_text())), signal.SIGKILL)
    assert finish(launch) == 0 and "rank 1 on cpu died with SIGKILL" in Path("log").read_text()
    assert [sample["probe.colour"].tolist() for sample in shardencode.Dataset(out)] == [colour(n) for n in range(36)]
    assert Counter(receipt["rank"][-1] for receipt in receipts(out)) == {"0": 6}


def test_a_shard_that_crashes_its_rank_ends_two_and_is_recorded(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=6, each=1)
    arguments = probe(source, out, "--device", "cpu,cpu,cpu", run__workers=0)
    assert finish(start("launch", *arguments, log="log", env={"PROBE_DIE_AT": "000003"})) == 1
    assert Path("log").read_text().count("died with SIGKILL") == 2
    report = status(out)
    assert (report["shards"]["done"], report["shards"]["failed"]) == (5, 1)
    assert "shard 3 (00003) failed: rank" in report["failures"][0]["cause"]
    assert "Encoded 1 shard" in cli("run", *probe(source, out)).out


def test_a_part_begins_with_its_large_shards():
    sizes = [10, 11, 50, 9, 10, 30, 12, 900]
    shards = [Shard(name="", number=number, size=size, fingerprint="", part=None) for number, size in enumerate(sizes)]
    assert working_order(shards, 2) == [2, 0, 1, 3, 7, 5, 4, 6]


def test_taking_over_adds_few_requests_to_a_shard(tmp_path, bucket, proxy, monkeypatch):
    source, counts = write_shards(tmp_path / "in", shards=20, each=1), []
    for ranks in (1, 2):
        as_rank(monkeypatch, 0, ranks)
        proxy.requests.clear()
        assert "Encoded 20 shards" in cli("run", *probe(source, f"{bucket.url}/of{ranks}")).out
        counts.append(len(proxy.requests) / 20)
    # Three each for the tar, its index and its receipt, seven to mark and commit, and a share of the start.
    assert counts[0] <= 3 * 3 + 7 + 1 and counts[1] - counts[0] <= 4
