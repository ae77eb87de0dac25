"""The state of every shard, from listings and a bounded number of reads."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from shardencode.errors import Error
from shardencode.ledger.records import ReceiptName
from shardencode.options import RunOptions
from shardencode.planning.changes import compare
from shardencode.planning.completeness import Completeness
from shardencode.planning.contents import compare_contents
from shardencode.planning.output import Output
from shardencode.planning.policy import mention_unreachable
from shardencode.shard import Shard
from shardencode.wording import count_text

log = logging.getLogger(__name__)

T = TypeVar("T")

STATES = ("done", "failed", "stale", "pending")
MOST_COMPARED, _MOST_COMPARED_BYTES = 200, 256 << 20


class Survey:
    """An output beside its input as that is now. It writes nothing."""

    def __init__(self, output: Output, input_changes: dict[str, Any], *, reads_all_touched: bool = False) -> None:
        self.output = output
        self.source = output.source(input_changes)
        self.receipts = output.ledger.receipts()
        try:
            self.plan = self._plan_now(reads_all_touched)
        except Error as error:
            log.warning("stale and new shards cannot be seen without the input: %s", str(error).partition("\n")[0])
            self.plan = output.plan
        self.completeness = Completeness(output.root, self.plan, self.receipts, allow_missing=self.source.allow_missing)
        self.failed = failed = output.ledger.failed()
        self.done: list[tuple[Shard, ReceiptName]] = []
        self.states: dict[int, str] = {}
        for shard in self.plan:
            if receipt := self.receipts.current(shard):
                self.done.append((shard, receipt))
                state = "done"
            elif shard.number in self.completeness.excused:
                state = "missing"
            else:
                state = "stale" if self.receipts.of(shard) else "failed" if shard.number in failed else "pending"
            self.states[shard.number] = state
        self.counts = Counter(self.states.values())
        self.total = len(self.plan) - self.counts["missing"]

    def _plan_now(self, reads_all_touched: bool) -> list[Shard]:
        comparison = compare(self.output.plan, self.source, self.receipts, self.output.root)
        mention_unreachable(comparison)
        touched = list(comparison.touched.values())
        if not reads_all_touched:
            totals = itertools.accumulate(shard.size for shard in touched[:MOST_COMPARED])
            touched = touched[: sum(total <= _MOST_COMPARED_BYTES for total in totals)]
        list(compare_contents(comparison, touched, self.source, RunOptions(), self.output.ledger, self.receipts))
        if comparison.touched:
            log.warning(
                "the input of %s has a new mtime or ETag, and is taken to be the same. `prepare` compares its content",
                count_text(len(comparison.touched), "finished shard"),
            )
        return comparison.plan

    def numbers(self, state: str) -> list[int]:
        return [number for number, its_state in self.states.items() if its_state == state]

    def require_finished(self) -> None:
        self.completeness.require("Run the job first.")


def spread(items: Sequence[T], most: int) -> list[T]:
    """All of them, or that many at even steps."""
    return list(items) if len(items) <= most else [items[at * len(items) // most] for at in range(most)]
