"""Choosing a range of shards from the plan."""

import itertools
import logging

from shardencode.errors import UsageError
from shardencode.ledger.plan import Range, number_ranges, ranges_text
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
    elif gaps := [(before + 1, after - 1) for before, after in itertools.pairwise(numbers) if after - before > 1]:
        log.warning(
            "%s has no shard numbered %s. A brace range would make that an error", source.path, ranges_text(gaps)
        )
    if missing and not source.allow_missing:
        raise UsageError(
            f"{source.path} lacks {len(missing):,} of the shards asked for: {number_ranges(missing)}.\n"
            "Supply them, or go on without them with --set input.allow_missing=true."
        )
    if missing:
        log.info("going on without the missing shards %s", number_ranges(missing))
    return selected
