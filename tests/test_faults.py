import contextlib
import functools
import itertools
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
import torch
from support import servers
from support.cases import tar
from support.commands import cli, die_at_step, finish, is_gone, start, status, until
from support.data import data_files, members, probe, read_tar, receipts, write_shards, write_tar

from shardencode.cli import running
from shardencode.pipeline.runtime.device import Device

LARGE = {"encoders__probe__filler": 700_000, "output__part_mb": 5}  # 2.8 MB a sample, so uploads are multipart.


def is_shard(request, method, side):
    return request.method == method and f"/{side}/" in request.path and ".tar" in request.path


def test_passing_faults_leave_the_output_of_a_clean_run(source, out, bucket, proxy):
    cli("run", *probe(source, out, **LARGE))
    downloads = iter(["cut download", (503, "SlowDown"), "stall", "cut download", (500, "InternalError")])
    uploads = iter(["cut upload", (503, "SlowDown"), (503, "SlowDown"), "stall", "lose answer", (500, "InternalError")])
    completions = iter(["lose answer"])
    others = itertools.cycle([(503, "SlowDown"), None, None, None, None, None, None])

    def rule(request):
        if is_shard(request, "POST", "out") and "uploadId" in request.path:
            return next(completions, None)
        faults = downloads if is_shard(request, "GET", "in") else uploads if is_shard(request, "PUT", "out") else others
        return next(faults, None)

    proxy.rule = rule
    patience = {"input__timeout_seconds": 2, "output__timeout_seconds": 3}
    cli("run", *probe(bucket.upload(source), f"{bucket.url}/out", **LARGE, **patience))
    assert bucket.data_files() == data_files(out) and not bucket.open_uploads()
    assert not [*downloads, *uploads, *completions]


def test_a_download_resumes_from_its_offset(tmp_path, out, bucket, proxy):
    write_tar(tmp_path / "in/0.tar", [*members("a", 1), ("a.bin", os.urandom(3 << 20))])
    cuts = iter(["cut download"] * 2)
    proxy.rule = lambda request: next(cuts, None) if is_shard(request, "GET", "in") else None
    cli("run", *probe(bucket.upload(tmp_path / "in"), out, input__retries=0))
    starts = [int(r.headers["range"][6:].partition("-")[0]) for r in proxy.requests if is_shard(r, "GET", "in")]
    assert len(starts) == 3 and 0 == starts[0] < starts[1] < starts[2] and list(read_tar(out / "0.tar")) == ["a"]


def test_an_object_replaced_while_it_is_read_fails_and_is_read_anew(tmp_path, out, bucket, proxy):
    write_tar(tmp_path / "in/0.tar", [*members("old", 1), ("old.bin", bytes(9 << 20))])
    replacement = tar([*members("new", 2), ("new.bin", bytes(9 << 20))])

    def rule(request):
        if is_shard(request, "GET", "in") and not request.headers["range"].startswith("bytes=0-"):
            bucket.client.put_object(Bucket=bucket.name, Key="in/0.tar", Body=replacement)

    proxy.rule = rule
    arguments = probe(bucket.upload(tmp_path / "in"), out)
    assert "in/0.tar was replaced" in cli("run", *arguments, code=1).err and not data_files(out)
    cli("run", *arguments)
    assert list(read_tar(out / "0.tar")) == ["new"]


@pytest.mark.parametrize(
    ("method", "side", "fault", "message", "others_go_on"),
    [
        ("GET", "in", (403, "AccessDenied"), "access is denied", False),
        ("GET", "in", (403, "InvalidObjectState"), "archived (Glacier)", True),
        ("PUT", "out", (400, "ExpiredToken"), "token has expired", False),
        ("PUT", "out", (403, "SignatureDoesNotMatch"), "credentials were rejected", False),
        ("PUT", "out", (507, "XMinioStorageFull"), "storage is full", False),
        ("PUT", "out", (503, "SlowDown"), "503 SlowDown, 2 times in a row", True),
    ],
)
def test_each_refusal_has_its_message(source, bucket, proxy, method, side, fault, message, others_go_on):
    proxy.rule = lambda request: fault if is_shard(request, method, side) and "00000" in request.path else None
    arguments = probe(bucket.upload(source), f"{bucket.url}/out", output__retries=1, run__open_writers=1, **LARGE)
    log = cli("run", *arguments, code=1).err
    assert message in log and f"{side}/00000.tar" in log and "dummy-" not in log
    assert list(bucket.data_files()) == ["00001.tar", "00002.tar"] * others_go_on and not bucket.open_uploads()
    assert message in cli("status", f"{bucket.url}/out").out


def test_a_missing_bucket_and_a_dead_endpoint_are_named(source, bucket):
    assert "bucket does not exist" in cli("run", *probe(source, "s3://no-such-bucket/out"), code=1).err
    dead = probe(source, f"{bucket.url}/out", output__endpoint_url="http://127.0.0.1:9")
    assert "output.endpoint_url" in cli("run", *dead, code=1).err


def test_a_full_disk_stops_the_rank_and_leaves_no_part(source, out):
    out.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", out], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        assert "the disk is full" in cli("run", *probe(source, out, run__open_writers=1, **LARGE), code=1).err
        assert list(data_files(out)) == ["00000.tar"] and not list(out.glob("_shardencode/partial/*"))
    finally:
        subprocess.run(["umount", "--lazy", out], check=True)


def test_input_and_output_each_have_their_own_access(tmp_path, source, bucket, monkeypatch):
    (tmp_path / "keys").write_text("[writer]\naws_access_key_id = writer-key\naws_secret_access_key = writer-secret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    url = bucket.upload(source)
    for number in range(3):
        bucket.client.put_object_acl(Bucket=bucket.name, Key=f"in/0000{number}.tar", ACL="public-read")
    with servers.Proxy(bucket.endpoint) as reading, servers.Proxy(bucket.endpoint) as writing:
        reading.rule = lambda request: (403, "AccessDenied") if "list-type" in request.path else None
        access = {"input__endpoint_url": reading.url, "input__anonymous": True, "output__endpoint_url": writing.url}
        access |= {"output__profile": "writer", "output__requester_pays": True}
        cli("run", *probe(url + "/{00000..00002}.tar", f"{bucket.url}/out", **access))
    assert len(bucket.data_files()) == 3 and not any("authorization" in r.headers for r in reading.requests)
    assert all(
        "writer-key" in r.headers["authorization"] and r.headers["x-amz-request-payer"] for r in writing.requests
    )
    manifest = bucket.client.get_object(Bucket=bucket.name, Key="out/_shardencode/manifest.json")["Body"].read()
    assert b"writer-" not in manifest and b"dummy-" not in manifest


@pytest.mark.parametrize("scheme", ["memory", "s3a"])
def test_any_fsspec_url_works(source, out, bucket, scheme):
    import fsspec

    files, root = fsspec.filesystem(scheme, skip_instance_cache=True), f"{scheme}://{bucket.name}"
    files.put(str(source), f"{root}/in", recursive=True)
    cli("run", *probe(f"{root}/in", f"{root}/out"))
    cli("run", *probe(source, out))
    assert files.cat_file(f"{root}/out/00002.tar") == (out / "00002.tar").read_bytes()
    assert "3 of 3 shards sound" in cli("verify", f"{root}/out", "--deep").out


def test_a_web_server_is_an_input(source, out):
    from http.server import SimpleHTTPRequestHandler

    with servers.http_server(functools.partial(SimpleHTTPRequestHandler, directory=source)) as url:
        cli("run", *probe(url + "/{00000..00002}.tar", out))
    assert [receipt["written"] for receipt in receipts(out)] == [5, 5, 5]


@pytest.mark.parametrize(
    ("variable", "message"),
    [("BUG_AT", "KeyError: 'a bug in prepare'"), ("ENCODE_BUG_AT", "a bug in encode")],
)
def test_a_bug_stops_the_rank_and_is_no_bad_sample(source, out, monkeypatch, variable, message):
    monkeypatch.setenv(f"PROBE_{variable}", "000009")
    log = cli("run", *probe(source, out), code=1).err
    assert message in log and "000009" in log and list(data_files(out)) in ([], ["00000.tar"])
    assert status(out)["samples"]["skipped"] == 0 and message in cli("status", out).out


def test_out_of_memory_halves_the_batch(tmp_path, source, out, monkeypatch):
    cli("run", *probe(source, tmp_path / "clean"))
    monkeypatch.setenv("PROBE_FITS", "1")
    assert "goes on 1 samples at a time" in cli("run", *probe(source, out)).err
    assert data_files(out) == data_files(tmp_path / "clean")
    monkeypatch.setenv("PROBE_FITS", "0")
    assert "with a single sample" in cli("run", *probe(source, tmp_path / "none"), code=1).err


def test_a_batch_too_large_to_copy_to_the_device_is_halved(tmp_path, source, out, monkeypatch):
    def copy_in(device, tensor):
        if len(tensor) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return tensor

    cli("run", *probe(source, tmp_path / "clean"))
    monkeypatch.setattr(Device, "copy_in", copy_in)
    assert "goes on 1 samples at a time" in cli("run", *probe(source, out)).err
    assert data_files(out) == data_files(tmp_path / "clean")


@pytest.mark.parametrize("where", ["host_buffer", "copy_in", "wait"])
def test_a_fault_of_the_device_is_named_wherever_it_shows(source, out, monkeypatch, where):
    def fail(*_):
        raise RuntimeError("CUDA error: uncorrectable ECC error\nmore lines")

    replacement = ("copy_out", lambda _, tensors: (tensors, fail)) if where == "wait" else (where, fail)
    monkeypatch.setattr(Device, *replacement)
    assert "failed: CUDA error: uncorrectable" in cli("run", *probe(source, out), code=1).err and not receipts(out)


def test_a_value_that_overflows_its_stored_dtype_fails_the_shard(source, out, monkeypatch):
    monkeypatch.setenv("PROBE_SCALE", "6000")  # Finite in float32, and for colours up to 10 in float16.
    log = cli("run", *probe(source, out, encoders__probe__dtype="float16"), code=1).err
    assert "not finite for 000011" in log and "precision" in log and list(data_files(out)) == ["00000.tar", "00001.tar"]


def test_an_integer_that_does_not_fit_is_an_error(source, out):
    assert "180, which does not fit int8" in cli("run", *probe(source, out, encoders__probe__dtype="int8"), code=1).err
    assert not data_files(out)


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


def assert_only_whole_files(out, clean):
    present = data_files(out)
    assert all(clean[name] == data for name, data in present.items())
    assert all(file["name"] in present for receipt in receipts(out) for file in receipt["files"])


def test_a_kill_at_each_step_of_a_redo_never_leaves_old_data_done(tmp_path):
    source = write_shards(tmp_path / "in", shards=1, each=2)
    for step in itertools.count():
        out = tmp_path / f"out{step}"
        write_tar(source / "00000.tar", members("old", 1))
        cli("run", *probe(source, out, run__workers=0))
        write_tar(source / "00000.tar", members("new", 2))
        code = finish(start("run", *probe(source, out, run__workers=0), before=functools.partial(die_at_step, step)))
        assert not status(out)["shards"]["done"] or list(read_tar(out / "00000.tar")) == ["new"]
        cli("run", *probe(source, out, run__workers=0))
        assert list(read_tar(out / "00000.tar")) == ["new"] and len(receipts(out)) == 1
        if code == 0:
            break
    assert step > 20


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 4))))
def test_chaos_ends_with_the_tars_of_an_undisturbed_run(tmp_path, out, seed):
    chance, source = random.Random(seed), write_shards(tmp_path / "in", shards=7, each=9)
    cli("run", *probe(source, tmp_path / "clean", run__workers=0))
    clean, codes = data_files(tmp_path / "clean"), []
    cli("prepare", *probe(source, out))
    for is_last in (False, False, False, True):
        count, ranks = chance.randint(1, 4), []
        for rank in range(count):
            at_step = not is_last and (not codes or chance.random() < 0.5)
            before = functools.partial(die_at_step, chance.randrange(30)) if at_step else None
            arguments = probe(source, out, "--rank", f"{rank}/{count}", run__workers=chance.randrange(3))
            ranks.append((start("run", *arguments, before=before, env={"PROBE_SECONDS": "0.01"}), at_step))
        for process, at_step in ranks:
            if not is_last and not at_step:
                time.sleep(chance.uniform(0, 0.25))
                if process.is_alive():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        codes += [finish(process) for process, _ in ranks]
        assert_only_whole_files(out, clean)
    assert data_files(out) == clean and not any(codes[-count:]) and -signal.SIGKILL in codes
    cli("verify", out, "--deep")
