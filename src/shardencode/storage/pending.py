"""A file that is being written, and has no name until it is whole."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NotRequired, Protocol, TypedDict, TypeVar

from shardencode.errors import ShardFailed
from shardencode.media.buffers import Piece, joined, merged

T = TypeVar("T")


class StoredFile(TypedDict):
    """A whole file, as a receipt lists it."""

    name: str  # Below the store's root.
    size: int  # In bytes.
    sha256: str  # Of its content.
    head: NotRequired[int]  # This many first bytes were written last, and are hashed last.


class Staged(TypedDict):
    """A whole file that does not have its name yet. Any process may publish it, and that works only once."""

    file: StoredFile  # What it will be.
    handle: list[str]  # Where the store keeps it: a temporary name, or an upload's id and the ETags of its parts.


class Parts(Protocol):
    """One kind of storage's way to assemble a file from equal parts, which come in any order and from any thread."""

    def put(self, index: int, offset: int, data: memoryview) -> None: ...

    def commit(self, index: int, offset: int, data: memoryview) -> None:
        """Put this part, after all others, and give the file its name."""

    def stage(self, index: int, offset: int, data: memoryview) -> list[str]:
        """Put this part, after all others, and return the file's handle."""

    def abort(self) -> None: ...


class WritingPool:
    """Threads that send parts. `submit` blocks while all are busy, which bounds the bytes in flight."""

    def __init__(self, threads: int, part_size: int, on_progress: Callable[[], None] = lambda: None) -> None:
        self.part_size = part_size
        self._on_progress = on_progress
        self._free = threading.Semaphore(threads)
        self._executor = ThreadPoolExecutor(threads, "send")

    def submit(self, task: Callable[[], T]) -> Future[T]:
        self._free.acquire()
        future = self._executor.submit(task)
        future.add_done_callback(self._finished)
        return future

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _finished(self, _: Future[Any]) -> None:
        self._free.release()
        self._on_progress()


class PendingFile:
    """Write-only. With `head`, that many first bytes can be replaced until the commit, for a header with a count."""

    closed = False

    def __init__(self, name: str, parts: Parts, pool: WritingPool | None, head: int) -> None:
        self.name = name
        self._parts, self._pool, self._head = parts, pool, head
        self._part_size = pool.part_size if pool else 8 << 20
        self._pieces: list[Piece] = []  # Joined on the pool, where that does not hold the GIL.
        self._first = memoryview(b"")
        self._new_head: bytes | None = None
        self._index = self._size = 0
        self._hash = hashlib.sha256()
        self._hashed = threading.Event()
        self._hashed.set()
        self._sending: deque[Future[None]] = deque()
        self._aborted = False

    def write(self, data: Any) -> int:
        return self.write_lasting([bytes(data)])

    def write_lasting(self, pieces: Iterable[Piece]) -> int:
        """Without a copy of large pieces, for bytes that will not change."""
        start = self._size
        for rest in merged(pieces):
            while len(rest) > (room := (self._index + 1) * self._part_size - self._size):
                self._pieces.append(memoryview(rest)[:room])
                self._size, rest = self._size + room, memoryview(rest)[room:]
                self._send()
            self._pieces.append(rest)
            self._size += len(rest)
        return self._size - start

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        pass

    def replace_head(self, data: bytes) -> None:
        if len(data) != self._head:
            raise ValueError(f"the head of {self.name} has {self._head} bytes, not {len(data)}")
        self._new_head = data

    def commit(self) -> None:
        """Give the file its name now."""
        self._parts.commit(*self._last_part())

    def stage(self) -> Staged:
        handle = self._parts.stage(*self._last_part())
        stored = StoredFile(name=self.name, size=self._size, sha256=self._hash.hexdigest())
        if self._head:
            stored["head"] = self._head
        return Staged(file=stored, handle=handle)

    def abort(self) -> None:
        """Safe from any thread, and after a commit. It takes back a staged file too."""
        self._aborted = True
        self._parts.abort()

    def _last_part(self) -> tuple[int, int, memoryview]:
        if self._head:
            self._send()
        self._wait(everything=True)
        if self._head:
            unhashed = self._new_head or self._first[: self._head]
            index, last = 0, joined([unhashed, self._first[self._head :]])
        else:
            index, last = self._index, joined(self._pieces)
            unhashed = last
        self._hash.update(unhashed)
        self._pieces, self._first = [], memoryview(b"")
        return index, index * self._part_size, last

    def _send(self) -> None:
        index, pieces, self._pieces = self._index, self._pieces, []
        self._index += 1
        is_held_back = index == 0 and self._head > 0
        before, hashed = self._hashed, threading.Event()
        self._hashed = hashed

        def send() -> None:
            try:
                data = joined(pieces)
                pieces.clear()
                # Hashing here keeps it off the one thread that serialises the shard.
                before.wait()
                self._hash.update(data[self._head if is_held_back else 0 :])
            finally:
                hashed.set()
            if is_held_back:
                self._first = data
            elif not self._aborted:
                self._parts.put(index, index * self._part_size, data)

        if self._pool:
            self._sending.append(self._pool.submit(send))
        else:
            send()
        self._wait(everything=False)

    def _wait(self, *, everything: bool) -> None:
        while self._sending and (everything or self._sending[0].done()):
            self._sending.popleft().result()
        if self._aborted:
            raise ShardFailed(f"the upload of {self.name} was aborted. Run again to finish it.")
