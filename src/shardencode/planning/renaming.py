"""Finding the samples of a finished shard in a file of another name."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator

from shardencode.errors import ShardFailed, UsageError
from shardencode.ledger.records import Receipt
from shardencode.ledger.state import Receipts
from shardencode.options import RunOptions
from shardencode.output import Output
from shardencode.planning.changes import Change, Comparison
from shardencode.planning.input import Input
from shardencode.planning.older.inputs import stored_among
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import Restart
from shardencode.storage import in_parallel
from shardencode.wording import spread

_READ_WHOLE, _MOST_GONE, _OLDER_GONE = 4, 2000, 4


def refuse_storing_twice(
    comparison: Comparison, input: Input, output: Output, receipts: Receipts, run: RunOptions
) -> None:
    """A finished shard outlives its input, whose samples may come back in a renamed or a repacked file.

    Such a shard's first sample is looked for at the start of each new file of its size, and all through a few others.
    """
    arrivals = [shard for shard in comparison.shards(Change.NEW, Change.REPLACED) if not receipts.current(shard)]
    gone = [shard for shard in comparison.gone(receipts) if receipts.has_samples(shard)] if arrivals else []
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
