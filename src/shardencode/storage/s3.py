"""A prefix in S3. Reads are by range and pinned to an ETag; writes stream as multipart uploads.

A staged file is an upload that has all its parts, and is not completed.
"""

import builtins
import contextlib
import itertools
import logging
import posixpath
import threading
import uuid
from collections.abc import Collection, Iterator
from typing import Any

from shardencode.errors import Error, ShardFailed
from shardencode.media.buffers import ViewReader
from shardencode.storage.base import AccessDenied, Entry, InputChanged, Store, Unpublished, in_parallel
from shardencode.storage.pending import Staged
from shardencode.storage.s3_client import Client, Refused

log = logging.getLogger(__name__)

_MAX_PARTS = 10_000
_TOKEN = "upload"
_UNSUPPORTED = (400, 405, 501)


class S3Store(Store):
    """A prefix of a bucket."""

    def __init__(self, root: str, client: Client) -> None:
        super().__init__(root)
        self._client = client
        self._bucket, _, prefix = root.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._lists_folders = False  # Listing the uploads to a folder has been seen to work.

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
            span = {"Range": f"bytes={offset}-{end - 1}"} | ({"IfMatch": f'"{entry.version}"'} if entry.version else {})
            answer = self._client.request("get_object", **self._object(entry.name), **span)
            with contextlib.closing(answer["Body"]) as body:
                # Not every store honours If-Match.
                if entry.version not in ("", answer["ETag"].strip('"')) or answer["ContentLength"] != end - offset:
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

    def publish(self, staged: Staged) -> bool:
        name = self.inside(staged["file"]["name"])
        upload = self._object(name) | _completion(staged["handle"])
        try:
            _to_upload(self._client, self.url(name), "complete_multipart_upload", upload)
        except Refused as refusal:  # Stores differ in their answer while another process completes the same upload.
            if refusal.status != 404:
                log.warning("%s", refusal)
            return False
        return True

    def is_staged(self, staged: Staged) -> bool:
        name = staged["file"]["name"]
        upload = self._object(name) | {"UploadId": staged["handle"][0]}
        try:
            with _unless(404):
                return bool(self._client.call(f"read {self.url(name)}", "list_parts", **upload).get("Parts"))
        except AccessDenied:  # That is a permission of its own. Publishing will tell.
            return True
        return False

    def discard(self, unpublished: Unpublished) -> None:
        assert unpublished.name
        upload = self._object(unpublished.name) | {"UploadId": unpublished.handle[0]}
        with _unless(404):
            self._client.call(f"abort an upload to {self.root}", "abort_multipart_upload", **upload)

    def unpublished(self, names: Collection[str] | None = None) -> Iterator[Unpublished]:
        """AWS lists uploads by any prefix, but in a directory bucket only by a folder. MinIO wants a whole key."""
        if names is None:
            return self.all_unpublished(())
        wanted = set(names)
        start = posixpath.commonprefix([*wanted])
        found = self._uploads(start[: start.rfind("/") + 1]) or self._uploads_by_key(wanted)
        return (upload for upload in found if upload.name in wanted)

    def all_unpublished(self, likely: Collection[str]) -> Iterator[Unpublished]:
        return iter(self._uploads("") or self._uploads_by_key(likely))

    def assume_reachable(self) -> None:
        self._client.assume_reachable()

    def _uploads_by_key(self, names: Collection[str]) -> "builtins.list[Unpublished]":
        """For when a folder seems to have none, which is also how MinIO answers for one that has."""
        if self._lists_folders:
            return []
        found = in_parallel(lambda name: [each for each in self._uploads(name) if each.name == name], names)
        return [*itertools.chain.from_iterable(found)]

    def _uploads(self, start: str) -> "builtins.list[Unpublished]":
        """Those whose names start so. There are none if the store refuses such a prefix."""
        query, found = {"Bucket": self._bucket, "Prefix": self._prefix + start}, []
        with _unless(*_UNSUPPORTED):
            while True:
                page = self._client.call(f"list the uploads to {self.root}", "list_multipart_uploads", **query)
                for upload in page.get("Uploads", ()):
                    found.append(Unpublished(upload["Key"].removeprefix(self._prefix), [upload["UploadId"]]))
                if not page.get("IsTruncated"):
                    break
                # A directory bucket has only the first of these.
                query |= {key: page[f"Next{key}"] for key in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{key}")}
        # With no prefix at all, MinIO lists only what the node that answers has seen.
        self._lists_folders |= bool(found) and query["Prefix"].endswith("/")
        return found

    def _create_exclusively(self, name: str, data: bytes, durable: bool) -> bool | None:
        try:
            self._client.call(f"write {self.url(name)}", "put_object", **self._object(name), Body=data, IfNoneMatch="*")
        except Refused as refusal:
            if refusal.status not in (412, *_UNSUPPORTED):
                raise
            return False if refusal.status == 412 else None
        return True

    def _parts(self, name: str) -> "_Upload":
        return _Upload(self._client, self._object(name), self.url(name))

    def _object(self, name: str) -> dict[str, str]:
        key = self._prefix + name
        return {"Bucket": self._bucket, "Key": posixpath.normpath(key) if "../" in key else key}


class _Upload:
    """One file's multipart upload."""

    def __init__(self, client: Client, target: dict[str, str], url: str) -> None:
        self._client, self._target, self._url = client, target, url
        self._id: str | None = None
        self._token = uuid.uuid4().hex  # In the object's metadata, because an ETag need not tell what it was made of.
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
                self._id = self._call("create_multipart_upload", Metadata={_TOKEN: self._token})["UploadId"]
        self._etags[index + 1] = self._send("upload_part", data, UploadId=self._id, PartNumber=index + 1)["ETag"]

    def commit(self, index: int, offset: int, data: memoryview) -> None:
        if self._id is None:
            self._send("put_object", data)
        else:
            handle = self.stage(index, offset, data)
            try:
                self._call("complete_multipart_upload", **_completion(handle))
            except Refused:
                # The upload is gone if an earlier try worked and only its answer was lost.
                if not self._is_complete():
                    raise
        self._ended = True

    def stage(self, index: int, offset: int, data: memoryview) -> list[str]:
        self.put(index, offset, data)
        assert self._id
        return [self._id, *(etag for _, etag in sorted(self._etags.items()))]

    def abort(self) -> None:
        # Under the lock, so that this waits for an upload that another thread is creating or aborting.
        with self._lock, contextlib.suppress(Error):  # `verify --repair` and the next attempt clear what stays.
            was_ended, self._ended = self._ended, True
            if not was_ended and self._id is not None:
                self._call("abort_multipart_upload", UploadId=self._id)

    def _is_complete(self) -> bool:
        with _unless(404):
            metadata = self._call("head_object").get("Metadata", {})
            return self._token in metadata.values()
        return False

    def _send(self, operation: str, data: memoryview, **arguments: Any) -> Any:
        return _to_upload(self._client, self._url, operation, self._target | arguments, data)

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._client.call(f"write {self._url}", operation, **self._target, **arguments)


def _to_upload(
    client: Client, url: str, operation: str, arguments: dict[str, Any], data: memoryview | None = None
) -> Any:
    """Some stores answer 500 for an upload that another rank has ended, so a try after failures first asks for it."""
    tries = itertools.count()

    def attempt() -> Any:
        if next(tries) > 1 and "UploadId" in arguments:
            with contextlib.suppress(AccessDenied):
                client.call(
                    f"write {url}", "list_parts", **{key: arguments[key] for key in ("Bucket", "Key", "UploadId")}
                )
        return client.request(operation, **arguments, **({} if data is None else {"Body": ViewReader(data)}))

    return client.retrying(f"write {url}", attempt)


def _completion(handle: list[str]) -> dict[str, Any]:
    parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(handle[1:], 1)]
    return {"UploadId": handle[0], "MultipartUpload": {"Parts": parts}}


@contextlib.contextmanager
def _unless(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.status not in statuses:
            raise
