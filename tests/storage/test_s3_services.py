"""Against a loopback server that answers as the documentation of AWS or MinIO says."""

import base64
import hashlib
import urllib.parse

import pytest
from support.commands import cli
from support.data import data_files, probe
from support.faults import LARGE, is_shard

from shardencode.errors import Error
from shardencode.options import build
from shardencode.storage import Location, retry

TWO_PARTS = bytes(9 << 20)


@pytest.fixture
def store(bucket, proxy, monkeypatch):
    monkeypatch.setattr(retry.random, "uniform", lambda *_: 0)
    return build(Location, {"path": f"{bucket.url}/out"}, "output").store


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.path


@pytest.mark.parametrize(
    "code", ["ThrottlingException", "Throttling", "RequestLimitExceeded", "KMS.ThrottlingException"]
)
def test_throttling_with_status_400_is_retried(store, proxy, code):
    proxy.rule = lambda request: (400, code) if len(proxy.requests) % 3 else None
    assert store.write_new("a", b"data") and store.read("a") == b"data" and len(proxy.requests) == 6
    assert store.is_exclusive("a")


@pytest.mark.parametrize("code", ["InvalidRequest", "MissingContentMD5"])
def test_a_bucket_with_object_lock_gets_its_checksums(source, out, bucket, proxy, code):
    proxy.rule = lambda r: (400, code) if r.method == "PUT" and "content-md5" not in r.headers else None
    for output in (out, f"{bucket.url}/out"):
        cli("run", *probe(source / "00000.tar", output, **LARGE))
    assert bucket.data_files() == data_files(out) and not bucket.open_uploads()
    refused, *others = (request for request in proxy.requests if request.method == "PUT")
    assert "content-md5" not in refused.headers and any(is_shard(request, "PUT", "out") for request in others)
    assert all(base64.b64decode(r.headers["content-md5"]) == hashlib.md5(r.body).digest() for r in others)


@pytest.mark.parametrize("etag", ["0x8DC-not-hex", "f" * 32])
def test_a_lost_answer_is_recovered_from_whatever_the_etags_are(store, bucket, proxy, etag):
    """With KMS an ETag is no MD5, and on some stores it is not hexadecimal."""
    proxy.etag, faults = etag, iter(["lose answer", (404, "NoSuchUpload")])
    proxy.rule = lambda request: next(faults) if is_completion(request) else None
    store.write("a", TWO_PARTS)
    assert bucket.data_files() == {"a": TWO_PARTS} and not [*faults]


@pytest.mark.parametrize("before", [None, b"older"])
def test_an_invalid_part_is_reported_as_that(store, bucket, proxy, before):
    if before:
        store.write("a", before)
    proxy.rule = lambda request: (400, "InvalidPart") if is_completion(request) else None
    with pytest.raises(Error, match="400 InvalidPart"):
        store.write("a", TWO_PARTS)
    assert store.read("a") == before and not bucket.open_uploads()


def test_a_kms_key_that_cannot_be_used_is_named(store, proxy):
    proxy.rule = lambda request: (400, "KMS.DisabledException")
    with pytest.raises(Error, match="kms:GenerateDataKey"):
        store.write("a", b"data")


def list_as(service, bucket, proxy):
    def rule(request):
        query = urllib.parse.parse_qs(request.path.partition("?")[2], keep_blank_values=True)
        if request.method != "GET" or "uploads" not in query:
            return None
        prefix = query["prefix"][0]
        if service == "directory bucket":
            return None if prefix.endswith("/") else (400, "InvalidArgument")
        is_whole_key = any(upload["Key"] == prefix for upload in bucket.open_uploads())
        return b"<ListMultipartUploadsResult/>" if service == "MinIO" and not is_whole_key else None

    proxy.rule = rule


@pytest.mark.parametrize("service", ["AWS", "MinIO", "directory bucket"])
def test_abandoned_uploads_are_found(store, bucket, proxy, service):
    for name in ("00001.a.npy", "00001.b.npy", "00001.b.npy", "00002.a.npy", "sub/00001.npy"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=f"out/{name}")
    list_as(service, bucket, proxy)
    found = store.unpublished(["00001.a.npy", "00001.b.npy", "00001.c.npy"])
    assert sorted(upload.name for upload in found) == ["00001.a.npy", "00001.b.npy", "00001.b.npy"]
    assert [upload.name for upload in store.unpublished(["sub/00001.npy"])] == ["sub/00001.npy"]
    assert not [*store.unpublished(["other/none"])]


@pytest.mark.parametrize("service", ["MinIO", "directory bucket"])
def test_a_repair_aborts_abandoned_uploads(source, bucket, proxy, service):
    cli("run", *probe(source / "00000.tar", f"{bucket.url}/out"))
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key="out/00000.tar")
    list_as(service, bucket, proxy)
    cli("verify", f"{bucket.url}/out", "--repair")
    assert not bucket.open_uploads()
