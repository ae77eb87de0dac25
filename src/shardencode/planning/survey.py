"""The state of every shard, from listings and a bounded number of reads."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

from shardencode.errors import Error
from shardencode.job.building import build_join, build_source, reading_named
from shardencode.job.file import JobFile
from shardencode.ledger.records import ReceiptName
from shardencode.options import RunOptions
from shardencode.output import Chain, Completeness
from shardencode.planning.changes import compare
from shardencode.planning.contents import compare_contents, has_only_a_new_table
from shardencode.planning.input import Input
from shardencode.planning.policy import mention_unreachable
from shardencode.shard import Shard
from shardencode.wording import count_text

log = logging.getLogger(__name__)

T = TypeVar("T")

STATES = ("done", "failed", "stale", "pending")
MOST_COMPARED, _MOST_COMPARED_BYTES = 200, 256 << 20


class Survey:
    """An output beside its input as that is now. It writes nothing."""

    def __init__(self, chain: Chain, input_changes: dict[str, Any], *, reads_all_touched: bool = False) -> None:
        self.chain, self.output = chain, (output := chain.newest)
        file = JobFile(output.manifest["job"], {"input": output.manifest["input"] | input_changes})
        self.source = reading_named(build_source(file), output.manifest["recipe"])
        self.input = Input(self.source, build_join(file), chain.base)
        self.receipts = chain.receipts
        self._reads_all_touched = reads_all_touched
        try:
            self.plan = self._plan_now()
        except Error as error:
            log.warning("stale and new shards cannot be seen without the input: %s", str(error).partition("\n")[0])
            self.plan = output.plan
        if chain.base:  # That needs no input.
            self.plan = chain.base.restamped(self.plan)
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

    def _plan_now(self) -> list[Shard]:
        comparison = compare(self.output.plan, self.input, self.receipts, self.output.root)
        mention_unreachable(comparison)
        touched = list(comparison.touched.values())
        if not self._reads_all_touched:
            del touched[MOST_COMPARED:]
            sizes = (0 if has_only_a_new_table(comparison, shard, self.receipts) else shard.size for shard in touched)
            totals = itertools.accumulate(sizes)
            touched = touched[: sum(total <= _MOST_COMPARED_BYTES for total in totals)]
        list(compare_contents(comparison, touched, self.input, RunOptions(), self.output.ledger, self.receipts))
        if comparison.touched:
            log.warning(
                "the input of %s has a new mtime, ETag or joined table, and is taken to be the same. `prepare` checks",
                count_text(len(comparison.touched), "finished shard"),
            )
        return comparison.plan

    def numbers(self, state: str) -> list[int]:
        return [number for number, its_state in self.states.items() if its_state == state]

    def require_finished(self) -> None:
        if self.chain.base:
            self.chain.require_finished("Run the job first.")
        self.completeness.require("Run the job first.")

    @cached_property
    def base(self) -> "Survey | None":
        """Of the output that this one extends, beside its own input."""
        return Survey(self.chain.base, {}, reads_all_touched=self._reads_all_touched) if self.chain.base else None

    def chained(self) -> list["Survey"]:
        """Oldest first."""
        return [*(self.base.chained() if self.base else ()), self]


def spread(items: Sequence[T], most: int) -> list[T]:
    """All of them, or that many at even steps."""
    return list(items) if len(items) <= most else [items[at * len(items) // most] for at in range(most)]
