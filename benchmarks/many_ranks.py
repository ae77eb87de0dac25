"""the requests of taking over, for 74,752 shards on 512 ranks, with the real code on a simulated clock and store"""

import contextlib
import heapq
import itertools
import logging
import posixpath
import random
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import judge
from shardencode.cluster import sharing
from shardencode.cluster.split import Split
from shardencode.ledger.marks import delete_mark
from shardencode.ledger.state import Ledger, Receipts
from shardencode.pipeline.work import Place
from shardencode.planning.setup import Setup
from shardencode.shard import Shard, fingerprint
from shardencode.storage import Entry

SHARDS, RANKS, SHARD_SECONDS, REQUEST_SECONDS = 74_752, 512, 64.0, 0.03
SLOW, DEAD = range(8), range(504, 512)  # A node of each.


class Clock:
    """One thread runs at a time, and sleeping hands over to the one that is due next."""

    def __init__(self) -> None:
        self._now, self._order = 0.0, itertools.count()
        self._sleepers: list[tuple[float, int, Any]] = []

    def monotonic(self) -> float:
        return self._now

    def alarm(self, seconds: float) -> Any:
        (lock := threading.Lock()).acquire()
        heapq.heappush(self._sleepers, (self._now + seconds, next(self._order), lock))
        return lock

    def wake_next(self) -> None:
        if self._sleepers:
            self._now, _, lock = heapq.heappop(self._sleepers)
            lock.release()

    def sleep(self, seconds: float) -> None:
        lock = self.alarm(seconds)
        self.wake_next()
        lock.acquire()


class CountingStore:
    """As much of a store as marks and turns need. A listing costs a request for each 1,000 names, as on S3."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self.requests = clock, 0
        self._folders: dict[str, dict[str, tuple[Entry, bytes]]] = defaultdict(dict)

    def list(self, folder: str, recursive: bool) -> Iterator[Entry]:
        for _ in range(len(self._folders[folder]) // 1000 + 1):
            self._request("")
        return iter([entry for entry, _ in self._folders[folder].values()])

    def stat(self, name: str) -> Entry | None:
        return self._request(name).get(name, (None, None))[0]

    def read(self, name: str) -> bytes | None:
        return self._request(name).get(name, (None, None))[1]

    def write(self, name: str, data: bytes) -> None:
        self._request(name).setdefault(name, (Entry(name, len(data), "", self._clock.monotonic()), data))

    def write_new(self, name: str, data: bytes, durable: bool) -> bool:
        is_new = name not in self._folders[posixpath.dirname(name)]
        self.write(name, data)
        return (self._folders[posixpath.dirname(name)][name][1] if is_new else self.read(name)) == data

    def delete(self, name: str) -> None:
        self._request(name).pop(name, None)

    def _request(self, name: str) -> dict[str, tuple[Entry, bytes]]:
        self.requests += 1
        self._clock.sleep(REQUEST_SECONDS)
        return self._folders[posixpath.dirname(name)]


def work_through(work: sharing.SharedWork, clock: Clock, done: set[int]) -> None:
    """As a rank does, with a sleep in place of the pipeline and the commit."""
    rank, ledger = work.place.rank, work.setup.ledger
    seconds = SHARD_SECONDS * random.Random(rank).uniform(0.97, 1.03) * (4 if rank in SLOW else 1)
    taken = iter(work.take_unstarted, None), iter(lambda: work.take_overdue(lambda: None), None)
    for count, shard in enumerate(itertools.chain(work.own(), *taken)):
        if not work.may_begin(shard):
            continue
        if rank in DEAD and count == 10:
            return
        for _ in range(4):
            clock.sleep(0 if shard.number in done else seconds / 4)
        is_winner = shard.number not in done
        done.add(shard.number)
        for mark in work.draft(shard).rivals if is_winner else ():
            delete_mark(ledger, mark)
        work.end(shard, is_done=is_winner)


def run(folder: Path) -> bool:
    logging.getLogger("shardencode").setLevel(logging.WARNING)
    clock, done = Clock(), set[int]()
    store, shards = (
        CountingStore(clock),
        [Shard(name="", number=n, size=1, fingerprint=fingerprint("", ""), part=0) for n in range(SHARDS)],
    )
    setup, split = Setup(None, {}, Ledger(store), {}, shards, shards, Receipts(), None), Split(shards, RANKS)

    def rank_thread(rank: int, started: Any) -> None:
        started.acquire()
        try:
            work_through(sharing.SharedWork(setup, Place("attempt", rank, RANKS), split), clock, done)
        finally:
            clock.wake_next()

    threads = [threading.Thread(target=rank_thread, args=(rank, clock.alarm(0))) for rank in range(RANKS)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sharing, "time", clock))
        for cached in (sharing.SharedWork._earlier_marks, sharing.SharedWork._storage_clock_lead):
            # In Python 3.11 all instances share this lock, and a sleeping rank would keep it.
            stack.enter_context(mock.patch.object(cached, "lock", contextlib.nullcontext(), create=True))
        for thread in threads:
            thread.start()
        clock.wake_next()
        for thread in threads:
            thread.join()
    assert len(done) == SHARDS
    ideal = (SHARDS - 10 * len(DEAD)) * SHARD_SECONDS / (RANKS - len(DEAD) - len(SLOW) * 3 / 4)
    holds = judge("with 8 slow and 8 dead ranks, time over the ideal", [clock.monotonic() / ideal], most=1.25)
    return judge("requests a shard, besides its files and its commit", [store.requests / SHARDS], most=6) and holds
