"""What every kind of storage offers, and reading in terms of that."""

import hashlib
import io
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from shardencode.errors import Error, ShardFailed
from shardencode.media.buffers import copy_bytes
from shardencode.storage.pending import Parts, PendingFile, Staged, StoredFile, WritingPool

STATE_FOLDER = "_shardencode"
PARTIAL_FOLDER = f"{STATE_FOLDER}/partial"
BROKEN_LINK = "broken link"  # The version of a link to nothing.
_BLOCK = 8 << 20
_BLOCKS_AHEAD = 3
_STREAM_BUFFER = 1 << 19  # Each refill is a call into Python, so it holds several images.

T = TypeVar("T")
R = TypeVar("R")


class AccessDenied(Error):
    """The storage refuses these credentials, or this user."""


class NameClash(ShardFailed):
    """A file and a folder need the same name, which no other try will change."""


class InputChanged(ShardFailed):
    """A file is no longer the version that was listed."""

    def __init__(self, url: str) -> None:
        super().__init__(f"{url} was replaced or deleted after it was listed. Run again to read what is there now.")


class Entry(NamedTuple):
    """A file, as a listing shows it."""

    name: str  # Below the store's root.
    size: int  # In bytes.
    version: str  # ETag or mtime. Without one, a read takes any version of this size.
    modified: float = 0.0  # By the storage's clock.

    @property
    def is_broken_link(self) -> bool:
        return self.version == BROKEN_LINK


class Unpublished(NamedTuple):
    """A file that some writer has begun or staged."""

    name: str | None  # The name that it is to get, if the store can tell.
    handle: list[str]  # As a staged file's.


class Store(ABC):
    """The files below one root. Names are relative to it, with slashes."""

    remote = True
    can_list = True

    def __init__(self, root: str) -> None:
        self.root = root

    @abstractmethod
    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        """Nothing, for a folder that does not exist."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file, or None if there is none."""

    @abstractmethod
    def read_range(self, entry: Entry, start: int, end: int) -> bytes:
        """Exactly these bytes of exactly this version, or InputChanged."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def _parts(self, name: str) -> Parts: ...

    @abstractmethod
    def publish(self, staged: Staged) -> bool:
        """Give a staged file its name. False if it is staged no longer: it was published before, or discarded."""

    def require_writable(self) -> None:  # noqa: B027
        """Raise UsageError if this kind of store is no place for an output."""

    def assume_reachable(self) -> None:  # noqa: B027
        """Another process has reached this store, so a refused connection is an outage and not a wrong address."""

    def is_staged(self, staged: Staged) -> bool:
        return self.stat(staged["handle"][0]) is not None

    def discard(self, unpublished: Unpublished) -> None:
        self.delete(unpublished.handle[0])

    def unpublished(self, names: Collection[str] | None = None) -> Iterator[Unpublished]:
        """Of all writers, live or dead: those that are to get one of these names, or else all."""
        by_stem = {_partial_stem(name): name for name in names or ()}
        for entry in self.list(PARTIAL_FOLDER):
            name = by_stem.get(entry.name.rpartition(".")[0])
            if name or names is None:
                yield Unpublished(name, [entry.name])

    def all_unpublished(self, likely: Collection[str]) -> Iterator[Unpublished]:
        """A store that can only be asked about one name at a time is asked about the `likely` ones."""
        return self.unpublished()

    def holds(self, file: StoredFile) -> bool:
        """Whether exactly these bytes are under that name."""
        entry = self.stat(file["name"])
        try:
            return bool(
                entry and entry.size == file["size"] and self.checksum(entry, file.get("head", 0)) == file["sha256"]
            )
        except InputChanged:
            return False

    def checksum(self, entry: Entry, head: int = 0) -> str:
        digest = hashlib.sha256()
        for start, end in ((head, entry.size), (0, head)):
            for block in self.blocks(entry, start, end):
                digest.update(block)
        return digest.hexdigest()

    def url(self, name: str) -> str:
        return name if name.startswith("/") else f"{self.root.rstrip('/')}/{name}" if name else self.root

    def create(self, name: str, pool: WritingPool | None = None, head: int = 0) -> PendingFile:
        return PendingFile(name, self._parts(self.inside(name)), pool, head)

    def write(self, name: str, data: bytes) -> None:
        file = self.create(name)
        try:
            file.write(data)
            file.commit()
        except BaseException:
            file.abort()
            raise

    def write_new(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        """Write unless the file exists, and say whether it now holds `data`. See `is_exclusive`."""
        created = self._create_exclusively(name, data, durable)
        if created is None and self.stat(name) is None:
            self.write(name, data)
        # A repeated request fails on what its first try wrote, on NFS as on S3, so a refusal alone decides nothing.
        return created or self.read(name) == data

    def is_exclusive(self, existing: str) -> bool:
        """Whether just one of several callers of `write_new` wins. This may overwrite the file that it is tried on."""
        return self._create_exclusively(existing, b"", False) is False

    def _create_exclusively(self, name: str, data: bytes, durable: bool) -> bool | None:
        """False if the file exists, and None if this store has no such write."""
        return None

    def inside(self, name: str) -> str:
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise ShardFailed(f"{name!r} is no file name inside {self.root}. Rename it in the input.")
        return name

    def blocks(self, entry: Entry, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        stop = entry.size if end is None else end
        starts = range(start, stop, _BLOCK)
        threads = _BLOCKS_AHEAD if self.remote and len(starts) > 1 else 1
        return in_parallel(lambda at: self.read_range(entry, at, min(at + _BLOCK, stop)), starts, threads)

    def stream(self, entry: Entry, start: int = 0, end: int | None = None) -> io.BufferedReader:
        return stream_of(self.blocks(entry, start, end))

    def seekable(self, entry: Entry) -> io.BufferedReader:
        return io.BufferedReader(self.ranges(entry), 1 << 20)

    def ranges(self, entry: Entry) -> "Ranges":
        return Ranges(self, entry)


def stream_of(blocks: Iterator[Any]) -> io.BufferedReader:
    return io.BufferedReader(_Stream(blocks), _STREAM_BUFFER)


def partial_name(name: str) -> str:
    """A new temporary name, from which the file's own can be recognised."""
    return f"{_partial_stem(name)}.{uuid.uuid4().hex[:12]}"


def _partial_stem(name: str) -> str:
    return f"{PARTIAL_FOLDER}/{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:16]}"


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> Iterator[R]:
    """`map`, in order, with at most `threads` results in memory."""
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Stream(io.RawIOBase):
    """Blocks, as a file that is read once."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest, self._offset = blocks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b"")).cast("B")
        count = min(len(buffer), len(self._rest))
        copy_bytes(buffer[:count], self._rest[:count])
        self._rest = self._rest[count:]
        self._offset += count
        return count


class Ranges(io.RawIOBase):
    """A file whose every read is a request for exactly that range, unless it is held."""

    def __init__(self, store: Store, entry: Entry) -> None:
        self._store, self._entry, self._offset = store, entry, 0
        self._held, self._held_from = b"", 0

    def hold(self, start: int, end: int) -> None:
        """Fetch a range that is about to be read in many pieces. It takes the place of the one before."""
        self._held = b""
        self._held, self._held_from = (
            b"".join(self._store.blocks(self._entry, start, min(end, self._entry.size))),
            start,
        )

    def holds(self, start: int, end: int) -> bool:
        return self._held_from <= start and end <= self._held_from + len(self._held)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self._entry.size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        start, end = self._offset, self._entry.size if size < 0 else min(self._offset + size, self._entry.size)
        if end <= start:
            return b""
        self._offset = end
        if self.holds(start, end):
            return self._held[start - self._held_from : end - self._held_from]
        return self._store.read_range(self._entry, start, end)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
