"""What came of a rank's shards."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from shardencode.errors import Error
from shardencode.ledger.records import Receipt
from shardencode.pipeline.work import Work
from shardencode.sample import reasons
from shardencode.shard import Shard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Committed:
    """A shard that this rank has finished."""

    shard: Shard  # As the plan has it.
    receipt: Receipt  # As it is stored.
    position: float  # How much of the shard was read, from 0 to 1. Only a dry run stops short.
    row_totals: Counter[str]  # The sum of each output that a `Saving` counts rows by.


@dataclass
class Outcome:
    """Totals over the shards that this rank has finished."""

    done: int = 0  # Shards.
    taken_over: int = 0  # Of those, the ones from other ranks' parts.
    failed: list[str] = field(default_factory=list)  # The names of the shards that it could not finish.
    written: int = 0  # Samples.
    skipped: Counter[str] = field(default_factory=Counter)  # Samples, by reason.
    filtered: Counter[str] = field(default_factory=Counter)  # Samples, by filter.
    example_skip: tuple[str, str] | None = None  # The first one's key and full reason.
    notes: Counter[str] = field(default_factory=Counter)  # What was odd, and kept.
    amounts: Counter[str] = field(default_factory=Counter)  # As the receipts have them.
    copied: Counter[str] = field(default_factory=Counter)  # Likewise.
    stored_bytes: int = 0  # Of the shards' files.
    seconds: float = 0.0  # From the first read to the last commit.
    steady_rate: float | None = None  # Samples a second after the first batch.
    device: str = ""  # Its name.
    device_bytes: int | None = None  # The most of a GPU's memory that was in use.
    workers: int = 0  # How many processes prepared samples.


class Totals:
    """Adds each shard to an Outcome, from the thread that ends it."""

    def __init__(self, work: Work, outcome: Outcome, on_done: Callable[[Committed], None]) -> None:
        self._outcome, self._on_done, self._limit = outcome, on_done, work.setup.job.run.max_failed_in_row
        self._order = {shard.number: at for at, shard in enumerate(work.shards)}
        self._failed_at: set[int] = set()
        self._lock = threading.Lock()

    def add(self, committed: Committed) -> None:
        outcome, receipt = self._outcome, committed.receipt
        with self._lock:
            outcome.done += 1
            outcome.taken_over += committed.shard.number not in self._order
            outcome.written += receipt["written"]
            outcome.skipped += reasons(receipt["skipped"])
            outcome.filtered.update(receipt.get("filtered", {}))
            outcome.example_skip = outcome.example_skip or next(iter(receipt["skipped"]), None)
            outcome.notes.update(receipt["notes"])
            outcome.amounts.update(receipt.get("amounts", {}))
            outcome.copied.update(receipt.get("copied", {}))
            outcome.stored_bytes += sum(file["size"] for file in receipt["files"])
            self._on_done(committed)

    def add_failure(self, shard: Shard, message: str) -> None:
        """Raise if too many neighbours have now failed. Shards may end out of order."""
        outcome = self._outcome
        with self._lock:
            log.error("%s", message)
            outcome.failed.append(shard.name)
            first = last = self._order.get(shard.number, len(self._order) + outcome.done + len(outcome.failed))
            self._failed_at.add(first)
            while first - 1 in self._failed_at:
                first -= 1
            while last + 1 in self._failed_at:
                last += 1
        if last - first + 1 >= self._limit:
            raise Error(
                f"{self._limit} shards in a row failed, so this rank stops. The limit is run.max_failed_in_row."
            )
