import time

import pytest
from support.commands import cli, status
from support.data import flat_png, members, probe, write_tar

from shardencode.audit import status as status_module
from shardencode.ledger.heartbeats import write_heartbeat
from shardencode.ledger.state import Ledger
from shardencode.storage import Location


def test_status_counts_shards_samples_and_causes(source, out):
    assert status(*probe(source, out))["shards"]["pending"] == 3 and not out.exists()
    write_tar(
        source / "00001.tar", [*members("a", 1), ("b\tc.png", b"junk"), ("b\tc.txt", b""), ("d.png", flat_png(1))]
    )
    (source / "00002.tar").write_bytes(b"junk")
    write_tar(source / "00003.tar", members("a", 1))
    cli("run", *probe(source, out, "--end-shard", 2), code=1)
    report = status(out)
    assert report["shards"] == {"total": 4, "done": 2, "failed": 1, "stale": 0, "pending": 1, "missing": 0}
    reasons = {"undecodable image": 1, "missing caption": 1}
    counts = {"written": 6, "skipped": 2, "filtered": 0, "exact": True}
    assert report["samples"] == counts | {
        "skipped_by_reason": reasons,
        "filtered_by_name": {},
        "notes": {},
        "amounts": {},
    }
    assert "00002.tar is damaged" in report["failures"][0]["cause"]
    lines = [line.split("\t") for line in cli("status", out, "--skipped").out.splitlines()]
    assert [line[:2] for line in lines] == [["00001", "b\\tc"], ["00001", "d"]]
    write_tar(source / "00002.tar", members("a", 1))
    cli("run", *probe(source, out))
    assert status(out)["shards"]["done"] == 4 and not list(out.glob("_shardencode/failed/*"))


def test_status_names_slow_and_silent_ranks_and_the_time_left(source, out):
    cli("run", *probe(source, out, "--start-shard", 0))
    ledger = Ledger(Location(path=str(out)).store)
    for rank, (rate, age) in enumerate([(4.5, 0), (4.5, 0), (1, 0), (4.5, 600)]):
        beat = {"state": "running", "started": time.time(), "rate": rate, "done": 0, "shards": 1}
        write_heartbeat(ledger, "job9", rank, beat | {"host": f"n{rank}", "time": time.time() - age})
    report = status(out)
    assert [rank["state"] for rank in report["ranks"]] == ["running", "running", "slow", "silent"]
    assert report["rate"] == 10 and report["seconds_left"] == pytest.approx(1)
    assert "rank 2 on n2 slow" in cli("status", out).out


def test_status_reads_a_bounded_number_of_receipts_and_says_so(tmp_path, bucket, proxy, monkeypatch):
    for number in range(12):
        write_tar(tmp_path / f"in/{number}.tar", [*members("a", 1), ("b.png", b""), ("b.txt", b"")])
    cli("run", *probe(bucket.upload(tmp_path / "in"), f"{bucket.url}/out"))
    monkeypatch.setattr(status_module, "MOST_READ", 3)
    proxy.requests.clear()
    samples = status(f"{bucket.url}/out")["samples"]
    assert sum("/receipts/0" in request.path for request in proxy.requests) == 3
    assert (samples["written"], samples["skipped"], samples["exact"]) == (12, 12, False)
    assert "estimates" in cli("status", f"{bucket.url}/out").out
    assert "skipped 12: empty image" in cli("verify", f"{bucket.url}/out").out


def test_the_summary_and_status_show_the_splits(tmp_path, out):
    write_tar(tmp_path / "in/train.tar", members("a", 1) + members("b", 2))
    write_tar(tmp_path / "in/test.tar", members("a", 1))
    lines = "split    test: 1 sample in 1 of 1 shard\nsplit    train: 2 samples in 1 of 1 shard\n"
    assert lines in cli("run", *probe("in", out, run__workers=0)).out and lines in cli("status", out).out
    assert status(out)["splits"]["train"] == {"shards": 1, "done": 1, "written": 2}


def test_status_verify_and_export_go_by_the_stored_plan(source, out):
    cli("run", *probe(source, out, run__workers=0))
    write_tar(source / "00003.tar", members("a", 1))
    (source / "00000.tar").unlink()
    report = status(out)
    assert (report["shards"]["total"], report["shards"]["done"], report["input"]["gone"]) == (3, 3, 1)
    assert "3 of 3 shards sound" in cli("verify", out).out and "probe.colour" in cli("export", out, "arrays").out
