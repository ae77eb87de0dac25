"""A folder. Files are written under a temporary name, synced, and renamed."""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Iterator

from shardencode.errors import Error, ShardFailed
from shardencode.storage.base import BROKEN_LINK, AccessDenied, Entry, InputChanged, NameClash, Store, partial_name
from shardencode.storage.pending import Staged, StoredFile

_NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EXDEV, errno.EMLINK)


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
            raise NameClash(f"{start}: a file and a folder need the same name. Move one of them.") from None
        raise ShardFailed(f"{start}: {error.strerror or error}. Check the file system and run again.") from None


class LocalStore(Store):
    """A folder, on a local disk or a shared one."""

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
        path = self.url(name)
        with explained("read", path):
            _refresh_folder_of(path)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
                return file.read()
        return None

    def holds(self, file: StoredFile) -> bool:
        _refresh_folder_of(self.url(file["name"]))
        return super().holds(file)

    def is_staged(self, staged: Staged) -> bool:
        _refresh_folder_of(self.url(staged["handle"][0]))
        return super().is_staged(staged)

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
        if (now.st_size, len(data)) != (entry.size, end - start) or entry.version not in ("", str(now.st_mtime_ns)):
            raise InputChanged(path)
        return data

    def delete(self, name: str) -> None:
        path = self.url(self.inside(name))
        with explained("delete", path), contextlib.suppress(FileNotFoundError):
            os.unlink(path)
            sync_folder(os.path.dirname(path))

    def publish(self, staged: Staged) -> bool:
        temporary, path = self.url(self.inside(staged["handle"][0])), self.url(self.inside(staged["file"]["name"]))
        with explained("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                os.replace(temporary, path)
            except FileNotFoundError:
                return False
            finally:
                sync_folder(os.path.dirname(path))
        return True

    def _create_exclusively(self, name: str, data: bytes, durable: bool) -> bool | None:
        parts, path = self._parts(name), self.url(name)
        try:
            parts.put(0, 0, memoryview(data), sync=durable)
            if durable:  # The file may name staged ones, which must then outlast a power cut too.
                sync_folder(os.path.dirname(parts.temporary))
            with explained("write", path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                created = _link(parts.temporary, path)
            if durable:
                sync_folder(os.path.dirname(path))
            return created
        finally:
            parts.abort()

    def _parts(self, name: str) -> "_LocalParts":
        return _LocalParts(self, name)


class _LocalParts:
    """A temporary file in the state folder."""

    def __init__(self, store: Store, name: str) -> None:
        self._handle = partial_name(name)
        self.temporary, self._path = store.url(self._handle), store.url(name)
        self._created = False
        self._lock = threading.Lock()

    def put(self, index: int, offset: int, data: memoryview, sync: bool = False) -> None:
        with explained("write", self._path):
            with self._lock:
                if not self._created:
                    os.makedirs(os.path.dirname(self.temporary), exist_ok=True)
                    open(self.temporary, "xb").close()
                    self._created = True
            # Never created again here: a file that was removed meanwhile would come back with a hole.
            with open(self.temporary, "r+b") as file:
                file.seek(offset)
                file.write(data)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())

    def commit(self, index: int, offset: int, data: memoryview) -> None:
        self.put(index, offset, data, sync=True)
        with explained("write", self._path):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            os.replace(self.temporary, self._path)
            sync_folder(os.path.dirname(self._path))

    def stage(self, index: int, offset: int, data: memoryview) -> list[str]:
        self.put(index, offset, data, sync=True)
        # What is in the way must show now, while the shard's old files are untouched.
        with explained("write", self._path), contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(self._path).st_mode):
                raise IsADirectoryError(errno.EISDIR, self._path)
        return [self._handle]

    def abort(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._created = True
            os.unlink(self.temporary)


def _link(existing: str, new: str) -> bool | None:
    """False if the name is taken, and None if this file system has no hard links."""
    try:
        os.link(existing, new)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return None
    return True


def _refresh_folder_of(path: str) -> None:
    """NFS remembers which file a name had, or that it had none, until its folder is opened."""
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.dirname(path), os.O_RDONLY))


def sync_folder(path: str) -> None:
    """Keep a rename ahead of the receipt through a power cut. Some network file systems refuse, and need none."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _entry(name: str, path: str) -> Entry | None:
    try:
        info = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        # A broken link is listed as an empty file, so that it is reported and not passed over.
        return Entry(name, 0, BROKEN_LINK) if os.path.islink(path) else None
    return Entry(name, info.st_size, str(info.st_mtime_ns), info.st_mtime) if stat.S_ISREG(info.st_mode) else None
