"""Taking over: a rank that has run out takes unstarted shards from the longest part, and then repeats overdue ones.

All of this is hints. If two ranks do one shard after all, the commit picks one of them.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from shardencode.cluster.split import Split
from shardencode.errors import ShardFailed
from shardencode.ledger.draft import Overtaken
from shardencode.ledger.marks import Mark, read_marks
from shardencode.ledger.turns import Turns
from shardencode.pipeline.work import Place, Work
from shardencode.planning.setup import Setup
from shardencode.shard import Shard

log = logging.getLogger(__name__)

_OVERDUE_FACTOR, _OVERDUE_SECONDS = 1.5, 0.5  # Times what this rank would need for the shard, and a margin.
_POLL_SECONDS = 0.05, 15.0  # The least and the most between two looks at the marks.
LONGEST_WAIT = 60.0  # Then a rank repeats a shard that is not overdue, rather than hold an idle GPU.


class SharedWork(Work):
    """One rank's view of the shards of all. Owners go through a part from its start, and takers from its end."""

    def __init__(self, setup: Setup, place: Place, split: Split) -> None:
        own = split.parts[place.rank]
        super().__init__(setup, [shard for shard in own if not setup.receipts.current(shard)], place)
        self.done_before = len(own) - len(self.shards)
        self._split, self._ledger, self._turns = split, setup.ledger, Turns(setup.ledger, place.attempt)
        # By part, the indices of the shards that may be unstarted.
        self._unstarted = {part: range(len(shards)) for part, shards in enumerate(split.parts)}
        self._following = dict(itertools.pairwise(shard.number for shard in self.shards))
        self._claims: dict[int, Future[bool]] = {}
        self._claimer = ThreadPoolExecutor(1, "claim")
        self._latest: int | None = None
        self._has_left_own = False
        self._tried_again: set[int] = set()
        self._began: dict[int, float] = {}
        self._timings: list[tuple[float, int]] = []  # The seconds and the bytes of each shard that it has finished.

    def own(self) -> Iterator[Shard]:
        # Others take from the end, so after one loss the rest is theirs too.
        return itertools.takewhile(lambda _: not self._has_left_own, self.shards)

    def may_begin(self, shard: Shard) -> bool:
        if shard.number not in self._claims and self._has_left_own:
            return False
        if not self._claimed(shard).result():
            self._has_left_own = True
            return False
        self._latest, self._began[shard.number] = shard.number, time.monotonic()
        return True

    def nearly_done(self) -> None:
        """Claim the next one meanwhile, so that the encoders do not wait for the storage."""
        if not self._has_left_own and self._latest in self._following:
            self._claimed(self._split.shard(self._following[self._latest]))

    def end(self, shard: Shard, *, is_done: bool = False) -> None:
        super().end(shard)
        if (began := self._began.pop(shard.number, None)) and is_done:
            self._timings.append((time.monotonic() - began, shard.size + 1))

    def take_unstarted(self) -> Shard | None:
        self._has_left_own = True
        if self._unstarted.pop(self.place.rank, None):
            self._turns.close(self.place.rank)
        if any(self._unstarted.values()):
            for part in self._turns.closed():
                self._unstarted.pop(part, None)
            for mark in self._marks():
                self._learn_from(mark)
        while parts := [part for part, span in self._unstarted.items() if span]:
            if shard := self._take_last(max(parts, key=self._preference)):
                return shard
        return None

    def take_overdue(self, beat: Callable[[], None]) -> Shard | None:
        deadline = time.monotonic() + LONGEST_WAIT
        seconds, size = sum(each[0] for each in self._timings), sum(each[1] for each in self._timings)
        least, most = _POLL_SECONDS
        pause = min(max(seconds / max(len(self._timings), 1) / 8, least), most)
        while True:
            beat()
            marks = self._marks()
            repeated = self._tried_again.union(mark.number for mark in marks if mark.turn > 1)
            held = [mark for mark in marks if mark.number not in repeated and mark.rank != self.place.rank]
            if not held:
                return None
            due = {mark: min(self._due_time(mark, seconds / max(size, 1)), deadline) for mark in held}
            now = time.monotonic()
            if overdue := [mark for mark in held if due[mark] <= now]:
                mark = overdue[self.place.rank % len(overdue)]  # So that idle ranks do not all go for one.
                self._tried_again.add(mark.number)
                if self._take(shard := self._split.shard(mark.number), [m for m in marks if m.number == mark.number]):
                    log.info("repeating shard %d, which rank %d has not finished", mark.number, mark.rank)
                    return shard
            else:
                time.sleep(min(min(due.values()) - now, pause))

    def _preference(self, part: int) -> tuple[int, int]:
        """The longest. Among equals each rank prefers its neighbour, so that they do not all go for one shard."""
        return self._split.bytes_in(part, self._unstarted[part]), (self.place.rank - part) % self.place.ranks

    def _learn_from(self, mark: Mark) -> None:
        """An owner has begun all shards before the one that it is at, and a taker all after it."""
        part, at = self._split.homes[mark.number]
        if mark.turn == 1 and (span := self._unstarted.get(part)):
            is_owner = mark.rank == part
            start, stop = (max(span.start, at + 1), span.stop) if is_owner else (span.start, min(span.stop, at))
            self._unstarted[part] = range(start, stop)

    def _take_last(self, part: int) -> Shard | None:
        """Its last unstarted shard. If there is none, the part is closed."""
        span, begun = self._unstarted.pop(part), self._turns.begun_in(part)
        for at in reversed(span):
            shard = self._split.parts[part][at]
            if shard.number not in begun and not self.setup.receipts.current(shard) and self._take(shard, []):
                self._unstarted[part] = range(span.start, at)
                return shard
        self._turns.close(part)
        return None

    def _take(self, shard: Shard, holders: list[Mark]) -> bool:
        draft = self.draft(shard)
        draft.turn, draft.rivals = 2 if holders else 1, [*draft.rivals, *holders]
        self._claims.pop(shard.number, None)
        return self._claimed(shard, is_own=False).result()

    def _claimed(self, shard: Shard, *, is_own: bool = True) -> Future[bool]:
        if shard.number not in self._claims:
            self._claims[shard.number] = self._claimer.submit(self._claim, shard, is_own)
        return self._claims[shard.number]

    def _claim(self, shard: Shard, is_own: bool) -> bool:
        """The mark comes before the turn, so that a shard that is taken can always be found again."""
        draft, is_won = self.draft(shard), True
        try:
            with contextlib.suppress(ShardFailed):  # A fault of the storage is for the shard's writer to record.
                draft.begin()
                is_won = self._turns.take(self._split.homes[shard.number][0], shard.number, draft.turn, self.place.rank)
        except Overtaken:
            # If another run has done it, the owner's later shards are still its own. The writer will pass over it.
            is_won = is_own and not self._turns.is_taken(self.place.rank, shard.number)
        if not is_won:
            self.end(shard)
        return is_won

    def _marks(self) -> list[Mark]:
        marks = read_marks(self._ledger)
        return sorted(mark for mark in marks if mark.attempt == self.place.attempt and mark.number in self._split.homes)

    def _due_time(self, mark: Mark, seconds_a_byte: float) -> float:
        """By this process's clock."""
        usual = (self._split.shard(mark.number).size + 1) * seconds_a_byte
        return mark.modified - self._storage_clock_lead + usual * _OVERDUE_FACTOR + _OVERDUE_SECONDS

    @cached_property
    def _storage_clock_lead(self) -> float:
        return self._ledger.now() - time.monotonic()
