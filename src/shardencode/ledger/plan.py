"""The list of shards. It only grows, and no shard is ever renumbered."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from shardencode.ledger.records import Manifest, Plan
from shardencode.ledger.state import Ledger
from shardencode.shard import Fingerprint, Shard
from shardencode.wording import some

_COLUMNS = ("number", "name", "size", "split", "ordinal", "absent", "part", "skips_checked")


@dataclass(frozen=True)
class Range:
    """Shard numbers, inclusive. Without a start, all."""

    start: int | None = None  # The first shard's number.
    end: int | None = None  # The last one's.

    def __contains__(self, number: int) -> bool:
        return (self.start or 0) <= number and (self.end is None or number <= self.end)

    def overlaps(self, other: "Range") -> bool:
        return max(self.start or 0, other.start or 0) in self and max(self.start or 0, other.start or 0) in other

    def __str__(self) -> str:
        return "all shards" if self.end is None else f"shards {self.start or 0} to {self.end}"


def filters_stamp(manifest: Manifest | None) -> str:
    filters = manifest.get("filters") if manifest else None
    return filters["now"] if filters and filters["now"] != filters["first"] else ""


def under_filters(plan: list[Shard], manifest: Manifest | None) -> list[Shard]:
    """The manifest alone says which filters hold, so no plan can pass a half-finished change for a finished one."""
    stamp = filters_stamp(manifest)
    return [shard.under_filters(stamp) for shard in plan]


def read_plan(ledger: Ledger, manifest: Manifest | None) -> list[Shard]:
    state = ledger.read("plan", Plan) or Plan(columns=[], shards=[])
    shards = []
    for row in state["shards"]:
        cells = dict(zip(state["columns"], row, strict=True))
        now, *earlier = map(Fingerprint.parse, [cells.pop("fingerprint"), *cells.pop("moved_from", ())])
        shards.append(Shard(**cells, fingerprint=now, moved_from=earlier))
    return under_filters(shards, manifest)


def write_plan(ledger: Ledger, shards: list[Shard]) -> None:
    plain = attrgetter(*_COLUMNS)
    rows = [(*plain(shard), str(shard.fingerprint), list(map(str, shard.moved_from))) for shard in shards]
    ledger.write("plan", {"columns": (*_COLUMNS, "fingerprint", "moved_from"), "shards": rows})


def number_ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ranges_text(runs)


def ranges_text(runs: Iterable[Sequence[int]]) -> str:
    return some((f"{first}-{last}" if last > first else first for first, last in runs), 50)
