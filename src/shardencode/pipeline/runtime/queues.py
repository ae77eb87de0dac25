"""Queues bounded by bytes and by count, whose waits end when the rank stops."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from shardencode.errors import Error

T = TypeVar("T")

OnWait = Callable[[float], None]  # It is told the seconds of each wait.

POLL_SECONDS = 0.1


class Stopped(BaseException):
    """The rank is stopping, for a cause that `Halt` holds."""


class Halt:
    """Set by whichever thread fails first, or when the rank is done. Every wait checks it."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None
        self.is_set = False

    def set(self, cause: BaseException | None = None) -> None:
        self.cause = self.cause or cause
        self.is_set = True

    def check(self) -> None:
        if self.is_set:
            raise Stopped


class Waits:
    """How long threads have waited at queues, by the name of the stage that held them up."""

    def __init__(self) -> None:
        self._seconds, self._since = defaultdict[str, float](float), time.perf_counter()

    def counter(self, name: str) -> OnWait:
        def count(seconds: float) -> None:
            self._seconds[name] += seconds

        return count

    def take(self) -> dict[str, float]:
        """The waits since the last call, and the time that has `elapsed`."""
        seconds, since = self._seconds, self._since
        self._seconds, self._since = defaultdict(float), time.perf_counter()
        return {**seconds, "elapsed": self._since - since}


def _wait(condition: threading.Condition, halt: Halt, on_wait: OnWait | None) -> None:
    halt.check()
    began = time.perf_counter()
    condition.wait(POLL_SECONDS)
    if on_wait:
        on_wait(time.perf_counter() - began)


class Budget:
    """Room for items. One always fits, however large."""

    def __init__(self, halt: Halt, count: int, nbytes: int = 0, on_wait: OnWait | None = None) -> None:
        self._halt, self._max_count, self._max_bytes, self._on_wait = halt, count, nbytes, on_wait
        self._count = self._bytes = 0
        self._changed = threading.Condition()

    def take(self, nbytes: int = 0) -> None:
        with self._changed:
            while self._count and (self._count >= self._max_count or self._bytes + nbytes > self._max_bytes):
                _wait(self._changed, self._halt, self._on_wait)
            self._count += 1
            self._bytes += nbytes

    def wait_for_room(self) -> None:
        with self._changed:
            while self._bytes > self._max_bytes:
                _wait(self._changed, self._halt, self._on_wait)

    def give(self, nbytes: int = 0) -> None:
        with self._changed:
            self._count -= 1
            self._bytes -= nbytes
            self._changed.notify_all()


class Queue(Generic[T]):
    """Several queues may share one budget."""

    def __init__(self, halt: Halt, budget: Budget, on_wait: OnWait | None = None) -> None:
        """`on_wait` is for waits on an empty queue. The budget counts those on a full one."""
        self._halt, self._budget, self._on_wait = halt, budget, on_wait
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
                _wait(self._filled, self._halt, self._on_wait)
            item, nbytes = self._items.popleft()
        self._budget.give(nbytes)
        return item


def ahead(
    name: str, items: Iterable[T], halt: Halt, count: int, nbytes: int = 0, on_wait: OnWait | None = None
) -> Iterator[T]:
    """Produce `items` on a thread of their own. Its exception reaches the consumer in order, after the items."""
    queue: Queue[tuple[Any, BaseException | None]] = Queue(halt, budget := Budget(halt, count, nbytes), on_wait)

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
