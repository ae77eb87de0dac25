"""Whether an input with a new mtime, or a new joined table, still has the samples that were encoded."""

from collections import Counter
from collections.abc import Iterator

from shardencode import encoders
from shardencode.errors import ShardFailed
from shardencode.job.building import named_fields
from shardencode.ledger.records import Manifest, Receipt
from shardencode.ledger.state import DamagedState, Ledger, Receipts
from shardencode.options import RunOptions
from shardencode.planning.changes import Change, Comparison
from shardencode.planning.input import Input
from shardencode.sample import META_NAMES, TEXT_NAMES, new_checksum
from shardencode.shard import Shard
from shardencode.sources.base import Restart
from shardencode.storage import in_parallel


def compare_contents(
    comparison: Comparison, shards: list[Shard], input: Input, run: RunOptions, ledger: Ledger, receipts: Receipts
) -> Iterator[Change]:
    """Read these touched shards. Each is the same or changed in `comparison` by the time that it is yielded."""

    manifest = ledger.manifest() if input.join and shards else None

    def is_same(shard: Shard) -> bool:
        if not (receipt := ledger.read_if_sound(receipts.of(shard)[0].path, Receipt)):
            return False
        try:
            if input.join and manifest:
                now = input.join.checksums(shard, ledger.accounts(shard.number)["joined"])
                if _differs_for(manifest, receipt["input"].get("joined", {}), now):
                    return False
            if has_only_a_new_table(comparison, shard, receipts):
                return True
            stored = receipt["input"].get("checksum")  # Release 1.0 stored none.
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


def _differs_for(manifest: Manifest, before: dict[str, str], now: dict[str, str]) -> bool:
    """Whether a joined column has changed that the job may read. A user's encoder may read any that was there."""
    recipe, published = manifest["recipe"], manifest["encoders"]
    names = {*named_fields(recipe), *(v for k, v in recipe.items() if k.endswith(".field") or k == "input.meta")}
    names |= {*META_NAMES} if "meta" in names else set()
    if names & {"text", "text.length"} or any("pixels" not in facts for facts in published.values()):
        names |= {recipe["input.text"]} if recipe["input.text"] else {*TEXT_NAMES}
    if any(recipe[f"encoders.{name}.type"] not in encoders.TYPES for name in published):
        names |= before.keys()
    read = {name.lower().removeprefix("input.") for name in names if name}
    changed = (column for column in before.keys() | now.keys() if before.get(column) != now.get(column))
    return any(f"{name}.".startswith(f"{column}.") for column in changed for name in read)


def _checksum(input: Input, shard: Shard, run: RunOptions) -> str:
    checksum = new_checksum()
    for record in input.read(shard, run, Counter()):
        if isinstance(record, Restart):
            checksum = new_checksum()
        else:
            checksum.update(record.checksum())
    return checksum.hexdigest()
