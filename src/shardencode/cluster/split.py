"""The even split of the pending shards, which every rank works out alike."""

import itertools
import statistics
from collections.abc import Sequence
from typing import TypeVar

from shardencode.shard import Shard

T = TypeVar("T")


def even_part(items: Sequence[T], rank: int, ranks: int) -> list[T]:
    """Contiguous parts whose lengths differ by at most one. The first ranks take the longer ones."""
    size, longer = divmod(len(items), ranks)
    start = rank * size + min(rank, longer)
    return list(items[start : start + size + (rank < longer)])


def working_order(shards: list[Shard], ranks: int) -> list[int]:
    """Their numbers. In each part, shards of twice the usual size go first, so that none is left for the end."""
    usual = statistics.median_low(shard.size for shard in shards) + 1 if shards else 1
    parts = (even_part(shards, rank, ranks) for rank in range(ranks))
    return [s.number for part in parts for s in sorted(part, key=lambda s: -(s.size // usual // 2).bit_length())]


class Split:
    """A part for each rank, of shards in the order that all ranks were given."""

    def __init__(self, shards: list[Shard], ranks: int) -> None:
        self.parts = [even_part(shards, rank, ranks) for rank in range(ranks)]
        # By shard number, its part and its index there.
        self.homes = {shard.number: (part, at) for part, own in enumerate(self.parts) for at, shard in enumerate(own)}
        self._bytes_before = [[0, *itertools.accumulate(shard.size + 1 for shard in own)] for own in self.parts]

    def shard(self, number: int) -> Shard:
        part, at = self.homes[number]
        return self.parts[part][at]

    def bytes_in(self, part: int, span: range) -> int:
        return self._bytes_before[part][span.stop] - self._bytes_before[part][span.start] if span else 0
