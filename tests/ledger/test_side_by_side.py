"""Two runs on one output. Neither is refused for what the other has done meanwhile, or harms it."""

import os
import signal
from pathlib import Path

import pytest
from support.commands import cli, finish, start, until
from support.data import colour, data_files, probe
from support.outside import Outside

import shardencode
from shardencode import sinks
from shardencode.ledger.state import Ledger


def overtake(monkeypatch, method, argument, other_run):
    """Let the other run go from start to end just after this one's first such look at the ledger."""
    original, codes = getattr(Ledger, method), []

    def look(ledger, asked, *more):
        answer = original(ledger, asked, *more)
        if asked == argument and not codes:
            codes.append(finish(start("run", *other_run)))
        return answer

    monkeypatch.setattr(Ledger, method, look)
    return codes


@pytest.mark.parametrize("sink", ["webdataset", "files"])
@pytest.mark.parametrize("look", [("read", "manifest"), ("entries", "receipts"), ("entries", "failed")], ids=str)
@pytest.mark.parametrize("division", ["ranks", "ranges"])
def test_an_overtaken_run_goes_on(source, out, monkeypatch, division, look, sink):
    arguments = probe(source, out, output__type=sink, run__workers=0)
    if division == "ranks":
        cli("prepare", *arguments)
        ours, theirs = ["--rank", "0/2"], ["--rank", "1/2"]
    else:
        ours, theirs = ["--end-shard", 1], ["--start-shard", 2]
    codes = overtake(monkeypatch, *look, [*arguments, *theirs])
    cli("run", *arguments, *ours)
    assert codes == [0]
    assert [sample["probe.colour"].tolist() for sample in shardencode.Dataset(out)] == [colour(n) for n in range(15)]


@pytest.mark.parametrize("ending", ["is stopped", "goes on"])
@pytest.mark.parametrize("sink", sinks.TYPES)
def test_the_run_that_loses_a_shard_leaves_the_winners_files(source, out, sink, ending):
    arguments, outside = probe(source, out, output__type=sink, run__workers=0), Outside(str(out))
    held = {"PROBE_HOLD_AT": "000004", "PROBE_GATE": "gate", "PROBE_SIGNS": "1"}
    second = start("run", *arguments, env=held)
    until(Path("gate.waiting").exists)
    cli("run", *arguments)
    winners = data_files(out)
    if ending == "is stopped":
        os.kill(second.pid, signal.SIGINT)
    else:
        Path("gate").touch()
    assert finish(second) == (ending == "is stopped")
    assert data_files(out) == winners and len(outside.true_receipts()) == 3 and not outside.temporary_files()
