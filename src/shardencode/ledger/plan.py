"""The list of shards. It only grows, and no shard is ever renumbered."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

from shardencode.errors import UsageError, some
from shardencode.ledger.state import Ledger, Receipts
from shardencode.shard import Shard
from shardencode.sources.base import Source

log = logging.getLogger(__name__)

_COLUMNS = ("number", "name", "size", "fingerprint", "split", "ordinal", "absent", "part")


@dataclass(frozen=True)
class Range:
    """Shard numbers, inclusive. Without a start, all."""

    start: int | None = None
    end: int | None = None

    def __contains__(self, number: int) -> bool:
        return (self.start or 0) <= number and (self.end is None or number <= self.end)

    def overlaps(self, other: "Range") -> bool:
        return max(self.start or 0, other.start or 0) in self and max(self.start or 0, other.start or 0) in other

    def __str__(self) -> str:
        return "all shards" if self.end is None else f"shards {self.start or 0} to {self.end}"


def read_plan(ledger: Ledger) -> list[Shard]:
    state = ledger.read("plan") or {"columns": (), "shards": ()}
    return [Shard(**dict(zip(state["columns"], row, strict=True))) for row in state["shards"]]


def write_plan(ledger: Ledger, shards: list[Shard]) -> None:
    ledger.write("plan", {"columns": _COLUMNS, "shards": list(map(attrgetter(*_COLUMNS), shards))})


def refreshed(planned: list[Shard], source: Source) -> list[Shard]:
    """The plan for the input as it is now, by number."""
    listing = source.plan(planned)
    plan = {shard.name: replace(shard, absent=True) for shard in planned}
    taken = {shard.number for shard in planned}
    found = [*listing.shards, *(replace(shard, absent=True) for shard in listing.missing if shard.name not in plan)]
    last = max([-1, *taken, *(shard.number for shard in found if shard.name not in plan)])
    in_split = Counter(shard.split for shard in planned)
    for shard in found:
        if shard.name in plan:
            shard.number, shard.ordinal = plan[shard.name].number, plan[shard.name].ordinal
        else:
            if shard.number < 0 or shard.number in taken:
                shard.number = last = last + 1
            taken.add(shard.number)
            in_split[shard.split] += 1
            shard.ordinal = in_split[shard.split]
        plan[shard.name] = shard
    return sorted(plan.values(), key=attrgetter("number"))


def select(plan: list[Shard], asked: Range, source: Source, receipts: Receipts) -> list[Shard]:
    """The input's shards in the range. One that should be there and is not is an error, unless it is done."""
    in_range = [shard for shard in plan if shard.number in asked]
    selected = [shard for shard in in_range if not shard.absent or receipts.current(shard)]
    if not selected:
        present = number_ranges(shard.number for shard in plan if not shard.absent)
        raise UsageError(
            f"{source.path} has none of {asked}: its numbers are {present}.\nCorrect --start-shard and --end-shard."
        )
    missing = [s.number for s in in_range if s.absent and not receipts.current(s) and source.covers(s)]
    first, last = in_range[0].number, in_range[-1].number
    known = {shard.number for shard in in_range}
    if asked.end is not None and asked.end - (asked.start or 0) < 10_000_000:
        first = first if asked.start is None else asked.start
        missing += [number for number in range(first, asked.end + 1) if number not in known]
    elif len(known) < last - first + 1 < 2 * len(known):
        gaps = (number for number in range(first, last) if number not in known)
        log.warning("%s has no shard numbered %s", source.path, number_ranges(gaps))
    if missing and not source.allow_missing:
        raise UsageError(
            f"{source.path} lacks {len(missing):,} of the shards asked for: {number_ranges(missing)}.\n"
            "Supply them, or go on without them with --set input.allow_missing=true."
        )
    if missing:
        log.warning("going on without the missing shards %s", number_ranges(missing))
    return selected


def number_ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return some((f"{first}-{last}" if last > first else first for first, last in runs), 50)
