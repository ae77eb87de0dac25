"""The state of every shard, from listings alone."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from shardencode.errors import Error
from shardencode.ledger.output import Output
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.planning import refreshed
from shardencode.ledger.state import ReceiptName
from shardencode.shard import Shard

log = logging.getLogger(__name__)

T = TypeVar("T")

STATES = ("done", "failed", "stale", "pending")


class Survey:
    def __init__(self, output: Output, input_changes: dict[str, Any]) -> None:
        self.output = output
        self.source = output.source(input_changes)
        try:
            self.plan = refreshed(output.plan, self.source, output.root)
        except Error as error:
            log.warning("stale and new shards cannot be seen without the input: %s", str(error).partition("\n")[0])
            self.plan = output.plan
        self.receipts = output.ledger.receipts()
        failed = output.ledger.numbers("failed")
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
