"""What a run does about a changed input: it encodes the new and changed shards, and keeps all others.

It stops first where that would replace the output with another dataset's, erase it, or store samples twice.
"""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator

from shardencode.errors import ShardFailed, UsageError
from shardencode.ledger.plan import Range, number_ranges, write_plan
from shardencode.ledger.records import Receipt
from shardencode.ledger.state import FORMAT, Receipts
from shardencode.options import RunOptions
from shardencode.output import Output
from shardencode.planning.changes import Change, Comparison
from shardencode.planning.contents import Contents
from shardencode.planning.input import Input
from shardencode.planning.older_receipts import stored_among
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import Restart, Source
from shardencode.storage import in_parallel
from shardencode.wording import count_text, size_text, spread

log = logging.getLogger(__name__)

_SAVE_SECONDS = 60
_READ_WHOLE, _MOST_GONE, _OLDER_GONE = 4, 2000, 4


def settle_changes(comparison: Comparison, asked: Range, input: Input, output: Output, receipts: Receipts) -> None:
    """Decide by their content about the touched shards in the range, or raise."""
    source = input.source
    contents = Contents(comparison, input, output, receipts, source.run)
    contents.settle_cheaply()
    if not input.base:  # An extension's input is compared with that of the first output.
        _refuse_other_dataset(comparison, source, receipts, output.root)
    if touched := [shard for number, shard in comparison.touched.items() if number in asked]:
        _compare_whole(contents, touched, comparison, output)
    if not input.base:
        _refuse_other_dataset(comparison, source, receipts, output.root)
        _refuse_erasing(comparison, source, receipts)
        _refuse_storing_twice(comparison, input, output, receipts, source.run)
    if comparison.unreachable:
        log.warning(
            "the shards %s stay as they are, because input such as %s cannot be reached. "
            "Restore it or mount its disk. If it is gone for good, remove any link or row that names it",
            number_ranges(comparison.unreachable),
            next(iter(comparison.unreachable.values())),
        )


def _compare_whole(contents: Contents, shards: list[Shard], comparison: Comparison, output: Output) -> None:
    """This may take hours, so the stored plan keeps those that were found to be the same as it goes."""
    count, size = count_text(len(shards), "shard"), size_text(sum(map(contents.bytes_to_read, shards)))
    log.info("comparing the content of %s (%s to read) with a new mtime, ETag or joined table", count, size)
    same, saved = dict[int, Shard](), time.monotonic()
    for done, (shard, change) in enumerate(zip(shards, contents.read(shards), strict=True), 1):
        if change is Change.SAME:
            same[shard.number] = comparison.now[shard.number]
        if time.monotonic() - saved > _SAVE_SECONDS:
            if output.manifest["format"] == FORMAT:  # An older one may yet be refused, and must then be as it was.
                write_plan(output.ledger, list((comparison.before | same).values()))
            log.info("compared %s of %s", f"{done:,}", count)
            saved = time.monotonic()
    log.info("%s of them had the same samples as before", f"{len(same):,}")


def _refuse_other_dataset(comparison: Comparison, source: Source, receipts: Receipts, root: str) -> None:
    found = comparison.shards(Change.SAME, Change.CHANGED, Change.REPLACED, Change.TOUCHED)
    finished = [shard for shard in found if receipts.current(comparison.before[shard.number])]
    replaced = [shard for shard in finished if comparison.changes[shard.number] is Change.REPLACED]
    if len(replaced) <= len(finished) / 2:
        return
    has_shrunk = source.has_lost(_gone(comparison, receipts))
    differ = f"{len(replaced):,} of the {len(finished):,} finished shards that {source.path} has differ there"
    if (len(replaced) > 1 or has_shrunk) and any(map(comparison.has_moved, replaced)):
        raise UsageError(
            f"{root} was encoded from another input: {differ}, and a run would replace them.\n"
            "Correct --input, or use another --output."
        )
    if has_shrunk and not source.allow_missing:
        raise UsageError(
            f"{differ}, and others are gone. If it was repacked, samples would be stored twice in {root}.\n"
            "Use another --output or, if no sample changed its shard, --set input.allow_missing=true."
        )


def _refuse_erasing(comparison: Comparison, source: Source, receipts: Receipts) -> None:
    """A deleted image leaves the output too, and an empty mount point looks like many of them."""
    counts = {
        number: (source.sample_count(shard), source.sample_count(comparison.now[number]))
        for number, shard in comparison.before.items()
        if receipts.has_samples(shard)
    }
    before, now = (sum(pair[side] for pair in counts.values()) for side in (0, 1))
    emptied = [number for number, (had, has) in counts.items() if had and not has]
    if (emptied or now < before / 2) and not source.allow_missing:
        wholly = f", and empty the shards {number_ranges(emptied)}" if emptied else ""
        raise UsageError(
            f"{source.path} lacks {before - now:,} of the {before:,} samples that this output was made from, "
            f"so a run would erase them{wholly}.\nRestore them or, if that is meant, --set input.allow_missing=true."
        )


def _refuse_storing_twice(
    comparison: Comparison, input: Input, output: Output, receipts: Receipts, run: RunOptions
) -> None:
    """A finished shard outlives its input, whose samples may come back in a renamed or a repacked file.

    Such a shard's first sample is looked for at the start of each new file of its size, and all through a few others.
    """
    arrivals = [shard for shard in comparison.shards(Change.NEW, Change.REPLACED) if not receipts.current(shard)]
    gone = [shard for shard in _gone(comparison, receipts) if receipts.has_samples(shard)] if arrivals else []
    if not gone or not input.source.has_lost(gone):
        return
    sizes = {shard.size for shard in gone} & {shard.size for shard in arrivals}
    gone.sort(key=lambda shard: (shard.size not in sizes, comparison.before[shard.number].absent))
    gone = gone[: sum(shard.size in sizes for shard in gone) + _MOST_GONE]
    read = in_parallel(lambda shard: output.ledger.read_if_sound(receipts.of(shard)[0].path, Receipt), gone)
    by_first: dict[str, Shard] = {}
    older: list[tuple[Shard, Receipt]] = []
    for shard, receipt in zip(gone, read, strict=True):
        if receipt and "first" in receipt["input"]:
            by_first[receipt["input"]["first"]] = shard
        elif receipt:
            older.append((shard, receipt))
    whole = {shard.number for shard in spread(arrivals, _READ_WHOLE)}

    def original_of(shard: Shard) -> Shard | None:
        with contextlib.suppress(ShardFailed):  # Encoding it will name the cause.
            records = (r for r in input.read(shard, run, Counter()) if isinstance(r, Record) and r.fields)
            most = 0 if not by_first else None if shard.number in whole else 1
            for mark in map(input.checksums(shard).mark, itertools.islice(records, most)):
                if mark in by_first:
                    return by_first[mark]
            alike = [pair for pair in older if pair[0].size == shard.size]
            for old, receipt in (alike or (older if shard.number in whole else []))[:_OLDER_GONE]:
                again, decoding = _as_if_named(old, input, shard, run), input.source.decoding(run)
                shared, is_contradicted = stored_among(output, old, receipt, again, decoding)
                if shared and not is_contradicted:
                    return old
        return None

    suspects = [shard for shard in arrivals if shard.number in whole or shard.size in sizes]
    for shard, old in zip(suspects, in_parallel(original_of, suspects, 8), strict=True):
        if old:
            raise UsageError(
                f"{input.source.url(shard)} holds samples of {old.name}, which is finished in {output.root}, "
                "so they would be stored twice.\nIf the input was renamed or repacked, give it as it was, "
                "or use another --output."
            )


def _as_if_named(old: Shard, input: Input, shard: Shard, run: RunOptions) -> Iterator[Record | Restart]:
    """Keys that are row numbers start with the file's name. They say nothing, unless the two files have one size."""
    for record in input.read(shard, run, Counter()):
        if isinstance(record, Record) and shard.size == old.size and input.source.is_row_number(shard, record.key):
            record.key = f"{old.name.rpartition('/')[2]}-{record.key.rpartition('-')[2]}"
        yield record


def _gone(comparison: Comparison, receipts: Receipts) -> list[Shard]:
    return [shard for shard in comparison.shards(Change.GONE) if receipts.current(shard)]
