"""The state of every shard, from listings and a bounded number of reads."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from shardencode.errors import Error
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.records import ReceiptName
from shardencode.planning.changes import compare
from shardencode.planning.contents import compare_contents
from shardencode.planning.output import Output
from shardencode.planning.policy import mention_unreachable
from shardencode.run_options import RunOptions
from shardencode.shard import Shard
from shardencode.text import count_text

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
        self.failed = failed = output.ledger.failed()
        self.done: list[tuple[Shard, ReceiptName]] = []
        self.states: dict[int, str] = {}
        for shard in self.plan:
            if receipt := self.receipts.current(shard):
                self.done.append((shard, receipt))
                state = "done"
            elif shard.absent and self.source.allow_missing:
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
        self.receipts.refuse_unplanned(self.plan, self.output.root)
        if left := self.total - len(self.done):
            raise Error(
                f"{self.output.root} is unfinished: {left:,} of {self.total:,} shards are not done. "
                f"Run the job first.{self.absence_text()}"
            )

    def absence_text(self) -> str:
        """A run would not finish these."""
        numbers = [s.number for s in self.plan if s.absent and self.states[s.number] not in ("done", "missing")]
        way_out = "Give one that has them or, to go without them, --set input.allow_missing=true."
        return f"\nThe latest --input lacks the shards {number_ranges(numbers)}. {way_out}" if numbers else ""


def spread(items: Sequence[T], most: int) -> list[T]:
    """All of them, or that many at even steps."""
    return list(items) if len(items) <= most else [items[at * len(items) // most] for at in range(most)]
