"""What `precision = "auto"` came to. A GPU is stood in for by the one function that asks about it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from support.commands import cli, status
from support.data import probe

from shardencode.encoders.contract import Facts
from shardencode.errors import UsageError
from shardencode.ledger.state import Ledger
from shardencode.planning.decisions import decide
from shardencode.storage import Location

KEY = "encoders.probe.precision"


def precision(out):
    return json.loads((out / "_shardencode/manifest.json").read_text())["recipe"][KEY]


def on_a_gpu(monkeypatch):
    monkeypatch.setattr(Facts, "precision_on", lambda facts, _, ask=Facts.precision_on: ask(facts, "cuda"))


def test_the_first_rank_decides_and_another_device_is_refused(source, out, monkeypatch):
    job = probe(source, out, run__workers=0)
    cli("prepare", *job)
    assert precision(out) == "auto"
    cli("run", *job, "--end-shard", 0)
    assert precision(out) == "fp32"
    assert '"fp32", and this run has "bf16"' in cli("prepare", *job, "--set", f"{KEY}=bf16", code=2).err
    on_a_gpu(monkeypatch)
    message = cli("run", *job, code=2).err
    assert f'{KEY} = "fp32", and this run has "tf32"' in message and status(out)["shards"]["done"] == 1
    assert "Encoded 2 shards" in cli("run", *job, *message.split()[-2:]).out


def test_a_try_that_stored_nothing_does_not_bind_the_next(source, out, monkeypatch):
    cli("run", *(job := probe(source, out, run__workers=0)))
    for receipt in out.glob("_shardencode/receipts/*"):
        receipt.unlink()
    on_a_gpu(monkeypatch)
    assert "Encoded 3 shards" in cli("run", *job).out and precision(out) == "tf32"


def test_of_64_ranks_at_once_only_those_of_one_precision_go_on(source, out):
    cli("prepare", *probe(source, out))
    ledger, barrier = Ledger(Location(path=str(out)).store), threading.Barrier(64)
    manifest = ledger.manifest()

    def start(wanted):
        barrier.wait(30)
        try:
            decide(ledger, manifest, "precision", {KEY: wanted})
        except UsageError:
            return None
        return wanted

    with ThreadPoolExecutor(64) as pool:
        went_on = list(filter(None, pool.map(start, ["fp32", "bf16"] * 32)))
    assert went_on == [ledger.manifest()["recipe"][KEY]] * 32
