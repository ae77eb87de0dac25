"""Whether an input with a new mtime, or a new joined table, still has the samples that were encoded."""

from collections import Counter
from collections.abc import Iterator

from shardencode.errors import ShardFailed
from shardencode.ledger.records import Receipt
from shardencode.ledger.state import DamagedState, Ledger, Receipts
from shardencode.options import RunOptions
from shardencode.planning.changes import Change, Comparison
from shardencode.planning.input import Input
from shardencode.sample import new_checksum
from shardencode.shard import Shard
from shardencode.sources.base import Restart
from shardencode.storage import in_parallel


def compare_contents(
    comparison: Comparison, shards: list[Shard], input: Input, run: RunOptions, ledger: Ledger, receipts: Receipts
) -> Iterator[Change]:
    """Read these touched shards. Each is the same or changed in `comparison` by the time that it is yielded."""

    def is_same(shard: Shard) -> bool:
        receipt = ledger.read_if_sound(receipts.of(shard)[0].path, Receipt)
        try:
            if receipt and input.join and has_only_a_new_table(comparison, shard, receipts):
                keys = ledger.accounts(shard.number)["joined"]
                return receipt["input"].get("joined") == input.join.checksum(shard, keys)
            stored = receipt and receipt["input"].get("checksum")  # Release 1.0 stored none.
            return bool(stored) and stored == _checksum(input, shard, run)
        except (ShardFailed, DamagedState):  # Encoding it will name the cause.
            return False

    for shard, same in zip(shards, in_parallel(is_same, shards, 8), strict=True):
        if same:
            shard.moved_from = [receipts.of(shard)[0].fingerprint]
        comparison.now[shard.number] = comparison.touched.pop(shard.number)
        comparison.changes[shard.number] = change = Change.SAME if same else Change.CHANGED
        yield change


def has_only_a_new_table(comparison: Comparison, shard: Shard, receipts: Receipts) -> bool:
    """Then its rows decide, and its input need not be read."""
    planned = comparison.before[shard.number]
    return bool(receipts.current(planned)) and shard.has_input_of(planned)


def _checksum(input: Input, shard: Shard, run: RunOptions) -> str:
    checksum = new_checksum()
    for record in input.read(shard, run, Counter()):
        if isinstance(record, Restart):
            checksum = new_checksum()
        else:
            checksum.update(record.checksum())
    return checksum.hexdigest()
