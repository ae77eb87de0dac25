"""Marks: a rank's word that it is at work on a shard. They are hints, and no locks. One listing reads them all."""

import contextlib
import logging
import re
from typing import NamedTuple

from shardencode.errors import ShardFailed
from shardencode.ledger.commit import basis_of, for_each
from shardencode.ledger.state import Ledger

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\d+)\.(\d+)\.([^.]+)\.(\d+)\.(\d+)\.(\w+)")


class Mark(NamedTuple):
    """It is written before anything is staged, and deleted when the shard has ended. A stopped rank's stays."""

    number: int  # The shard's.
    generation: int  # The commit that its rank hopes to make.
    attempt: str  # The name that the ranks of one start share.
    rank: int  # Who wrote it.
    turn: int  # 1, or 2 if the rank repeats another's shard.
    token: str  # Random, because two runs may have the same attempt and rank.
    modified: float = 0.0  # By the storage's clock.

    @property
    def path(self) -> str:
        return f"working/{self.number:05d}.{self.generation}.{self.attempt}.{self.rank}.{self.turn}.{self.token}"


def read_marks(ledger: Ledger) -> list[Mark]:
    return [
        Mark(int(found[1]), int(found[2]), found[3], int(found[4]), int(found[5]), found[6], entry.modified)
        for name, entry in ledger.entries("working").items()
        if (found := _NAME.fullmatch(name))
    ]


def finish_commits(ledger: Ledger) -> None:
    """Carry out what killed ranks had decided. That needs neither a GPU nor the input."""
    marks = read_marks(ledger)
    latest = ledger.generations() if marks else {}

    def finish(mark: Mark) -> None:
        try:
            basis_of(ledger, mark.number)
        except ShardFailed as failure:
            log.warning("the commit of shard %d cannot be finished: %s", mark.number, failure)
        else:
            delete_mark(ledger, mark)

    for_each(finish, [mark for mark in marks if mark.generation <= latest.get(mark.number, 0)])


def delete_mark(ledger: Ledger, mark: Mark) -> None:
    with contextlib.suppress(ShardFailed):  # One that stays costs the next run a look.
        ledger.delete(mark.path)
