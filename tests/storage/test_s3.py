import itertools
import os

import pytest
from support import servers
from support.cases import tar
from support.commands import cli
from support.data import data_files, members, probe, read_tar, write_tar
from support.faults import LARGE, is_shard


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
    ranges = [[*map(int, r.headers["range"][6:].split("-"))] for r in proxy.requests if is_shard(r, "GET", "in")]
    starts = [start for start, end in ranges if end - start > 1 << 16]  # The short ones are for the receipt's glimpse.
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
