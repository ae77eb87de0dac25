"""Choosing a range of shards from the plan."""

import itertools
import logging
import re

from shardencode.errors import UsageError
from shardencode.ledger.plan import Range, number_ranges
from shardencode.ledger.state import Receipts
from shardencode.shard import Shard
from shardencode.sources.base import Source

log = logging.getLogger(__name__)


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
    numbers = [shard.number for shard in in_range]
    if asked.end is not None and asked.end - (asked.start or 0) < 10_000_000:
        missing += set(range(numbers[0] if asked.start is None else asked.start, asked.end + 1)).difference(numbers)
    else:
        missing += _gaps(in_range, source)
    if missing and not source.allow_missing:
        raise UsageError(
            f"{source.path} lacks {len(missing):,} of the shards asked for: {number_ranges(missing)}.\n"
            "Supply them, or go on without them with --set input.allow_missing=true."
        )
    if missing:
        log.info("going on without the missing shards %s", number_ranges(missing))
    return selected


def _gaps(shards: list[Shard], source: Source) -> list[int]:
    """The numbers that a series of files lacks. Numbers that are further apart than not, such as ids, are no series."""
    pairs = [(before, after) for before, after in itertools.pairwise(shards) if after.number - before.number > 1]
    if sum(after.number - before.number - 1 for before, after in pairs) > len(shards):
        return []

    def next_name(shard: Shard) -> str:
        name, number = source.url(shard).removeprefix(f"{source.store.root}/"), str(shard.number + 1)
        return re.sub(rf"(?<!\d)0*{shard.number}(?!\d)", lambda found: number.zfill(len(found[0])), name)

    lacking = ((before, after) for before, after in pairs if source.would_read([next_name(before)]))
    return [number for before, after in lacking for number in range(before.number + 1, after.number)]
