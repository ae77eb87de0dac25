"""A folder. Files are written under a temporary name, synced, and renamed."""

import contextlib
import errno
import hashlib
import os
import stat
import sys
import threading
import uuid
from collections.abc import Collection, Iterator
from typing import IO

from shardencode.errors import Error, ShardFailed
from shardencode.storage.base import BROKEN_LINK, STATE_FOLDER, AccessDenied, Entry, InputChanged, Store

_PARTIAL = f"{STATE_FOLDER}/partial"


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise Error(f"cannot {action} {path}: this locale cannot spell that name. Set PYTHONUTF8=1.") from None
    except OSError as error:
        start = f"cannot {action} {path}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Error(f"{start}: the disk is full ({error.strerror}). Free some space and run again.") from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise AccessDenied(f"{start}: {error.strerror}. Change its permissions, or use another place.") from None
        if error.errno in (errno.ENOTDIR, errno.EEXIST, errno.EISDIR):
            raise ShardFailed(f"{start}: a file and a folder need the same name. Move one of them.") from None
        raise ShardFailed(f"{start}: {error.strerror or error}. Check the file system and run again.") from None


class LocalStore(Store):
    remote = False

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        return self._walk(folder, recursive, frozenset())

    def _walk(self, folder: str, recursive: bool, above: frozenset[str]) -> Iterator[Entry]:
        path = self.url(folder)
        real = os.path.realpath(path)
        if real in above:
            return
        with explained("list", path):
            try:
                with os.scandir(path) as scan:
                    items = [*scan]
            except (FileNotFoundError, NotADirectoryError):
                return
            prefix = f"{folder.rstrip('/')}/" if folder else ""
            for item in items:
                if not item.is_dir():
                    if entry := _entry(prefix + item.name, item.path):
                        yield entry
                elif recursive and item.name != "lost+found":
                    yield from self._walk(prefix + item.name, True, above | {real})

    def stat(self, name: str) -> Entry | None:
        with explained("read", self.url(name)):
            return _entry(name, self.url(name))

    def read(self, name: str) -> bytes | None:
        with explained("read", self.url(name)):
            try:
                with open(self.url(name), "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def read_range(self, entry: Entry, start: int, end: int) -> bytes:
        path = self.url(entry.name)
        with explained("read", path):
            try:
                with open(path, "rb") as file:
                    file.seek(start)
                    data = file.read(end - start)
                    now = os.fstat(file.fileno())
            except FileNotFoundError:
                raise InputChanged(path) from None
        if (now.st_size, str(now.st_mtime_ns), len(data)) != (entry.size, entry.version, end - start):
            raise InputChanged(path)
        return data

    def copy_to(self, file: IO[bytes], entry: Entry, start: int) -> None:
        if sys.platform != "linux":
            return super().copy_to(file, entry, start)
        file.flush()
        with open(self.url(entry.name), "rb") as source:
            while start < entry.size:
                sent = os.sendfile(file.fileno(), source.fileno(), start, entry.size - start)
                if not sent:
                    raise InputChanged(self.url(entry.name))
                start += sent
        return None

    def delete(self, name: str) -> None:
        path = self.url(self.inside(name))
        with explained("delete", path), contextlib.suppress(FileNotFoundError):
            os.unlink(path)
            sync_folder(os.path.dirname(path))

    def write_new(self, name: str, data: bytes) -> None:
        parts = self._parts(name)
        try:
            parts.commit(0, 0, memoryview(data), replace=False)
        finally:
            parts.abort()

    def abort_abandoned(self, names: Collection[str], *, idle: bool = False) -> int:
        partial = [entry.name for entry in self.list(_PARTIAL)]
        if partial and not idle:
            starts = tuple(map(_partial_name, names))
            partial = [name for name in partial if name.startswith(starts)]
        for name in partial:
            self.delete(name)
        return len(partial)

    def _parts(self, name: str) -> "_LocalParts":
        return _LocalParts(self.url(f"{_partial_name(name)}.{uuid.uuid4().hex[:12]}"), self.url(name))


class _LocalParts:
    def __init__(self, temporary: str, path: str) -> None:
        self._temporary, self._path = temporary, path
        self._created = False
        self._lock = threading.Lock()

    def put(self, index: int, offset: int, data: memoryview, sync: bool = False) -> None:
        with explained("write", self._path):
            with self._lock:
                if not self._created:
                    os.makedirs(os.path.dirname(self._temporary), exist_ok=True)
                    open(self._temporary, "xb").close()
                    self._created = True
            # Never created again here: a file that was removed meanwhile would come back with a hole.
            with open(self._temporary, "r+b") as file:
                file.seek(offset)
                file.write(data)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())

    def commit(self, index: int, offset: int, data: memoryview, replace: bool = True) -> None:
        self.put(index, offset, data, sync=True)
        with explained("write", self._path):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            if not replace:
                with contextlib.suppress(OSError):  # It exists, or this file system has no hard links.
                    os.link(self._temporary, self._path)
            if replace or not os.path.exists(self._path):
                os.replace(self._temporary, self._path)
            sync_folder(os.path.dirname(self._path))

    def abort(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._created = True
            os.unlink(self._temporary)


def sync_folder(path: str) -> None:
    """Keep a rename ahead of the receipt through a power cut. Some network file systems refuse, and need none."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _partial_name(name: str) -> str:
    return f"{_PARTIAL}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"


def _entry(name: str, path: str) -> Entry | None:
    try:
        info = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        # A broken link is listed as an empty file, so that it is reported and not passed over.
        return Entry(name, 0, BROKEN_LINK) if os.path.islink(path) else None
    return Entry(name, info.st_size, str(info.st_mtime_ns), info.st_mtime) if stat.S_ISREG(info.st_mode) else None
