"""What a run does about a changed input: it encodes the new and changed shards, and keeps all others.

It stops first where that would replace the output with another dataset's, erase it, or store samples twice.
"""

import logging
import time

from shardencode.errors import UsageError
from shardencode.ledger.plan import Range, number_ranges, write_plan
from shardencode.ledger.state import FORMAT, Receipts
from shardencode.output import Output
from shardencode.planning.changes import Change, Comparison
from shardencode.planning.contents import ContentCheck
from shardencode.planning.input import Input
from shardencode.planning.renaming import refuse_storing_twice
from shardencode.shard import Shard
from shardencode.sources.base import Source
from shardencode.wording import count_text, size_text

log = logging.getLogger(__name__)

_SAVE_SECONDS = 60


def settle_changes(comparison: Comparison, asked: Range, input: Input, output: Output, receipts: Receipts) -> None:
    """Decide by their content about the touched shards in the range, or raise."""
    source = input.source
    contents = ContentCheck(comparison, input, output, receipts, source.run)
    contents.settle_cheaply()
    if not input.base:  # An extension's input is compared with that of the first output.
        _refuse_other_dataset(comparison, source, receipts, output.root)
    if touched := [shard for number, shard in comparison.touched.items() if number in asked]:
        _compare_whole(contents, touched, comparison, output)
    if not input.base:
        _refuse_other_dataset(comparison, source, receipts, output.root)
        _refuse_erasing(comparison, source, receipts)
        refuse_storing_twice(comparison, input, output, receipts, source.run)
    if comparison.unreachable:
        log.warning(
            "the shards %s stay as they are, because input such as %s cannot be reached. "
            "Restore it or mount its disk. If it is gone for good, remove any link or row that names it",
            number_ranges(comparison.unreachable),
            next(iter(comparison.unreachable.values())),
        )


def _compare_whole(contents: ContentCheck, shards: list[Shard], comparison: Comparison, output: Output) -> None:
    """This may take hours, so the stored plan keeps those that were found to be the same as it goes."""
    count, size = count_text(len(shards), "shard"), size_text(sum(map(contents.bytes_to_read, shards)))
    log.info("comparing the content of %s (%s to read) with a new mtime, ETag or joined table", count, size)
    same, saved = dict[int, Shard](), time.monotonic()
    for done, (shard, change) in enumerate(zip(shards, contents.read(shards), strict=True), 1):
        if change is Change.SAME and shard.number not in comparison.refiltered:  # That was by fewer fields.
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
    has_shrunk = source.has_lost(comparison.gone(receipts))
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
