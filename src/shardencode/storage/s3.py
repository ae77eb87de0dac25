"""A prefix in S3. Reads are by range and pinned to an ETag; writes stream as multipart uploads."""

import contextlib
import hashlib
import posixpath
import threading
from collections.abc import Collection, Iterator
from typing import Any

from shardencode.errors import Error, ShardFailed
from shardencode.media.buffers import ViewReader
from shardencode.storage.base import Entry, InputChanged, Store
from shardencode.storage.s3_client import Client, Refused

_MAX_PARTS = 10_000


class S3Store(Store):
    def __init__(self, root: str, client: Client) -> None:
        super().__init__(root)
        self._client = client
        self._bucket, _, prefix = root.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        prefix = f"{self._object(folder)['Key']}/" if folder else self._prefix
        query = {"Bucket": self._bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
        while True:
            page = self._client.call(f"list {self.url(folder)}", "list_objects_v2", **query)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    name = posixpath.join(folder, item["Key"][len(prefix) :])
                    yield Entry(name, item["Size"], item["ETag"].strip('"'), item["LastModified"].timestamp())
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def stat(self, name: str) -> Entry | None:
        with _unless(404):
            head = self._client.call(f"read {self.url(name)}", "head_object", **self._object(name))
            return Entry(name, head["ContentLength"], head["ETag"].strip('"'), head["LastModified"].timestamp())
        return None

    def read(self, name: str) -> bytes | None:
        with _unless(404):
            return self._client.retrying(
                f"read {self.url(name)}",
                lambda: self._client.request("get_object", **self._object(name))["Body"].read(),
            )
        return None

    def read_range(self, entry: Entry, start: int, end: int) -> bytes:
        pieces: list[bytes] = []
        offset = start

        def fetch() -> None:
            nonlocal offset
            span = {"Range": f"bytes={offset}-{end - 1}", "IfMatch": f'"{entry.version}"'}
            answer = self._client.request("get_object", **self._object(entry.name), **span)
            with contextlib.closing(answer["Body"]) as body:
                # Not every store honours If-Match.
                if answer["ETag"].strip('"') != entry.version or answer["ContentLength"] != end - offset:
                    raise InputChanged(self.url(entry.name))
                for piece in body.iter_chunks(1 << 20):
                    pieces.append(piece)
                    offset += len(piece)

        with _unless(404, 412, 416):
            while offset < end:
                self._client.retrying(f"read {self.url(entry.name)}", fetch, lambda: offset)
            return b"".join(pieces)
        raise InputChanged(self.url(entry.name))

    def delete(self, name: str) -> None:
        with _unless(404):
            self._client.call(f"delete {self.url(name)}", "delete_object", **self._object(self.inside(name)))

    def write_new(self, name: str, data: bytes) -> None:
        try:
            self._client.call(f"write {self.url(name)}", "put_object", **self._object(name), Body=data, IfNoneMatch="*")
        except Refused as refusal:
            if refusal.status != 412:  # This store does not know conditional writes.
                super().write_new(name, data)

    def abort_abandoned(self, names: Collection[str], *, idle: bool = False) -> int:
        keys, count = {self._prefix + name for name in names}, 0
        query = {"Bucket": self._bucket, "Prefix": self._prefix + posixpath.commonprefix([*names])}
        while True:
            page = self._client.call(f"list the uploads to {self.root}", "list_multipart_uploads", **query)
            for upload in page.get("Uploads", ()):
                if upload["Key"] in keys:
                    which = {"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                    with _unless(404):
                        self._client.call(f"abort an upload to {self.root}", "abort_multipart_upload", **which)
                    count += 1
            if not page.get("IsTruncated"):
                return count
            query |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def _parts(self, name: str) -> "_Upload":
        return _Upload(self._client, self._object(name), self.url(name))

    def _object(self, name: str) -> dict[str, str]:
        key = self._prefix + name
        return {"Bucket": self._bucket, "Key": posixpath.normpath(key) if "../" in key else key}


class _Upload:
    def __init__(self, client: Client, target: dict[str, str], url: str) -> None:
        self._client, self._target, self._url = client, target, url
        self._id: str | None = None
        self._etags: dict[int, str] = {}
        self._ended = False
        self._lock = threading.Lock()

    def put(self, index: int, offset: int, data: memoryview) -> None:
        if index >= _MAX_PARTS:
            raise ShardFailed(f"{self._url} needs more than S3's {_MAX_PARTS:,} parts. Raise output.part_mb.")
        with self._lock:
            if self._ended:
                raise ShardFailed(f"the upload to {self._url} was aborted. Run again to finish it.")
            if self._id is None:
                self._id = self._call("create_multipart_upload")["UploadId"]
        self._etags[index + 1] = self._send("upload_part", data, UploadId=self._id, PartNumber=index + 1)["ETag"]

    def commit(self, index: int, offset: int, data: memoryview) -> None:
        if self._id is None:
            self._send("put_object", data)
        else:
            self.put(index, offset, data)
            parts = [{"PartNumber": number, "ETag": etag} for number, etag in sorted(self._etags.items())]
            try:
                self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})
            except Refused:
                # The upload is gone if an earlier try worked and only its answer was lost.
                digests = b"".join(bytes.fromhex(etag.strip('"')) for _, etag in sorted(self._etags.items()))
                expected = f"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(parts)}"
                if self._call("head_object")["ETag"].strip('"') != expected:
                    raise
        self._ended = True

    def abort(self) -> None:
        # Under the lock, so that this waits for an upload that another thread is creating or aborting.
        with self._lock, contextlib.suppress(Error):  # `verify --repair` and the next attempt clear what stays.
            was_ended, self._ended = self._ended, True
            if not was_ended and self._id is not None:
                self._call("abort_multipart_upload", UploadId=self._id)

    def _send(self, operation: str, data: memoryview, **arguments: Any) -> Any:
        def attempt() -> Any:
            return self._client.request(operation, **self._target, **arguments, Body=ViewReader(data))

        return self._client.retrying(f"write {self._url}", attempt)

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._client.call(f"write {self._url}", operation, **self._target, **arguments)


@contextlib.contextmanager
def _unless(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.status not in statuses:
            raise
