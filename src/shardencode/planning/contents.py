"""Whether an input with a new mtime still has the samples that were encoded."""

from collections import Counter
from collections.abc import Iterator

from shardencode.errors import ShardFailed
from shardencode.ledger.records import Receipt
from shardencode.ledger.state import Ledger, Receipts
from shardencode.options import RunOptions
from shardencode.planning.changes import Change, Comparison
from shardencode.sample import new_checksum
from shardencode.shard import Shard
from shardencode.sources.base import Restart, Source
from shardencode.storage import in_parallel


def compare_contents(
    comparison: Comparison, shards: list[Shard], source: Source, run: RunOptions, ledger: Ledger, receipts: Receipts
) -> Iterator[Change]:
    """Read these touched shards. Each is the same or changed in `comparison` by the time that it is yielded."""

    def is_same(shard: Shard) -> bool:
        receipt = ledger.read_if_sound(receipts.of(shard)[0].path, Receipt)
        stored = receipt and receipt["input"].get("checksum")  # Release 1.0 stored none.
        try:
            return bool(stored) and stored == _checksum(source, shard, run)
        except ShardFailed:  # Encoding it will name the cause.
            return False

    for shard, same in zip(shards, in_parallel(is_same, shards, 8), strict=True):
        if same:
            shard.moved_from = [receipts.of(shard)[0].fingerprint]
        comparison.now[shard.number] = comparison.touched.pop(shard.number)
        comparison.changes[shard.number] = change = Change.SAME if same else Change.CHANGED
        yield change


def _checksum(source: Source, shard: Shard, run: RunOptions) -> str:
    checksum = new_checksum()
    for record in source.read(shard, run, Counter()):
        if isinstance(record, Restart):
            checksum = new_checksum()
        else:
            checksum.update(record.checksum())
    return checksum.hexdigest()
