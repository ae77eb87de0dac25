"""The plan beside a listing of the input. Nothing here reads a sample."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import attrgetter

from shardencode.ledger.state import Receipts
from shardencode.shard import Shard
from shardencode.sources.base import Listing

_BESIDE_CONTENT = attrgetter("base", "quota", "retries", "filters")


class Change(Enum):
    """What has become of a shard's input."""

    SAME = auto()
    TOUCHED = auto()  # It has a receipt and another fingerprint, and its content has yet to decide.
    REPLACED = auto()  # Its files hold other samples than were encoded.
    CHANGED = auto()  # In another way, such as its joined rows, or before it was encoded.
    NEW = auto()
    GONE = auto()  # Nothing names it any more.
    OUT_OF_REACH = auto()  # Its samples are stored, and a link or a list names a file of it that is not there.


@dataclass
class Comparison:
    """Everything is by shard number."""

    before: dict[int, Shard]  # The stored plan.
    now: dict[int, Shard] = field(default_factory=dict)  # The plan to go on with. It has a touched shard as it was.
    changes: dict[int, Change] = field(default_factory=dict)  # For each shard of `now`.
    touched: dict[int, Shard] = field(default_factory=dict)  # As they were found.
    unreachable: dict[int, str] = field(default_factory=dict)  # The first file that is out of reach.
    refiltered: set[int] = field(default_factory=set)  # Those that were encoded under other filters than the job's.

    @property
    def plan(self) -> list[Shard]:
        return [self.now[number] for number in sorted(self.now)]

    def shards(self, *changes: Change) -> list[Shard]:
        return [self.now[number] for number, change in self.changes.items() if change in changes]

    def gone(self, receipts: Receipts) -> list[Shard]:
        """The finished ones."""
        return [shard for shard in self.shards(Change.GONE) if receipts.current(shard)]

    def settle(self, number: int, change: Change, receipts: Receipts) -> None:
        shard = self.touched.pop(number)
        same_as = [name.fingerprint for name in receipts.of(shard)] if change is Change.SAME else []
        self.now[number], self.changes[number] = replace(shard, moved_from=same_as), change

    def has_moved(self, shard: Shard) -> bool:
        return shard.fingerprint.place != self.before[shard.number].fingerprint.place

    def is_resized(self, shard: Shard) -> bool:
        return shard.fingerprint.outline != self.before[shard.number].fingerprint.outline


def compare(planned: list[Shard], listing: Listing, receipts: Receipts) -> Comparison:
    found = {shard.name: shard for shard in listing.shards}
    result = Comparison({shard.number: shard for shard in planned})
    for old in planned:
        shard = found.pop(old.name, None)
        if old.name in listing.unreachable and receipts.has_samples(old):
            change, shard = Change.OUT_OF_REACH, _without_input(old, receipts, absent=False)
            result.unreachable[old.number] = listing.unreachable[old.name]
        elif shard is None:
            change, shard = Change.GONE, _without_input(old, receipts, absent=True)
        elif (change := _change(_succeeding(shard, old, receipts), old, receipts)) is Change.TOUCHED:
            result.touched[old.number], shard = shard, replace(old, absent=False)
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


def _succeeding(shard: Shard, old: Shard, receipts: Receipts) -> Shard:
    """Give the listed shard what only the plan knows."""
    shard.number, shard.ordinal, shard.skips_checked = old.number, old.ordinal, old.skips_checked
    if shard.fingerprint.filters != old.fingerprint.filters:
        shard.fingerprint = replace(shard.fingerprint, filters=old.fingerprint.filters)
    if retries := max([old.fingerprint.retries, *(name.fingerprint.retries for name in receipts.of(old))]):
        shard.fingerprint = replace(shard.fingerprint, retries=retries)
    if shard.fingerprint == old.fingerprint:
        shard.moved_from = old.moved_from
    return shard


def _change(shard: Shard, old: Shard, receipts: Receipts) -> Change:
    if shard.matches(old.fingerprint) or receipts.current(shard):
        return Change.SAME
    # By its receipt, and not by the plan, since an input that was replaced may have been put back.
    now, made_from = shard.fingerprint, [name.fingerprint for name in receipts.of(shard)]
    is_open = list(map(_BESIDE_CONTENT, made_from)) == [_BESIDE_CONTENT(now)]
    return Change.TOUCHED if is_open else Change.CHANGED


def _without_input(old: Shard, receipts: Receipts, *, absent: bool) -> Shard:
    """One that only waited for another try at its skipped samples is finished again."""
    shard = replace(old, absent=absent)
    if old.fingerprint.retries and len(names := receipts.of(old)) == 1:
        before = replace(shard, fingerprint=replace(old.fingerprint, retries=names[0].fingerprint.retries))
        return before if receipts.current(before) else shard
    return shard
