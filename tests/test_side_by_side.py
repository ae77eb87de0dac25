"""A run that is slow to start is not refused for what another run of the same job has done meanwhile."""

import pytest
from support.commands import cli, finish, start
from support.data import colour, probe

import shardencode
from shardencode.ledger.state import Ledger


def overtake(monkeypatch, method, argument, other_run):
    """Let the other run go from start to end just after this one's first such look at the ledger."""
    original, codes = getattr(Ledger, method), []

    def look(ledger, asked):
        answer = original(ledger, asked)
        if asked == argument and not codes:
            codes.append(finish(start("run", *other_run)))
        return answer

    monkeypatch.setattr(Ledger, method, look)
    return codes


@pytest.mark.parametrize("sink", ["webdataset", "files"])
@pytest.mark.parametrize("look", [("read", "manifest"), ("entries", "receipts"), ("entries", "started")], ids=str)
@pytest.mark.parametrize("division", ["ranks", "ranges"])
def test_an_overtaken_run_goes_on(source, out, monkeypatch, division, look, sink):
    arguments = probe(source, out, output__type=sink)
    if division == "ranks":
        cli("prepare", *arguments)
        ours, theirs = ["--rank", "0/2"], ["--rank", "1/2"]
    else:
        ours, theirs = ["--end-shard", 1], ["--start-shard", 2]
    codes = overtake(monkeypatch, *look, [*arguments, *theirs])
    cli("run", *arguments, *ours)
    assert codes == [0]
    assert [sample["probe.colour"].tolist() for sample in shardencode.Dataset(out)] == [colour(n) for n in range(15)]
