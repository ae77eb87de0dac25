"""Logging, signals and exit codes, the same for every command and every rank."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from shardencode.errors import Error, Interrupted
from shardencode.wording import printable

log = logging.getLogger("shardencode")


class _Lines(logging.Handler):
    """Writes each message to stderr, with its level and its rank."""

    label = ""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # On a terminal, first wipe the progress bar's line.
        start = "\r\x1b[K" if sys.stderr.isatty() else time.strftime("%H:%M:%S ") if self.label else ""
        text = "\n".join(map(printable, record.getMessage().splitlines()))
        with contextlib.suppress(OSError, ValueError):
            print(f"{start}{self.label}{level}{text}", file=sys.stderr, flush=True)


_LINES = _Lines()


def label_lines(rank: int) -> None:
    _LINES.label = f"[rank {rank}] "


def share_cores() -> None:
    """Call it before torch is imported. Its idle threads would spin on the cores that the workers need."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def guarded(command: Callable[[], int]) -> int:
    _LINES.label = ""
    log.addHandler(_LINES)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with _interruptible():
            return command()
    except Error as error:
        log.error("%s", error)
        return error.exit_code
    except Interrupted as interruption:
        log.error("stopped by %s. Finished shards are kept, and the same command resumes.", interruption)
        return 1
    except BrokenPipeError:  # As in `status --skipped | head`.
        return 1


def leave(code: int) -> NoReturn:
    if not code:
        sys.exit(0)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)  # A normal exit would wait for threads whose requests hang.


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    received: list[Interrupted] = []

    def stop(number: int, _: Any) -> None:
        for each in numbers:  # A second signal must not break off the aborting of uploads, which is bounded.
            signal.signal(each, signal.SIG_IGN)
        received.append(Interrupted(signal.Signals(number).name))
        raise received[0]

    before = [signal.signal(number, stop) for number in numbers]
    try:
        yield
    except Exception:
        if received:  # Python wraps it in another error if it comes while a class is being made.
            raise received[0] from None
        raise
    finally:
        if not isinstance(sys.exception(), Interrupted):
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)
