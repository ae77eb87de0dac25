"""Whether a touched shard still has the samples that were encoded, with as little reading as can tell."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from shardencode.errors import Error, ShardFailed
from shardencode.ledger.records import Receipt
from shardencode.ledger.state import DamagedState, Receipts
from shardencode.options import RunOptions
from shardencode.output import Output
from shardencode.planning.changes import Change, Comparison
from shardencode.planning.checksums import GLIMPSE_BYTES, among, differing, glimpse
from shardencode.planning.input import Input
from shardencode.planning.older.inputs import has_samples_of
from shardencode.shard import Shard
from shardencode.sources.base import Source
from shardencode.storage import in_parallel
from shardencode.wording import spread

_SPOT_CHECKS = 4  # Moved shards that are read whole, for what a glimpse may miss in every shard, such as new captions.
_ENOUGH = 8  # If so many suspects all differ, the others are taken to differ too.


class ContentCheck:
    """Settles the touched shards of a comparison."""

    def __init__(
        self, comparison: Comparison, input: Input, output: Output, receipts: Receipts, run: RunOptions
    ) -> None:
        self._comparison, self._input, self._output = comparison, input, output
        self._receipts, self._run = receipts, run

    def settle_cheaply(self) -> None:
        """The moved and the resized shards, as far as a glimpse of each and a reading of a few can tell."""
        comparison, source = self._comparison, self._input.source
        for shard in self._resized():
            if source.sample_count(shard) != source.sample_count(comparison.before[shard.number]):
                comparison.settle(shard.number, Change.REPLACED, self._receipts)
        resized = self._resized()
        if Change.SAME not in list(self.read(spread(resized, _ENOUGH))):
            self._settle_all(resized, Change.REPLACED)

        moved = [shard for shard in comparison.touched.values() if self._may_be_a_copy(shard)]
        kept = {s.number for s in moved if s.fingerprint.version == comparison.before[s.number].fingerprint.version}
        # After a move that kept most mtimes or ETags, one that is new is as suspect as it would be in place.
        likely = [shard for shard in moved if shard.number in kept] if len(kept) > len(moved) / 2 else moved
        alike = [s for s, is_alike in zip(likely, in_parallel(self._looks_alike, likely), strict=True) if is_alike]
        spots = spread(alike, min(_SPOT_CHECKS, -(-len(alike) // 4)))
        if Change.REPLACED not in list(self.read(spots)):
            rest = [shard for shard in alike if shard.number in comparison.touched]
            for shard, has_rows in zip(rest, in_parallel(self._has_its_rows, rest, 8), strict=True):
                comparison.settle(shard.number, Change.SAME if has_rows else Change.CHANGED, self._receipts)
        suspects = [shard for shard in moved if shard.number in comparison.touched]
        if set(self.read(spread(suspects, _ENOUGH))) == {Change.REPLACED}:
            self._settle_all(suspects, Change.REPLACED)

    def settle_by_size(self) -> None:
        """For one who cannot afford to read: another size is nearly always another content."""
        self._settle_all(self._resized(), Change.REPLACED)

    def read(self, shards: list[Shard]) -> Iterator[Change]:
        """Each is settled by the time that it is yielded."""
        for shard, change in zip(shards, in_parallel(self._change, shards, 8), strict=True):
            self._comparison.settle(shard.number, change, self._receipts)
            yield change

    def bytes_to_read(self, shard: Shard) -> int:
        """There are none if only its joined table is new."""
        is_unchanged = shard.fingerprint.files == self._comparison.before[shard.number].fingerprint.files
        return 0 if is_unchanged and self._is_finished(shard) else max(shard.size, 1)  # It may have been emptied.

    def has_its_samples(self, shard: Shard, receipt: Receipt) -> bool:
        """This reads the shard whole, or raises ShardFailed."""
        stored, input, run = receipt["input"], self._input, _as_it_was(self._run, receipt)
        if "fields" not in stored:
            records = input.whole().read(shard, run, Counter())
            return has_samples_of(self._output, shard, receipt, records, input.source.decoding(run))
        now = input.checksums(shard).after(input.read(shard, run, Counter()))
        changed = differing(stored["fields"], now.fields)
        if shard.number in self._comparison.refiltered:  # Other filters may read other fields.
            changed &= stored["fields"].keys() & now.fields.keys()
        return now.keys == stored["keys"] and not changed

    def _change(self, shard: Shard) -> Change:
        if not (receipt := self._receipt(shard)) or not self._has_its_rows(shard):
            return Change.CHANGED
        if not self.bytes_to_read(shard):
            return Change.SAME
        has_checksum = receipt["input"].keys() & {"fields", "checksum"}
        # Without one, what is stored can only confirm a move. It would not show an edit.
        if not has_checksum and (not self._may_be_a_copy(shard) or self._has_the_former_bytes(shard) is False):
            return Change.REPLACED
        try:
            return Change.SAME if self.has_its_samples(shard, receipt) else Change.REPLACED
        except ShardFailed:  # Encoding it will name the cause.
            return Change.REPLACED

    def _looks_alike(self, shard: Shard) -> bool:
        if not (receipt := self._receipt(shard)):
            return False
        stored = receipt["input"]
        if "glimpse" in stored:
            with contextlib.suppress(ShardFailed):
                return stored["glimpse"] == glimpse(self._input.source, shard, among(stored["fields"]))
            return False
        if (is_alike := self._has_the_former_bytes(shard)) is not None:
            return is_alike
        with contextlib.suppress(ShardFailed):  # A small one costs no more to read than to glimpse.
            return shard.size > GLIMPSE_BYTES or self.has_its_samples(shard, receipt)
        return False

    def _has_the_former_bytes(self, shard: Shard) -> bool | None:
        """For a receipt without a glimpse. None, unless the input is still at its former place too."""
        with contextlib.suppress(Error):
            before = glimpse(self._former, self._comparison.before[shard.number], bool)
            return before == glimpse(self._input.source, shard, bool)
        return None

    def _has_its_rows(self, shard: Shard) -> bool:
        """Whether the joined table has what it had, in the columns that the job reads."""
        join, made_from = self._input.join, self._receipts.of(shard)[0].fingerprint
        if shard.fingerprint.table == made_from.table:
            return True
        if not join or not made_from.table or not (receipt := self._receipt(shard)):
            return False
        before = receipt["input"].get("joined", {})
        try:
            now = join.checksums(shard, self._output.ledger.accounts(shard.number)["joined"])
        except (ShardFailed, DamagedState):
            return False
        return not any(map(self._input.covers or among(before), differing(before, now)))

    def _may_be_a_copy(self, shard: Shard) -> bool:
        """At the place that it was encoded from, a new mtime means that it was written to."""
        comparison, is_back = self._comparison, shard.fingerprint.place == self._receipts.of(shard)[0].fingerprint.place
        return (
            self._is_finished(shard) and comparison.has_moved(shard) and not (comparison.is_resized(shard) or is_back)
        )

    def _resized(self) -> list[Shard]:
        comparison = self._comparison
        return [
            shard for shard in comparison.touched.values() if self._is_finished(shard) and comparison.is_resized(shard)
        ]

    def _is_finished(self, shard: Shard) -> bool:
        return bool(self._receipts.current(self._comparison.before[shard.number]))

    def _settle_all(self, shards: list[Shard], change: Change) -> None:
        for shard in shards:
            if shard.number in self._comparison.touched:
                self._comparison.settle(shard.number, change, self._receipts)

    def _receipt(self, shard: Shard) -> Receipt | None:
        return self._output.ledger.read_if_sound(self._receipts.of(shard)[0].path, Receipt)

    @cached_property
    def _former(self) -> Source:
        return Input.of_output(self._output.manifest, {}, None).source


def _as_it_was(run: RunOptions, receipt: Receipt) -> RunOptions:
    """A source gives no fields for a sample that is over a limit."""
    return replace(run, **{name: value for kind, name, value in receipt.get("obstacles", ()) if kind == "limit"})
