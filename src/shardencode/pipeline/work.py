"""Which shards a rank does. This is a fixed list, and `cluster/sharing.py` lets ranks take over from each other."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from shardencode.errors import ShardFailed
from shardencode.ledger.draft import Draft
from shardencode.ledger.marks import Mark, read_marks
from shardencode.planning.setup import Setup
from shardencode.shard import Shard


@dataclass(frozen=True)
class Place:
    """Which rank this is, and what it was given."""

    attempt: str  # The name that the ranks of one start share.
    rank: int = 0  # Its number among them.
    ranks: int = 1  # How many they are.
    local_rank: int = 0  # Its number on its machine.
    cpus: int | None = None  # How many are its own, if the scheduler says.
    was_given_gpu: bool = False  # Then it must not fall back to the CPU.


class Work:
    """The rank does its `own` shards, then those that `take_unstarted` gives, and then those of `take_overdue`."""

    def __init__(self, setup: Setup, shards: list[Shard], place: Place) -> None:
        self.setup, self.shards, self.place = setup, shards, place
        self.done_before = len(setup.selected) - len(shards)  # Of its part.
        self._drafts: dict[int, Draft] = {}

    def own(self) -> Iterator[Shard]:
        """For the thread that reads ahead, so nothing is claimed here."""
        return iter(self.shards)

    def may_begin(self, shard: Shard) -> bool:
        """Asked just before the shard's first batch."""
        return True

    def nearly_done(self) -> None:
        """The encoders will soon want the next shard."""

    def take_unstarted(self) -> Shard | None:
        return None

    def take_overdue(self, beat: Callable[[], None]) -> Shard | None:
        """This may wait for one."""
        return None

    def draft(self, shard: Shard) -> Draft:
        """The same one until the shard has ended."""
        ledger, place = self.setup.ledger, self.place
        if shard.number not in self._drafts:
            draft = Draft(ledger, shard, self.setup.receipts.of(shard), place.attempt, place.rank)
            draft.rivals = self._earlier_marks.get(shard.number, [])
            self._drafts[shard.number] = draft
        return self._drafts[shard.number]

    def end(self, shard: Shard, *, is_done: bool = False) -> None:
        """This rank has finished the shard, or else it has failed or is another rank's."""
        if draft := self._drafts.pop(shard.number, None):
            draft.end()

    @cached_property
    def _earlier_marks(self) -> dict[int, list[Mark]]:
        marks = defaultdict(list)
        with contextlib.suppress(ShardFailed):  # They only tell where there is something to clear away.
            for mark in read_marks(self.setup.ledger):
                marks[mark.number].append(mark)
        return marks
