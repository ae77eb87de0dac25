"""What a run does about a changed input: it encodes the new and changed shards, and keeps all others.

It stops first where that would replace the output with another dataset's, erase it, or store samples twice.
"""

import logging
import posixpath
import re

from shardencode.errors import UsageError
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.state import Receipts
from shardencode.planning.changes import Change, Comparison
from shardencode.shard import Shard
from shardencode.sources.base import Source
from shardencode.wording import count_text

log = logging.getLogger(__name__)

_ONE_OF_MANY = re.compile(r"(.*)-\d+-of-(\d+)")


def apply_policy(comparison: Comparison, source: Source, receipts: Receipts, root: str) -> None:
    finished = {number: shard for number, shard in comparison.before.items() if receipts.current(shard)}
    gone = [shard for shard in comparison.shards(Change.GONE) if shard.number in finished]
    found = comparison.shards(Change.SAME, Change.TOUCHED, Change.CHANGED)
    pairs = [(finished[shard.number], shard) for shard in found if shard.number in finished]

    _refuse_other_dataset(pairs, gone, source, root)
    if not source.allow_missing:
        _refuse_erasing(comparison, source, receipts)
    if gone and (new := comparison.shards(Change.NEW)):
        _refuse_renamed(new, gone, source, root)

    if trusted := sum(now.has_moved_since(then) and bool(receipts.current(now)) for then, now in pairs):
        log.warning(
            "the input has moved, and %s in %s matched it by size. If it is other data, use another --output",
            count_text(trusted, "finished shard"),
            root,
        )
    mention_unreachable(comparison)


def mention_unreachable(comparison: Comparison) -> None:
    if comparison.unreachable:
        log.warning(
            "the shards %s stay as they are, because input such as %s cannot be reached. "
            "Restore it or mount its disk. If it is gone for good, remove any link or row that names it",
            number_ranges(comparison.unreachable),
            next(iter(comparison.unreachable.values())),
        )


def _refuse_other_dataset(pairs: list[tuple[Shard, Shard]], gone: list[Shard], source: Source, root: str) -> None:
    """`pairs` has the finished shards that the input has, as they were and as they are.

    Among many tars, some of another dataset have the same size by chance, so a few matches prove nothing.
    """
    resized = sum(not now.looks_like(then.fingerprint) for then, now in pairs)
    has_shrunk = resized > 0 and source.has_lost(gone)  # It can cost a request, and matters only with a change.
    if resized > len(pairs) / 2:
        differ = f"{resized:,} of the {len(pairs):,} finished shards that {source.path} has differ there"
        if (resized > 1 or has_shrunk) and any(now.has_moved_since(then) for then, now in pairs):
            raise UsageError(
                f"{root} was encoded from another input: {differ}, and a run would replace them.\n"
                "Correct --input, or use another --output."
            )
        if has_shrunk and not source.allow_missing:
            raise UsageError(
                f"{differ}, and others are gone. If it was repacked, samples would be stored twice in {root}.\n"
                "Use another --output or, if no sample changed its shard, --set input.allow_missing=true."
            )
    if has_shrunk:
        log.warning(
            "input files have changed, and others are gone. If they were repacked, samples will be stored twice"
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
    if emptied or now < before / 2:
        wholly = f", and empty the shards {number_ranges(emptied)}" if emptied else ""
        raise UsageError(
            f"{source.path} lacks {before - now:,} of the {before:,} samples that this output was made from, "
            f"so a run would erase them{wholly}.\nRestore them or, if that is meant, --set input.allow_missing=true."
        )


def _refuse_renamed(new: list[Shard], gone: list[Shard], source: Source, root: str) -> None:
    """A finished shard outlives its input, so that input under a new name would be stored a second time."""
    by_file = {(posixpath.basename(shard.name), shard.size): shard for shard in gone}
    by_series = {found[1]: (found[2], shard) for shard in gone if (found := _ONE_OF_MANY.match(shard.name))}
    for shard in new:
        old = by_file.get((posixpath.basename(shard.name), shard.size))
        if (found := _ONE_OF_MANY.match(shard.name)) and found[1] in by_series and by_series[found[1]][0] != found[2]:
            old = by_series[found[1]][1]
        if old:
            raise UsageError(
                f"{source.url(shard)} takes the place of {old.name}, which is finished in {root}, "
                "so its samples would be stored twice.\n"
                "Give the earlier --input, or use another --output. If it is other data, give it another file name."
            )
    if vanished := [shard.number for shard in gone if source.covers(shard)]:
        log.warning(
            "the input has new files, and no longer those of the finished shards %s. "
            "If they were renamed, their samples will be stored twice",
            number_ranges(vanished),
        )
