"""Worker processes that run one function. Arrays cross in shared memory, so the rank only copies them once.

Workers are forked, as a DataLoader's are: they start at once, and have the encoders without pickling them.
The pool is our own because the standard ones send every array through a pipe, which holds the GIL for each byte, and
cannot say which task ended a worker.
"""

import contextlib
import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from shardencode.errors import Error
from shardencode.media.budget import PixelBudget
from shardencode.media.buffers import joined
from shardencode.options import RunOptions
from shardencode.pipeline.runtime.queues import POLL_SECONDS, Budget, Halt, no_more_processes
from shardencode.wording import ending_text

SLOTS_A_WORKER = 3
_SLOT_BYTES, _LARGE_SLOT_BYTES = 32 << 20, 384 << 20  # The large one holds 129 frames of 720p.
_ALIGNMENT = 64

Ticket = Callable[[], contextlib.AbstractContextManager[Any]]


class WorkerDied(Exception):
    """The message says how, as in `SIGSEGV`."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(ending_text(exit_code))
        self.was_killed = exit_code == -signal.SIGKILL


class Workers:
    """Tickets must be opened in the order of submission. With no workers, `submit` does the work itself."""

    def __init__(
        self, function: Callable[[Any], Any], count: int, halt: Halt, *, has_large_results: bool = False
    ) -> None:
        self._function, self._halt = function, halt
        self._slot_bytes = _LARGE_SLOT_BYTES if has_large_results else _SLOT_BYTES
        self._room = Budget(halt, count * SLOTS_A_WORKER)
        self._pixels = PixelBudget(RunOptions.max_pixels)  # A larger image, where that is allowed, takes all of it.
        self._submitted = 0
        self._alive: list[_Worker] = []
        self._lock = threading.Lock()
        self._spare: _Worker | None = None
        try:
            self._workers = self._start(count)
        except BaseException:
            self.close()
            raise

    def submit(self, argument: Any) -> Ticket:
        """If the worker dies, its tickets raise WorkerDied, and another takes its place."""
        if not self._workers:
            result = self._function(argument)
            return lambda: contextlib.nullcontext(result)
        self._room.take()
        turn, index = divmod(self._submitted, len(self._workers))
        worker, slot = self._workers[index], turn % SLOTS_A_WORKER
        self._submitted += 1
        with contextlib.suppress(OSError):  # A dead worker is reported in order, when its result is due.
            worker.send(slot, argument)

        @contextlib.contextmanager
        def result_in_slot() -> Iterator[Any]:
            """Arrays in the result are views of the slot, and are overwritten after this block."""
            try:
                yield worker.receive(self._halt, copy=False)
            except WorkerDied:
                if self._workers[index] is worker:
                    (self._workers[index],) = self._start(1)
                self._room.give()
                raise
            self._room.give()

        return result_in_slot

    def alone(self, argument: Any) -> Any:
        """Call the function now, in a worker that does nothing else. If that one dies, the argument is the cause."""
        worker = self._spare or self._start(1)[0]
        self._spare = None
        with contextlib.suppress(OSError):
            worker.send(0, argument)
        result = worker.receive(self._halt, copy=True)
        self._spare = worker
        return result

    def close(self) -> None:
        with self._lock:
            self._halt.set()
        for worker in self._alive:
            worker.process.kill()
        for worker in self._alive:
            worker.process.join()
        self._pixels.close()

    def _start(self, count: int) -> list["_Worker"]:
        try:
            with self._lock:  # So that none starts after `close`.
                self._alive = [worker for worker in self._alive if not worker.has_died]
                for _ in range(count):
                    self._halt.check()
                    self._alive.append(_Worker(self._function, self._pixels, self._slot_bytes))
                started = self._alive[len(self._alive) - count :]
            for worker in started:
                worker.receive(self._halt, copy=False)
        except (OSError, WorkerDied) as error:
            raise no_more_processes("a worker process", error) from None
        return started


class _Worker:
    """A process, and the memory that it shares with the rank. Its first message says that it has started."""

    def __init__(self, function: Callable[[Any], Any], pixels: PixelBudget, slot_bytes: int) -> None:
        self._pixels = pixels
        # Anonymous mappings take memory only where touched, and do not count against a container's small /dev/shm.
        self._slots = [memoryview(mmap.mmap(-1, slot_bytes)) for _ in range(SLOTS_A_WORKER)]
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=self._serve, args=(function, theirs, os.getpid()), daemon=True)
        self.process.start()
        self.has_died = False
        theirs.close()

    def send(self, slot: int, value: Any) -> None:
        _send(self._connection, self._slots, slot, value)

    def receive(self, halt: Halt, *, copy: bool) -> Any:
        try:
            while not self._connection.poll(POLL_SECONDS):
                halt.check()
            result = _receive(self._connection, self._slots, copy=copy)[1]
        except (EOFError, OSError):
            self.has_died = True
            self.process.join(1)
            halt.check()
            raise WorkerDied(self.process.exitcode or 0) from None
        if isinstance(result, BaseException):
            raise result
        return result

    def _serve(self, function: Callable[[Any], Any], connection: Connection, parent: int) -> None:
        gc.freeze()  # Collecting the rank's garbage here could free a CUDA tensor, which a fork must not.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        try:
            threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        except RuntimeError as error:
            _send(connection, self._slots, 0, no_more_processes("a worker's thread", error))
            return
        torch.set_num_threads(1)
        threadpool_limits(1, "blas")
        PixelBudget.current = self._pixels
        _send(connection, self._slots, 0, None)
        while True:
            # Copied out, because the result may refer to the argument, and is written over it.
            try:
                slot, argument = _receive(connection, self._slots, copy=True)
                try:
                    result = function(argument)
                finally:  # Before sending, which may wait for a rank that waits for another worker.
                    self._pixels.release()
                _send(connection, self._slots, slot, result)
                del result
            except MemoryError:  # As the kernel would end it, so that the sample is not taken for a bad one.
                os.kill(os.getpid(), signal.SIGKILL)
            except (EOFError, ConnectionError):
                return
            except Error as error:
                _send(connection, self._slots, slot, error)
            except Exception as error:
                cause = f"what prepare returned cannot be sent to the rank: {error}. Return arrays and plain values."
                _send(connection, self._slots, slot, Error(cause))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


class _Pieces(list[Any]):
    """A file that keeps what it is given. A pickler hands it large bytes as they are, where `dumps` would copy them."""

    write = list.append


def _send(connection: Connection, slots: list[memoryview], slot: int, value: Any) -> None:
    """Through the slot as far as it has room, and the rest through the pipe."""
    spans: list[tuple[int, int]] = []
    used = 0

    def place(*pieces: Any) -> bool:
        nonlocal used
        end = used + sum(map(len, pieces))
        if end > len(slots[slot]):
            return False
        joined(pieces, slots[slot][used:end])
        spans.append((used, end))
        used = end + -end % _ALIGNMENT
        return True

    pickle.dump(value, body := _Pieces(), 5, buffer_callback=lambda buffer: not place(buffer.raw()))
    pieces = [piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece for piece in body]
    connection.send((slot, spans, None if place(*pieces) else b"".join(pieces)))


def _receive(connection: Connection, slots: list[memoryview], *, copy: bool) -> tuple[int, Any]:
    slot, spans, body = connection.recv()
    views: list[Any] = [slots[slot][start:end] for start, end in spans]
    body = body or views.pop()
    return slot, pickle.loads(body, buffers=map(bytearray, views) if copy else views)
