"""The one decision on whether an output is finished."""

from shardencode.errors import Error
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.state import Receipts
from shardencode.shard import Shard


class Completeness:
    """A plan beside its receipts."""

    def __init__(self, root: str, plan: list[Shard], receipts: Receipts, *, allow_missing: bool) -> None:
        self._root, self._plan, self._receipts = root, plan, receipts
        undone = [shard for shard in plan if not receipts.current(shard)]
        self.excused = {shard.number for shard in undone if shard.absent and allow_missing}
        self._left = [shard for shard in undone if shard.number not in self.excused]

    def require(self, way_out: str, split: str | None = None) -> None:
        # Of two runs that add different shards to the plan at the same moment, one's additions can be lost.
        unplanned = self._receipts.by_number.keys() - {shard.number for shard in self._plan}
        if count := sum(any(name.written for name in self._receipts.by_number[number]) for number in unplanned):
            raise Error(
                f"{self._root} has {count:,} finished shards that its plan lacks. Run the job with all of its input."
            )
        total = sum(split in (None, shard.split) and shard.number not in self.excused for shard in self._plan)
        left = sum(split in (None, shard.split) for shard in self._left)
        if left or not self._plan:
            raise Error(
                f"{self._root} is unfinished: {left:,} of {total:,} shards are not done.\n"
                f"{way_out}{self.absence_text()}"
            )

    def absence_text(self) -> str:
        """About the shards that a run would not finish."""
        numbers = [shard.number for shard in self._left if shard.absent]
        way_out = "Give one that has them or, to go without them, --set input.allow_missing=true."
        return f"\nThe latest --input lacks the shards {number_ranges(numbers)}. {way_out}" if numbers else ""
