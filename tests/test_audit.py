import functools
import html
import json
import os
import re
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import pytest
from support.cases import tar
from support.commands import cli, finish, start, status, until
from support.data import GOLDEN_MODELS, MODELS, data_files, flat_png, members, probe, receipts, write_shards, write_tar

from benchmarks import plain
from shardencode.audit import status as status_module
from shardencode.audit.report import charts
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
    assert report["samples"] == {"written": 6, "skipped": 2, "exact": True, "skipped_by_reason": reasons, "notes": {}}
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


def test_verify_finds_damage_and_repair_redoes_only_that(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=6)
    cli("run", *probe(source, out))
    clean = data_files(out)
    (out / "00001.tar").unlink()
    (out / "00002.tar").write_bytes(clean["00002.tar"][:-10240])
    flipped = bytearray(clean["00004.tar"])
    flipped[645] ^= 1
    (out / "00004.tar").write_bytes(flipped)
    assert re.findall(r"shard (\d) is damaged", cli("verify", out, code=1).out) == ["1", "2"]
    assert re.findall(r"shard (\d) is damaged", cli("verify", out, "--deep", code=1).out) == ["1", "2", "4"]
    assert status(out)["shards"]["done"] == 6
    cli("verify", out, "--deep", "--repair", code=1)
    assert "Encoded 3 shards" in cli("run", *probe(source, out)).out and data_files(out) == clean
    cli("verify", out, "--deep")

    next(out.glob("_shardencode/receipts/00003*")).write_text("{")
    assert "its receipt" in cli("verify", out, "--repair", code=1).out
    assert "Encoded 1 shard" in cli("run", *probe(source, out)).out


def test_an_old_output_is_adopted_and_completed(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=6, each=4)
    old = [source / f"0000{number}.tar" for number in (0, 1, 3, 4)]
    plain.encode_shards(old, out, plain.real_models(GOLDEN_MODELS, "cpu"), 4, resolution=32)
    # The script drops an undecodable image, closes a short tar after an exception, and is cut off by a kill.
    kept = [member for number in range(4) for member in members(f"{number:06d}", number)]
    write_tar(source / "00000.tar", [*kept, ("bad.jpg", b"junk"), ("bad.txt", b"x")])
    with tarfile.open(out / "00003.tar") as archive:
        short = [(member.name, archive.extractfile(member).read()) for member in archive][:8]
    (out / "00003.tar").write_bytes(tar(short))
    (out / "00004.tar").write_bytes((out / "00004.tar").read_bytes()[:20000])
    before = data_files(out)
    job = ["coyo", "--input", source, "--output", out, *MODELS]
    job += ["--set", "encoders.f16.resolution=32", "--set", "encoders.f8.resolution=32"]

    cli("run", *job, code=2)
    adoption = cli("verify", *job, "--adopt", code=1).out
    assert "Adopted 2 tars" in adoption and "00003.tar is short: it has 2 of its input's 4" in adoption
    assert [(r["adopted"], r["written"], len(r["skipped"])) for r in receipts(out)] == [(True, 4, 1), (True, 4, 0)]
    assert "00003.tar" in cli("run", *job, code=2).err and data_files(out) == before
    cli("verify", out, "--repair", code=1)
    assert "Encoded 4 shards" in cli("run", *job).out
    assert "24 samples written, 1 skipped" in cli("verify", out, "--deep").out
    assert all(data_files(out)[name] == before[name] for name in ("00000.tar", "00001.tar"))
    cli("report", out)


def test_tars_of_another_resolution_are_not_adopted(source, out):
    plain.encode_shards([source / "00000.tar"], out, plain.real_models(GOLDEN_MODELS, "cpu"), 4, resolution=32)
    assert "makes [256]" in cli("verify", "coyo", "--input", source, "--output", out, *MODELS, "--adopt", code=2).err


def test_the_report_renders_and_captions_stay_text(tmp_path, source, out):
    attack = "<img src=x onerror=alert(1)><b id=injected>"
    write_tar(source / "00000.tar", [("<i id=injected>.png", flat_png(1)), ("<i id=injected>.txt", attack.encode())])
    (source / "<u id=injected>.tar").write_bytes(b"junk")
    cli("run", "coyo", "--input", source, "--output", out, "--resolution", 32, *MODELS, code=1)
    page = cli("report", out).out.strip()
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    quiet = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    quiet += [
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    quiet += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [browser, *quiet, "--dump-dom", f"file://{page}"], capture_output=True, text=True, timeout=120
    ).stdout
    assert html.escape(attack) in dom and 'id="injected"' not in dom
    assert dom.count('src="data:image/jpeg') == dom.count("<img") >= 3
    for words in ("3 of 4", "1 failed", "Throughput by rank", "Where the time went", "of 512 codes", plain.CLIP):
        assert words in dom


def test_one_failure_shows_among_75000_shards():
    drawn = charts.shard_map({number: "failed" if number == 51_234 else "done" for number in range(75_000)})
    ((first, last),) = re.findall(r'class="failed" title="shards (\d+) to (\d+)', drawn)
    assert int(first) <= 51_234 <= int(last) and len(drawn) < 200_000


@pytest.mark.parametrize("key", ["files", "written", "skipped", "fields", "input"])
def test_a_receipt_that_lacks_a_key_is_named_and_repaired(source, out, key):
    write_tar(source / "00000.tar", [*members("a", 1), ("b.png", b"junk"), ("b.txt", b"")])
    cli("run", *probe(source, out))
    path = min(out.glob("_shardencode/receipts/*"))
    path.write_text(json.dumps({name: value for name, value in json.loads(path.read_text()).items() if name != key}))
    for command in (["status", out, "--skipped"], ["export", out, "arrays"]):
        assert f"{path} is damaged: it lacks the key {key}" in cli(*command, code=1).err
    assert status(out)["shards"]["done"] == 3 and cli("report", out).out
    assert "shard 0 is damaged" in cli("verify", out, "--repair", code=1).out
    assert "Encoded 1 shard" in cli("run", *probe(source, out)).out
    cli("verify", out, "--deep")


def set_the_clock_back():
    time.time = lambda real=time.time: real() - 3600


def test_repair_leaves_the_upload_of_a_live_rank_whose_clock_differs(source, bucket):
    arguments = probe(source, f"{bucket.url}/out", encoders__probe__filler=700_000, output__part_mb=5)
    held = {"PROBE_HOLD_AT": "000004", "PROBE_GATE": "gate"}
    rank = start("run", *arguments, "--start-shard", 0, before=set_the_clock_back, env=held)
    until(bucket.open_uploads)
    assert "ranks are at work" in cli("verify", f"{bucket.url}/out", "--repair", code=1).err and bucket.open_uploads()
    Path("gate").touch()
    assert finish(rank) == 0 and list(bucket.data_files()) == ["00000.tar"]


_TEXT_ONLY = """
import numpy, shardencode

class Letters(shardencode.Encoder):
    outputs = ("count",)

    def prepare(self, sample):
        if sample.text == "rejected":
            raise shardencode.BadSample("not wanted")
        return numpy.array(len(sample.text))

    def encode(self, batch):
        return batch
"""


def test_adoption_asks_a_users_own_encoder_which_samples_may_be_absent(tmp_path, out):
    def write_input(*captions):
        for shard, texts in enumerate(captions):
            write_tar(tmp_path / f"in/{shard}.tar", [(f"{at}.txt", text) for at, text in enumerate(texts)])

    Path("letters.py").write_text(_TEXT_ONLY)
    arguments = probe("in", out, encoders__probe__type="letters.py:Letters")
    write_input([b"a"], [b"a"])
    cli("run", *arguments)
    shutil.rmtree(out / "_shardencode")
    write_input([b"a", b"rejected"], [b"a", b"lost"])
    adoption = cli("verify", *arguments, "--adopt", code=1).out
    assert "Adopted 1 tar" in adoption and "1.tar is short: it has 1 of its input's 2" in adoption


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
