"""Queues bounded by bytes and by count, whose waits end when the rank stops."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from shardencode.errors import Error

T = TypeVar("T")

POLL_SECONDS = 0.1


class Stopped(BaseException):
    """The rank is stopping, for a cause that `Halt` holds."""


class Halt:
    def __init__(self) -> None:
        self.cause: BaseException | None = None
        self.is_set = False

    def set(self, cause: BaseException | None = None) -> None:
        self.cause = self.cause or cause
        self.is_set = True

    def check(self) -> None:
        if self.is_set:
            raise Stopped


class Budget:
    """Room for items. One always fits, however large."""

    def __init__(self, halt: Halt, count: int, nbytes: int = 0) -> None:
        self._halt, self._max_count, self._max_bytes = halt, count, nbytes
        self._count = self._bytes = 0
        self._changed = threading.Condition()

    def take(self, nbytes: int = 0) -> None:
        with self._changed:
            while self._count and (self._count >= self._max_count or self._bytes + nbytes > self._max_bytes):
                self._halt.check()
                self._changed.wait(POLL_SECONDS)
            self._count += 1
            self._bytes += nbytes

    def wait_for_room(self) -> None:
        with self._changed:
            while self._bytes > self._max_bytes:
                self._halt.check()
                self._changed.wait(POLL_SECONDS)

    def give(self, nbytes: int = 0) -> None:
        with self._changed:
            self._count -= 1
            self._bytes -= nbytes
            self._changed.notify_all()


class Queue(Generic[T]):
    """Several queues may share one budget."""

    def __init__(self, halt: Halt, budget: Budget) -> None:
        self._halt, self._budget = halt, budget
        self._items: deque[tuple[T, int]] = deque()
        self._filled = threading.Condition()

    def put(self, item: T, nbytes: int = 0) -> None:
        self._budget.take(nbytes)
        with self._filled:
            self._items.append((item, nbytes))
            self._filled.notify()

    def get(self) -> T:
        with self._filled:
            while not self._items:
                self._halt.check()
                self._filled.wait(POLL_SECONDS)
            item, nbytes = self._items.popleft()
        self._budget.give(nbytes)
        return item


def ahead(name: str, items: Iterable[T], halt: Halt, count: int, nbytes: int = 0) -> Iterator[T]:
    """Produce `items` on a thread of their own. Its exception reaches the consumer in order, after the items."""
    queue: Queue[tuple[Any, BaseException | None]] = Queue(halt, budget := Budget(halt, count, nbytes))

    def produce() -> None:
        ending: BaseException = StopIteration()
        try:
            for item in items:
                halt.check()
                queue.put((item, None), getattr(item, "nbytes", 0) if nbytes else 0)
                del item
                budget.wait_for_room()  # Or a second item over the bound would be made, only to wait here.
        except BaseException as error:
            ending = error
        try:
            queue.put((None, ending))
        except Stopped:
            return

    def consume() -> Iterator[T]:
        while True:
            halt.check()
            item, ending = queue.get()
            if isinstance(ending, StopIteration):
                return
            if ending:
                raise ending
            yield item
            del item

    start(name, produce)
    return consume()


def start(name: str, target: Callable[[], None]) -> threading.Event:
    """The event is set when `target` has ended. A signal during Thread.join would mark a live thread as dead."""
    has_ended = threading.Event()

    def run() -> None:
        try:
            target()
        finally:
            has_ended.set()

    # A daemon, so that a read that hangs cannot keep the process alive.
    threading.Thread(target=run, name=name, daemon=True).start()
    return has_ended


def no_more_processes(what: str, cause: BaseException) -> Error:
    return Error(
        f"cannot start {what}: {cause}.\n"
        "Raise the limit on processes (`ulimit -u`) or on memory, or lower run.workers and run.writing_threads."
    )


def wait_for_all(events: Iterable[threading.Event], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for event in events:
        event.wait(max(deadline - time.monotonic(), 0))
