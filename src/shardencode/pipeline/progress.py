"""How far a rank is, and the ways to show it."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from shardencode.pipeline.events import Begin
from shardencode.shard import Shard
from shardencode.wording import time_text

log = logging.getLogger(__name__)


@dataclass
class Snapshot:
    """A rank's progress at one moment, as its heartbeat and the display get it."""

    shards: int  # How many it is to do.
    done: int = 0  # Shards.
    failed: int = 0  # Shards.
    samples: int = 0  # Written so far.
    rate: float = 0.0  # Samples a second.
    fraction: float = 0.0  # Of its input's bytes.
    seconds_left: float | None = None  # At that rate.
    shard: str | None = None  # The name of the latest one.

    def text(self) -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        left = "" if self.seconds_left is None else f", {time_text(self.seconds_left)} left"
        return (
            f"{self.done:,}/{self.shards:,} shards{failed}, {self.samples:,} samples, {self.rate:,.1f} samples/s{left}"
        )


Display = Callable[[Snapshot, bool], None]  # The flag is set on the last call.


class Progress:
    """The counts behind a `Snapshot`. Any thread may add to them."""

    def __init__(self, shards: list[Shard]) -> None:
        self._now = Snapshot(len(shards))
        self._total = sum(shard.size + 1 for shard in shards)
        self._ended = 0
        self._under_way: dict[Begin, tuple[int, float]] = {}  # The samples and the input's bytes so far.
        self._lock = threading.Lock()
        self.started: float | None = None
        self.first_batch: tuple[float, int] | None = None  # When it was written, and its samples.
        self.last_batch = self.last_beat = time.monotonic()

    def beat(self) -> None:
        self.last_beat = time.monotonic()

    def advance(self, begin: Begin, samples: int, position: float) -> None:
        self.beat()
        with self._lock:
            self._now.samples += samples
            self._now.shard = begin.shard.name
            so_far = self._under_way.get(begin, (0, 0))[0]
            self._under_way[begin] = so_far + samples, position * (begin.shard.size + 1)
            self.last_batch = time.monotonic()
            self.first_batch = self.first_batch or (self.last_batch, samples)

    def withdraw(self, begin: Begin) -> None:
        """Nothing of this pass counts."""
        self.beat()
        with self._lock:
            self._now.samples -= self._under_way.pop(begin, (0, 0))[0]

    def add(self, shard: Shard, count: int = 1) -> None:
        """The rank has taken over a shard or, with -1, has lost one to another."""
        with self._lock:
            self._now.shards += count
            self._total += count * (shard.size + 1)

    def end(self, begin: Begin, *, has_failed: bool) -> None:
        self.beat()
        with self._lock:
            self._under_way.pop(begin, None)
            self._ended += begin.shard.size + 1
            self._now.failed += has_failed
            self._now.done += not has_failed

    def snapshot(self) -> Snapshot:
        with self._lock:
            now = Snapshot(**asdict(self._now))
            passed = self._ended + sum(size for _, size in self._under_way.values())
            now.fraction = min(passed / max(self._total, 1), 1)
        if self.started is not None and now.fraction:
            elapsed = time.monotonic() - self.started
            now.rate, now.seconds_left = now.samples / elapsed, elapsed * (1 - now.fraction) / now.fraction
        return now


def terminal_or_log(interval: float) -> Display:
    """A bar on a terminal, and otherwise one plain line at intervals."""
    bar: Any = None
    logged = time.monotonic()

    def show(now: Snapshot, is_last: bool) -> None:
        nonlocal bar, logged
        if sys.stderr.isatty():
            from tqdm import tqdm

            if bar is None:
                bar = tqdm(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}", dynamic_ncols=True, leave=False)
            bar.n = now.fraction
            bar.set_description_str(now.text())
            if is_last:
                bar.close()
        elif time.monotonic() - logged >= interval:
            logged = time.monotonic()
            log.info("%s", now.text())

    return show
