import functools
import json

from support.commands import cli
from support.data import probe, write_shards

from shardencode.ledger.state import Ledger


def test_the_state_that_the_files_sink_writes_grows_with_its_files_and_no_faster(tmp_path, monkeypatch):
    def counting(ledger, path, state, original, **more):
        written[-1] += len(json.dumps(state))
        return original(ledger, path, state, **more)

    written = []
    for name in ("write", "write_new"):
        monkeypatch.setattr(Ledger, name, functools.partialmethod(counting, original=getattr(Ledger, name)))
    for each in (100, 400):
        written.append(0)
        cli("run", *probe(write_shards(tmp_path / f"in{each}", 1, each), f"out{each}", output__type="files"))
    assert 2 < written[1] / written[0] < 4.1
