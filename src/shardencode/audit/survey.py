"""The state of every shard of a stored plan. The input is looked at, and is never planned again."""

import itertools
import logging
from collections import Counter
from functools import cached_property
from typing import Any

from shardencode.errors import Error, first_line
from shardencode.ledger.records import ReceiptName
from shardencode.output import Chain, Completeness
from shardencode.planning.changes import Change, compare
from shardencode.planning.contents import ContentCheck
from shardencode.planning.input import Input
from shardencode.shard import Shard

log = logging.getLogger(__name__)

STATES = ("done", "failed", "stale", "pending")
MOST_COMPARED, _MOST_COMPARED_BYTES = 200, 256 << 20


class Survey:
    """An output beside the files that its finished shards were made from. It writes nothing."""

    def __init__(self, chain: Chain, input_changes: dict[str, Any], *, is_thorough: bool = False) -> None:
        """Unless it `is_thorough`, it reads a bounded part of the input, and counts what is left as unchecked."""
        self.chain, self.output, self.receipts = chain, (output := chain.newest), chain.receipts
        self._input_keys, self._is_thorough = output.manifest["input"] | input_changes, is_thorough
        self.contents: ContentCheck | None = None
        self.gone: set[int] = set()  # Finished shards whose input is not there.
        self.unchecked: set[int] = set()  # Finished shards whose input is touched, and was not compared.
        self.plan = self._plan_beside_input()
        allow_missing = bool(self._input_keys.get("allow_missing"))
        self.completeness = Completeness(output.root, self.plan, self.receipts, allow_missing=allow_missing)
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

    @cached_property
    def input(self) -> Input:
        return Input.of_output(self.output.manifest, self._input_keys, self.chain.base)

    @cached_property
    def base(self) -> "Survey | None":
        """Of the output that this one extends, beside its own input."""
        return Survey(self.chain.base, {}, is_thorough=self._is_thorough) if self.chain.base else None

    def chained(self) -> list["Survey"]:
        """Oldest first."""
        return [*(self.base.chained() if self.base else ()), self]

    def numbers(self, state: str) -> list[int]:
        return [number for number, its_state in self.states.items() if its_state == state]

    def require_finished(self) -> None:
        if self.chain.base:
            self.chain.require_finished("Run the job first.")
        self.completeness.require("Run the job first.")

    def _plan_beside_input(self) -> list[Shard]:
        plan, receipts = self.chain.plan, self.receipts
        encoded = [shard for shard in plan if receipts.of(shard)]
        finished = {shard.number for shard in encoded if receipts.current(shard)}
        try:
            comparison = compare(encoded, self.input.look(encoded), receipts) if encoded else None
            if comparison:
                self.contents = ContentCheck(comparison, self.input, self.output, receipts, self.input.source.run)
                self._settle(self.contents, comparison.touched)
        except Error as error:
            log.info("the input cannot be looked at: %s", first_line(error))
            comparison, self.contents = None, None
        if not comparison:
            self.gone = finished
            return plan
        self.gone = finished & {shard.number for shard in comparison.shards(Change.GONE, Change.OUT_OF_REACH)}
        self.unchecked = finished & comparison.touched.keys()
        return [comparison.now.get(shard.number, shard) for shard in plan]

    def _settle(self, contents: ContentCheck, touched: dict[int, Shard]) -> None:
        def affordable() -> list[Shard]:
            shards = list(touched.values())[:MOST_COMPARED]
            totals = itertools.accumulate(map(contents.bytes_to_read, shards))
            return shards[: sum(total <= _MOST_COMPARED_BYTES for total in totals)]

        if self._is_thorough or len(affordable()) == len(touched):
            contents.settle_cheaply()
        else:
            contents.settle_by_size()
        list(contents.read(list(touched.values()) if self._is_thorough else affordable()))
