import json
import re
import time
from pathlib import Path

import pytest
from support.commands import cli, finish, start, status, until
from support.data import data_files, members, probe, write_shards, write_tar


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


@pytest.mark.parametrize("key", ["files", "written", "skipped", "fields", "input"])
def test_a_receipt_that_lacks_a_key_is_named_and_repaired(source, out, key):
    write_tar(source / "00000.tar", [*members("a", 1), ("b.png", b"junk"), ("b.txt", b"")])
    cli("run", *probe(source, out))
    path = min(out.glob("_shardencode/receipts/*"))
    path.write_text(json.dumps({name: value for name, value in json.loads(path.read_text()).items() if name != key}))
    for command in (["status", out, "--skipped"], ["export", out, "arrays"]):
        assert f"{path} is damaged: Object missing required field `{key}`" in cli(*command, code=1).err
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
