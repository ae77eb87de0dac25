"""The input of an output that extends another: the same shards, and in each the same samples in the same order."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shardencode.errors import ShardFailed, UsageError
from shardencode.job import Job
from shardencode.ledger.plan import number_ranges
from shardencode.output import UNFINISHED, Chain, NoOutput, beside
from shardencode.reasons import Reason
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import Listing, Restart, Sieve, Source
from shardencode.storage import Location
from shardencode.storage.local import explained

_Records = Iterable[Record | Restart]

_HELD_IN_MEMORY = 64 << 20


def open_base(job: Job) -> Chain | None:
    if job.extends is None:
        return None
    base = open_extended(beside(job.sink, job.extends))
    if any(output.root == job.sink.store.root for output in base.outputs):
        raise UsageError(f"{job.sink.store.root} cannot extend itself. Give the new fields an --output of their own.")
    return base


def open_extended(location: Location) -> Chain:
    try:
        return Chain(location)
    except NoOutput:
        raise UsageError(
            f"output.extends names {location.path}, which is not an output of shardencode.\n"
            "Correct it or, for the tars of an earlier script, first run `shardencode verify JOB --adopt`."
        ) from None


def listing_beside(base: Chain, source: Source, without_outputs: Sieve) -> Listing:
    """What the input has of the extended output's shards. Whatever else it has is not listed."""
    listing = source.plan(base.newest.plan, without_outputs)
    found = {shard.name: shard for shard in listing.shards}
    listing.shards, listing.missing = [], []
    for extended in base.plan:
        if extended.number in base.completeness.excused:
            continue
        shard = found.get(extended.name, extended)
        fingerprint = replace(shard.fingerprint, base=base.stamp(extended.number), table="", retries=0)
        own = replace(
            extended,
            size=shard.size,
            part=shard.part,
            fingerprint=fingerprint,
            absent=False,
            moved_from=[],
            skips_checked="",
        )
        (listing.missing if shard is extended else listing.shards).append(own)
    if not listing.shards and not listing.unreachable:
        raise listing.nothing_there or UsageError(
            f"{source.path} has none of the shards of {base.root}, which was made from "
            f"{base.newest.manifest['input']['path']}. Correct --input."
        )
    return listing


def require_extensible(base: Chain, shards: list[Shard]) -> None:
    if numbers := [shard.number for shard in shards if shard.fingerprint.base == UNFINISHED]:
        raise UsageError(
            f"{base.root} has not finished the shards {number_ranges(numbers)}, so they cannot be extended.\n"
            "Run its job first, or choose finished shards with --start-shard and --end-shard."
        )


def records_beside(
    base: Chain, shard: Shard, records: _Records, check: Callable[[], None]
) -> Iterator[Record | Restart]:
    """One for each sample of the extended shard. An adopted tar may hold them in another order than the input."""
    if shard.number not in base.done or shard.fingerprint.base != base.stamp(shard.number):
        raise ShardFailed(f"{base.root} is encoding it again. Run again when that has ended.")
    check()
    keys = [key for key, _ in base.samples(base.done[shard.number], ())]
    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY) as spool:
        early: dict[str, int] = {}  # Where the spool has each record that came before its turn.
        wanted, problems, at = set(keys), dict[str, Reason | str](), 0

        def held(key: str) -> Record:
            spool.seek(early.pop(key))
            record: Record = pickle.load(spool)
            return record

        for record in records:
            if isinstance(record, Restart):
                early, wanted, problems, at = {}, set(keys), {}, 0
                yield record
            elif record.key in wanted and record.problem:  # A later record with this key may be the stored one.
                problems[record.key] = record.problem
            elif record.key in wanted:
                wanted.remove(record.key)
                if record.key != keys[at]:
                    with explained("sort a shard in", tempfile.gettempdir()):
                        early[record.key] = spool.seek(0, 2)
                        pickle.dump(record, spool)
                    continue
                yield record
                while (at := at + 1) < len(keys) and keys[at] in early:
                    yield held(keys[at])
        for key in keys[at:]:
            yield held(key) if key in early else Record(key, {}, 1.0, problems.get(key, "not in the input any more"))
