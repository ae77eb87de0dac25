"""The one comparison of the plan with the input as it is now."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial

from shardencode.ledger.state import Receipts
from shardencode.planning.inner_outputs import without_outputs
from shardencode.planning.input import Input
from shardencode.shard import Shard


class Change(Enum):
    """What has become of a shard's input."""

    SAME = auto()  # Also after a move, if its names and sizes are.
    TOUCHED = auto()  # Only an mtime or ETag differs from what it was encoded from, so its content decides.
    CHANGED = auto()
    NEW = auto()
    GONE = auto()  # Nothing names it any more.
    OUT_OF_REACH = auto()  # Its samples are stored, and a link or a list names a file of it that is not there.


@dataclass
class Comparison:
    """Everything is by shard number."""

    before: dict[int, Shard]  # The stored plan.
    now: dict[int, Shard]  # The plan to go on with. It holds a finished shard as it was, until it is known to differ.
    changes: dict[int, Change] = field(default_factory=dict)  # For each shard of `now`.
    touched: dict[int, Shard] = field(default_factory=dict)  # As found, while their content is not compared.
    unreachable: dict[int, str] = field(default_factory=dict)  # The first file that is out of reach.

    @property
    def plan(self) -> list[Shard]:
        return [self.now[number] for number in sorted(self.now)]

    def shards(self, *changes: Change) -> list[Shard]:
        return [self.now[number] for number, change in self.changes.items() if change in changes]


def compare(
    planned: list[Shard], input: Input, receipts: Receipts, output_root: str = "", *, adopting: bool = False
) -> Comparison:
    """This takes listings, and reads no sample. An output that is being adopted holds no input."""
    listing = input.plan(planned, partial(without_outputs, input.source, output_root, adopting))
    found = {shard.name: shard for shard in listing.shards}
    result = Comparison({shard.number: shard for shard in planned}, {})
    for old in planned:
        if shard := found.pop(old.name, None):
            shard.succeed(old)
        if old.name in listing.unreachable and receipts.has_samples(old):
            change, shard = Change.OUT_OF_REACH, replace(old, absent=False)
            result.unreachable[old.number] = listing.unreachable[old.name]
        elif shard is None:
            change, shard = Change.GONE, replace(old, absent=True)
        elif _is_touched(shard, receipts):
            change, result.touched[old.number] = Change.TOUCHED, shard
            shard = replace(old, absent=False) if receipts.current(old) else shard
        else:
            change = Change.SAME if shard.matches(old.fingerprint) else Change.CHANGED
        result.now[old.number], result.changes[old.number] = shard, change

    if listing.nothing_there and not result.unreachable:
        raise listing.nothing_there

    known = {shard.name for shard in planned} if listing.missing else set()
    added = [*found.values(), *(replace(shard, absent=True) for shard in listing.missing if shard.name not in known)]
    last = max([-1, *result.now, *(shard.number for shard in added)])
    in_split = Counter(shard.split for shard in planned)
    for shard in added:
        if shard.number < 0 or shard.number in result.now:
            shard.number = last = last + 1
        in_split[shard.split] += 1
        shard.ordinal = in_split[shard.split]
        result.now[shard.number], result.changes[shard.number] = shard, Change.GONE if shard.absent else Change.NEW
    return result


def _is_touched(shard: Shard, receipts: Receipts) -> bool:
    """By its receipt, and not by the plan, since an input that was replaced may have been put back."""
    names = receipts.of(shard)
    return len(names) == 1 and not shard.matches(names[0].fingerprint) and shard.looks_like(names[0].fingerprint)
