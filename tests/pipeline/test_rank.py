import pytest
from support.commands import cli, finish, start, status
from support.data import data_files, probe, write_shards


@pytest.mark.parametrize(
    ("variable", "message"),
    [("BUG_AT", "KeyError: 'a bug in prepare'"), ("ENCODE_BUG_AT", "a bug in encode")],
)
def test_a_bug_stops_the_rank_and_is_no_bad_sample(source, out, monkeypatch, variable, message):
    monkeypatch.setenv(f"PROBE_{variable}", "000009")
    log = cli("run", *probe(source, out), code=1).err
    assert message in log and "000009" in log and list(data_files(out)) in ([], ["00000.tar"])
    assert status(out)["samples"]["skipped"] == 0 and message in cli("status", out).out


def test_five_failed_shards_in_a_row_stop_the_rank(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=40, each=1)
    for number in range(1, 6):
        (source / f"{number:05d}.tar").write_bytes(b"junk")
    assert "5 shards in a row" in cli("run", *probe(source, out), code=1).err
    assert status(out)["shards"]["failed"] == 5 and status(out)["shards"]["pending"] > 20


def test_a_rank_without_progress_exits_with_a_stack_dump(tmp_path, source, out):
    held = {"PROBE_HOLD_AT": "000006", "PROBE_GATE": str(tmp_path / "gate")}
    assert finish(start("run", *probe(source, out, run__stall_seconds=3), log=tmp_path / "log", env=held), 30) == 1
    log = (tmp_path / "log").read_text()
    assert "no progress" in log and "probe.py" in log and "no progress" in cli("status", out).out
