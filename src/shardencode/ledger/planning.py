"""Bringing the plan up to date with the input, and choosing shards from it."""

import itertools
import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from operator import attrgetter

from shardencode.errors import UsageError
from shardencode.ledger.output import NoOutput, Output
from shardencode.ledger.plan import Range, number_ranges, ranges_text
from shardencode.ledger.state import Receipts
from shardencode.options import build
from shardencode.shard import Shard
from shardencode.sources.base import Source
from shardencode.storage import Entry, Location
from shardencode.storage.base import STATE_FOLDER

log = logging.getLogger(__name__)


def refreshed(planned: list[Shard], source: Source, output_root: str = "", *, adopting: bool = False) -> list[Shard]:
    """The plan for the input as it is now, by number. An output that is being adopted holds no input."""
    listing = source.plan(planned, partial(_without_outputs, source, output_root, adopting))
    plan = {shard.name: replace(shard, absent=True) for shard in planned}
    taken = {shard.number for shard in planned}
    found = [*listing.shards, *(replace(shard, absent=True) for shard in listing.missing if shard.name not in plan)]
    last = max([-1, *taken, *(shard.number for shard in found if shard.name not in plan)])
    in_split = Counter(shard.split for shard in planned)
    for shard in found:
        if shard.name in plan:
            shard.succeed(plan[shard.name])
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
        log.warning("going on without the missing shards %s", number_ranges(missing))
    return selected


def _without_outputs(source: Source, own_root: str, adopting: bool, entries: list[Entry]) -> list[Entry]:
    """Less what outputs in the input's subfolders have written. Other files in those folders are still input."""
    if adopting and own_root.startswith(f"{source.store.root}/"):
        entries = [entry for entry in entries if not source.store.url(entry.name).startswith(f"{own_root}/")]
    marker = f"/{STATE_FOLDER}/manifest.json"
    for folder in [entry.name.removesuffix(marker) for entry in entries if entry.name.endswith(marker)]:
        try:
            output = Output(build(Location, source.access() | {"path": source.store.url(folder)}, "input"))
        except NoOutput:
            continue
        # A file in the way of the job's own output is for the guards to name.
        shards = output.plan if output.root == own_root else _touched(output)
        names = {f"{folder}/{name}" for shard in shards for name in output.sink.names_of(shard)}
        folders = tuple(f"{folder}/{name}/" for name in output.sink.folders())
        rest = [entry for entry in entries if entry.name not in names and not entry.name.startswith(folders)]
        if len(rest) < len(entries):
            log.info("what shardencode wrote in %s is not taken for input", output.root)
        entries = rest
    return entries


def _touched(output: Output) -> list[Shard]:
    ledger = output.ledger
    numbers = {*ledger.receipts().by_number, *ledger.numbers("started"), *ledger.numbers("failed")}
    return [shard for shard in output.plan if shard.number in numbers]
