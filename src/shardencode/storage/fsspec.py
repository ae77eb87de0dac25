"""Any other URL that fsspec knows. Writes go through a local temporary file, because fsspec commits partial ones."""

import contextlib
import posixpath
import tempfile
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from shardencode.errors import Error, UsageError
from shardencode.storage.base import AccessDenied, Entry, InputChanged, Store, partial_name
from shardencode.storage.local import explained
from shardencode.storage.pending import Staged
from shardencode.storage.retry import Backoff

T = TypeVar("T")

_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "last_modified", "created")


class FsspecStore(Store):
    """Any URL that fsspec knows."""

    def __init__(self, root: str, retries: int) -> None:
        super().__init__(root)
        self._retries = retries
        self.can_list = not root.startswith(("http://", "https://"))
        try:
            self._files, path = fsspec.core.url_to_fs(root, use_listings_cache=False)
        except (ImportError, ValueError, OSError) as error:
            raise UsageError(f"cannot open {root}: {error}. Check the URL, and install its fsspec driver.") from None
        self._base = f"{path.rstrip('/')}/" if path else ""

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        path = self._path(folder).rstrip("/")
        depth = None if recursive else 1
        found = self._try("list", folder, lambda: self._files.find(path, maxdepth=depth, detail=True))
        for name, info in (found or {}).items():
            if name != path:
                yield _entry(posixpath.join(folder, name.lstrip("/")[len(path.lstrip("/")) :].lstrip("/")), info)

    def stat(self, name: str) -> Entry | None:
        path = self._path(name)
        info = self._try("read", name, lambda: self._files.info(path))
        if not info or info["type"] == "directory" or (info["size"] is None and "html" in info.get("mimetype", "")):
            return None
        if info["size"] is None:
            raise Error(f"cannot read {self.url(name)}: the server does not give its size. Download it first.")
        return _entry(name, info)

    def read(self, name: str) -> bytes | None:
        path = self._path(name)
        return self._try("read", name, lambda: self._files.cat_file(path))

    def read_range(self, entry: Entry, start: int, end: int) -> bytes:
        data = self._try("read", entry.name, lambda: self._fetch(entry, start, end))
        if data is not None and len(data) == entry.size:  # A plain web server ignores the range.
            data = data[start:end]
        if data is None or len(data) != end - start:
            raise InputChanged(self.url(entry.name))
        if entry.version and end == entry.size and (self.stat(entry.name) or ())[1:3] != entry[1:3]:
            raise InputChanged(self.url(entry.name))
        return data

    def delete(self, name: str) -> None:
        path = self._base + self.inside(name)
        self._try("delete", name, lambda: self._files.exists(path) and self._files.rm_file(path))

    def publish(self, staged: Staged) -> bool:
        return self.move(self.inside(staged["handle"][0]), self.inside(staged["file"]["name"]))

    def upload(self, local: str, name: str) -> None:
        if not self._put_at(name, lambda path: self._files.put_file(local, path)):
            raise Error(f"cannot write {self.url(name)}: its bucket or folder does not exist. Create it.")

    def move(self, old: str, new: str) -> bool:
        return self.stat(old) is not None and self._put_at(new, lambda path: self._files.mv(self._base + old, path))

    def _path(self, name: str) -> str:
        """To read from."""
        return self._base + name

    def _fetch(self, entry: Entry, start: int, end: int) -> bytes:
        return self._files.cat_file(self._path(entry.name), start=start, end=end)

    def _put_at(self, name: str, put: Callable[[str], object]) -> bool:
        def attempt() -> bool:
            self._files.makedirs(posixpath.dirname(self._base + name), exist_ok=True)
            put(self._base + name)
            return True

        return bool(self._try("write", name, attempt))

    def _parts(self, name: str) -> "_Spooled":
        return _Spooled(self, name)

    def _try(self, action: str, name: str, attempt: Callable[[], T]) -> T | None:
        what = f"{action} {self.url(name)}"
        backoff = Backoff(what, self._retries)
        while True:
            try:
                return attempt()
            except FileNotFoundError:
                return None
            except NotImplementedError:
                raise Error(f"cannot {what}: this kind of URL does not support that. Use another place.") from None
            except Exception as error:  # Each driver has its own classes.
                status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", 0)
                if isinstance(error, PermissionError) or status in (401, 403):
                    raise AccessDenied(f"cannot {what}: access is denied. Check the credentials.") from None
                backoff.wait(type(error).__name__)


class _Spooled:
    """A local temporary file, which is uploaded under a temporary name."""

    def __init__(self, store: FsspecStore, name: str) -> None:
        self._store, self._name = store, name
        self._uploaded: str | None = None
        self._file = tempfile.NamedTemporaryFile(prefix="shardencode-")  # noqa: SIM115
        self._lock = threading.Lock()

    def put(self, index: int, offset: int, data: memoryview) -> None:
        with self._lock, explained("write", self._file.name):
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()

    def commit(self, index: int, offset: int, data: memoryview) -> None:
        if not self._store.move(self.stage(index, offset, data)[0], self._name):
            raise Error(f"cannot write {self._store.url(self._name)}: its temporary file is gone. Run again.")
        self._uploaded = None

    def stage(self, index: int, offset: int, data: memoryview) -> list[str]:
        self.put(index, offset, data)
        self._uploaded = partial_name(self._name)
        self._store.upload(self._file.name, self._uploaded)
        self._file.close()
        return [self._uploaded]

    def abort(self) -> None:
        with contextlib.suppress(OSError, Error):
            self._file.close()
            if self._uploaded:
                self._store.delete(self._uploaded)


def _entry(name: str, info: dict[str, Any]) -> Entry:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    times = [info.get(key) for key in ("mtime", "LastModified", "last_modified", "created")]
    modified = next((time for time in times if isinstance(time, float | int | datetime)), 0.0)
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    return Entry(name, info["size"], str(version.timestamp() if isinstance(version, datetime) else version), seconds)
