"""Threads beside the pipeline: one shows progress and ends a rank that hangs, one writes its heartbeat."""

import contextlib
import faulthandler
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from shardencode.errors import Error
from shardencode.ledger import heartbeats
from shardencode.ledger.state import State
from shardencode.pipeline.progress import Display, Progress
from shardencode.pipeline.runtime.queues import start, wait_for_all

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_LAST_WORDS_SECONDS = 2.0
_STDERR = 2


class Watch:
    """A thread that shows a rank's progress, writes its heartbeat, and ends it if it stalls."""

    def __init__(
        self, progress: Progress, stall_seconds: float, display: Display, report: Callable[[State], None] | None
    ) -> None:
        self._progress, self._stall_seconds, self._display, self._report = progress, stall_seconds, display, report
        self._started = time.time()
        self._ending: dict[str, str | None] = {}
        self._has_ended = threading.Event()
        self._last_words = [start("heartbeat", self._beat), start("watch", self._watch)]

    def end(self, state: str, cause: str | None = None, patience: float = _LAST_WORDS_SECONDS) -> None:
        self._ending = {"state": state, "cause": cause}
        self._has_ended.set()
        wait_for_all(self._last_words, patience)

    def _watch(self) -> None:
        armed = 0.0
        try:
            while not self._has_ended.wait(_TICK_SECONDS):
                if time.monotonic() - armed > 5:
                    # This timer needs no GIL, so it also ends a hang that keeps this thread from running.
                    with contextlib.suppress(RuntimeError):  # It needs a thread, and the rank reports a lack of those.
                        faulthandler.dump_traceback_later(self._stall_seconds + 30, exit=True, file=_STDERR)
                    armed = time.monotonic()
                self._display(self._progress.snapshot(), False)
                if time.monotonic() - self._progress.last_beat > self._stall_seconds:
                    self._give_up()
            self._display(self._progress.snapshot(), True)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _give_up(self) -> None:
        cause = f"no progress for run.stall_seconds = {self._stall_seconds:g}"
        log.error("%s. Each thread's stack follows. Running again resumes.", cause)
        sys.stderr.flush()
        faulthandler.dump_traceback(_STDERR)
        self.end("failed", cause)
        os._exit(1)

    def _beat(self) -> None:
        is_last = False
        while self._report:
            state = {"state": "running", "started": self._started, **asdict(self._progress.snapshot())}
            with contextlib.suppress(Error):  # The shards' own writes report what is wrong with the storage.
                self._report(state | self._ending if is_last else state)
            if is_last:
                return
            is_last = self._has_ended.wait(heartbeats.INTERVAL)
