import os
import signal
import time

import psutil
import pytest
from support.commands import cli, finish, is_gone, start, until
from support.data import data_files, probe
from support.faults import LARGE, is_shard

from shardencode.cli import running


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_whole_files_no_worker_and_a_run_that_resumes(tmp_path, source, out, bucket, number):
    arguments = probe(source, f"{bucket.url}/out", **LARGE)
    process = start("run", *arguments, env={"PROBE_HOLD_AT": "000009", "PROBE_GATE": str(tmp_path / "gate")})
    until(lambda: [upload["Key"] for upload in bucket.open_uploads()] == ["out/00001.tar"] and bucket.data_files())
    workers = psutil.Process(process.pid).children()
    os.kill(process.pid, number)
    assert workers and finish(process, 10) == (-9 if number == signal.SIGKILL else 1)
    until(lambda: all(is_gone(worker.pid) for worker in workers), 5)
    assert list(bucket.data_files()) == ["00000.tar"]
    if number == signal.SIGKILL:
        assert "silent" in cli("status", f"{bucket.url}/out").out
        assert "aborted 1 abandoned upload" in cli("verify", f"{bucket.url}/out", "--repair", code=1).out
    assert not bucket.open_uploads()
    cli("run", *arguments)
    cli("run", *probe(source, out, **LARGE))
    assert bucket.data_files() == data_files(out)


def be_stopped_while_making_a_class():
    class Stopper:
        def __set_name__(self, *_):
            signal.raise_signal(signal.SIGTERM)

    running.job_of = lambda _: type("Imported", (), {"attribute": Stopper()})


def test_a_signal_during_an_import_gives_no_traceback(tmp_path, source, out):
    assert finish(start("run", *probe(source, out), log="log", before=be_stopped_while_making_a_class)) == 1
    assert (tmp_path / "log").read_text().startswith("error: stopped by SIGTERM")


def test_sigterm_aborts_an_upload_whose_id_is_still_on_its_way(source, bucket, proxy):
    proxy.rule = lambda request: time.sleep(3) if request.path.endswith("?uploads") else None
    process = start("run", *probe(source, f"{bucket.url}/out", "--start-shard", 0, **LARGE))
    until(lambda: any(request.path.endswith("?uploads") for request in proxy.requests))
    process.terminate()
    assert finish(process, 12) == 1
    assert any(is_shard(request, "DELETE", "out") for request in proxy.requests) and not bucket.open_uploads()


def test_sigterm_ends_a_rank_whose_storage_hangs(source, bucket, proxy):
    proxy.rule = lambda request: "stall" if is_shard(request, "PUT", "out") else None
    process = start("run", *probe(source, f"{bucket.url}/out", **LARGE))
    until(lambda: any(is_shard(request, "PUT", "out") for request in proxy.requests))
    process.terminate()
    assert finish(process, 12) == 1 and not bucket.open_uploads()
