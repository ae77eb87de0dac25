"""The input of an output that extends another: the same shards, and in each the same samples in the same order."""

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from shardencode.errors import ShardFailed, UsageError
from shardencode.job import Job
from shardencode.job.file import JobFile
from shardencode.ledger.plan import number_ranges
from shardencode.media.reads import Read
from shardencode.options import build, keys_of
from shardencode.output import UNFINISHED, Chain, NoOutput, beside
from shardencode.planning.stored_filters import Verdicts
from shardencode.reasons import Reason
from shardencode.sample import Record
from shardencode.shard import NO_INPUT, Shard
from shardencode.sources.base import Listing, Records, Restart, Sieve, Source
from shardencode.storage import Location
from shardencode.storage.local import explained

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


def take_input_of(extended: str, file: JobFile) -> None:
    """For the keys that the job does not set. Those that belong to a caption or a table stay with it."""
    access = {key: value for key, value in file.section("output").items() if key in keys_of(Location)}
    stored = open_extended(build(Location, access | {"path": extended}, "output")).encoded.manifest["input"]
    own, left = file.section("input"), set[str]()
    if "text" in own:
        left.add("missing_text")
    if "join" in own or "text" in own or "text" not in stored:
        left |= {"join", "join_key"}
    if own.get("type", stored["type"]) == stored["type"]:
        file.table["input"] = {key: value for key, value in stored.items() if key not in left} | own


def listing_beside(base: Chain, source: Source, without_outputs: Sieve) -> Listing:
    """What the input has of the extended output's shards. Whatever else it has is not listed."""
    listing = source.plan(base.encoded.plan, without_outputs)
    found = {shard.name: shard for shard in listing.shards}
    listing.shards, listing.missing = [], []
    for extended in _extensible(base):
        shard = found.get(extended.name, extended)
        (listing.missing if shard is extended else listing.shards).append(_beside(base, extended, shard))
    if not listing.shards and not listing.unreachable:
        raise listing.nothing_there or UsageError(
            f"{source.path} has none of the shards of {base.root}, which was made from "
            f"{base.newest.manifest['input']['path']}. Correct --input."
        )
    return listing


def listing_without_input(base: Chain) -> Listing:
    return Listing([_beside(base, shard, replace(shard, fingerprint=NO_INPUT)) for shard in _extensible(base)])


def _extensible(base: Chain) -> list[Shard]:
    return [shard for shard in base.plan if shard.number not in base.completeness.excused]


def _beside(base: Chain, extended: Shard, found: Shard) -> Shard:
    ours = replace(found.fingerprint, base=base.stamp(extended.number), table="", retries=0, quota="")
    return replace(
        extended, size=found.size, part=found.part, fingerprint=ours, absent=False, moved_from=[], skips_checked=""
    )


def require_extensible(base: Chain, shards: list[Shard]) -> None:
    if numbers := [shard.number for shard in shards if shard.fingerprint.base == UNFINISHED]:
        raise UsageError(
            f"{base.root} has not finished the shards {number_ranges(numbers)}, so they cannot be extended.\n"
            "Run its job first, or choose finished shards with --start-shard and --end-shard."
        )


def require_its_captions(base: Chain, source: Source, columns: Collection[str]) -> None:
    """With the base's list of captions and without its table, every sample would fall back to its old one."""
    was, text = base.encoded.manifest["input"], source.text
    if not (isinstance(text, list) and was.get("join") and was.get("text") == text):
        return
    read, first = Read("text", tuple(text)), next(iter(base.finished(allow_unfinished=True)), None)
    parts = [part for part in base.parts(first) if part.output is base.encoded] if first else []
    joined = [name for part in parts for name in part.receipt["input"].get("joined", {}) if read.covers(name)]
    if joined and any(each.covers(joined[0]) for each in source.reads) and not any(map(read.covers, columns)):
        raise UsageError(
            f"{base.root} took its captions from the column {joined[0]} of {was['join']}, which this job lacks.\n"
            "Add that column to this job's input.join, or name another input.text."
        )


def records_beside(
    base: Chain, shard: Shard, judge: Callable[[Shard], Verdicts], read: Callable[[list[str]], Records]
) -> Iterator[Record | Restart]:
    """One for each sample of the extended shard. `read` is given the keys that are kept, if there are any."""
    if shard.number not in base.done or shard.fingerprint.base != base.stamp(shard.number):
        raise ShardFailed(f"{base.root} is encoding it again. Run again when that has ended.")
    verdicts, at = judge(shard), 0
    kept = [key for key, rejecter in verdicts if not rejecter]
    for record in _in_order(kept, read(kept)) if kept else ():
        while isinstance(record, Record) and verdicts[at][1]:
            yield Record(verdicts[at][0], {}, record.position, filtered=verdicts[at][1])
            at += 1
        at = at + 1 if isinstance(record, Record) else 0
        yield record
    yield from (Record(key, {}, 1.0, filtered=rejecter) for key, rejecter in verdicts[at:])


def _in_order(keys: list[str], records: Records) -> Iterator[Record | Restart]:
    """One for each key. An adopted tar may hold them in another order than the input."""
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
