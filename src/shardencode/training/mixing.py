"""An epoch's samples in one mixed sequence, any part of which can be worked out without the rest.

The shuffled shards are laid end to end and cut into groups, whose shards are open at the same time. Within a group the
shards are cut into chunks, which are the reads, and take turns to give one. The chunks are then cut into windows,
which are held in memory and shuffled. A shard that is repeated is several pieces, each of which counts as a shard here.
Saved states count on this order, so a change to it needs a new state version.
"""

import hashlib
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

CHUNK_BYTES, MOST_CHUNK_ROWS = 4 << 20, 256
_CHUNKS_A_WINDOW = 64
_GROUP_SAMPLES, _MOST_GROUP_SAMPLES = 1_500_000, 4_000_000  # Their indexes are held in memory.
_MOST_GROUP_SHARDS = 1024
_GROUP_SHARDS_IN_ORDER = 48  # Each holds a row group, or a block of its file.


class Grain(NamedTuple):
    """How an output is best read."""

    chunk_rows: int  # The most samples in one read.
    in_order: bool  # A shard's chunks must come in their order, because it cannot seek to a few rows.


class Window(NamedTuple):
    """Samples, as arrays with an entry for each."""

    stretches: np.ndarray  # The stretch of a shard that it is in.
    rows: np.ndarray  # Its row in that shard.
    draws: np.ndarray  # A number in [0, 1) that is its own in this epoch.


class Mixing:
    """Groups and windows end where the ranks' shares do, so that no two ranks need the same bytes."""

    def __init__(self, counts: np.ndarray, grain: Grain, seed: int, epoch: int, ranks: int, batch_size: int) -> None:
        """`counts` has each shard's number of samples."""
        self._seeds, self._in_order = (seed, epoch), grain.in_order
        total = int(counts.sum())
        share = total // (ranks * batch_size) * batch_size
        shares = np.unique([*range(0, ranks * share + 1, max(share, 1)), total])
        self._chunk_rows = max(min(grain.chunk_rows, share // _CHUNKS_A_WINDOW), 1)
        self.window_rows = max(_CHUNKS_A_WINDOW * self._chunk_rows, 2 * batch_size)
        self._window_cuts = _cut(shares, np.maximum(np.diff(shares) // self.window_rows, 1), batch_size)
        self.window_count = len(self._window_cuts) - 1
        if grain.in_order:
            groups = -(-np.diff(shares) * len(counts) // (total * _GROUP_SHARDS_IN_ORDER))
            groups = np.maximum(groups, -(-np.diff(shares) // _MOST_GROUP_SAMPLES))
            self._group_cuts = _cut(shares, groups, batch_size)
        else:
            self._group_cuts = _cut(np.array([0, total]), np.array([_group_count(total, len(counts))]), 1)

        # A stretch is the part of a shard that is in one group.
        chance = self.chance("shards")
        order = chance.permutation(len(counts))
        starts = np.append(0, counts[order].cumsum())[:-1]
        # The sequence starts within a shard, or else the rows that are left over would always be some shard's last.
        turn = int(chance.random_sample() * total) if grain.in_order else 0
        self._stretch_cuts = np.union1d(self._group_cuts, (starts - turn) % total)
        places = (self._stretch_cuts[:-1] + turn) % total
        at = np.searchsorted(starts, places, "right") - 1
        self.piece_of: np.ndarray = order[at]  # By stretch.
        self.group_of: np.ndarray = np.searchsorted(self._group_cuts, self._stretch_cuts[:-1], "right") - 1
        self._first_rows = places - starts[at]
        self._group = lru_cache(2)(self._interleave)

    def window(self, number: int) -> Window:
        start, end = self._window_cuts[number : number + 2]
        parts = []
        for group in range(np.searchsorted(self._group_cuts, start, "right") - 1, self._group_cuts.searchsorted(end)):
            offset = self._group_cuts[group]
            parts.append(self._group(group)[:, max(start - offset, 0) : end - offset])
        chance = self.chance("window", number)
        stretches, rows = np.concatenate(parts, 1)[:, chance.permutation(end - start)]
        return Window(stretches, rows, chance.random_sample(end - start))

    def tally(self, buckets: "Buckets") -> np.ndarray:
        """For each bucket, how many of its samples come before each window, and at last how many there are."""
        if buckets.count == 1:
            return self._window_cuts[None]
        counts = np.zeros((self.window_count, buckets.count), np.int64)
        for group, (start, end) in enumerate(itertools.pairwise(self._group_cuts)):
            stretches, rows = self._group(group)
            windows = np.searchsorted(self._window_cuts, np.arange(start, end), "right") - 1
            cells = (windows - windows[0]) * buckets.count + buckets.of(self.piece_of[stretches], rows)
            own = counts[windows[0] : windows[-1] + 1]
            own += np.bincount(cells, minlength=own.size).reshape(own.shape)
        return np.ascontiguousarray(np.pad(counts.cumsum(0), ((1, 0), (0, 0))).T)

    def _interleave(self, group: int) -> np.ndarray:
        """The stretch and the row of each of the group's samples."""
        first, last = np.searchsorted(self._stretch_cuts, self._group_cuts[group : group + 2])
        sizes, chance = np.diff(self._stretch_cuts[first : last + 1]), self.chance("group", group)
        chunk_counts = -(-sizes // self._chunk_rows)
        stretch, number = np.repeat(np.arange(len(sizes)), chunk_counts), _count_within(chunk_counts)
        of = chunk_counts[stretch]
        starts, ends = (self._first_rows[first + stretch] + sizes[stretch] * n // of for n in (number, number + 1))
        turns = number if self._in_order else number[np.lexsort((chance.random_sample(len(number)), stretch))]
        # Each shard's chunks are spread evenly over the group, so that a window has as many shards as it can.
        order = np.argsort((turns + chance.random_sample(len(turns))) / of, kind="stable")
        lengths = (ends - starts)[order]
        rows = np.repeat(starts[order], lengths) + _count_within(lengths)
        return np.stack([np.repeat(first + stretch[order], lengths), rows])

    def chance(self, purpose: str, number: int = 0) -> np.random.RandomState:
        """NumPy keeps the numbers of RandomState the same in every release, and not those of Generator."""
        entropy = hashlib.sha256(f"{self._seeds} {purpose} {number}".encode()).digest()
        return np.random.RandomState(np.frombuffer(entropy, "<u4"))


class Buckets:
    """Which bucket each sample is in."""

    def __init__(self, sizes: Sequence[int], by_piece: Sequence[np.ndarray] = ()) -> None:
        """`sizes` counts each bucket's samples. One bucket needs no `by_piece`."""
        self.sizes, self.count = np.array(sizes), len(sizes)
        distinct = {id(each): each for each in by_piece}  # A shard's repeats are kept once.
        self._numbers = np.concatenate([np.zeros(0, np.uint8), *distinct.values()])
        starts = dict(zip(distinct, np.cumsum([0, *map(len, distinct.values())]), strict=False))
        self._starts = np.array([starts[id(each)] for each in by_piece])

    def of(self, pieces: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._numbers[self._starts[pieces] + rows] if self.count > 1 else np.zeros(len(rows), np.uint8)


def _group_count(samples: int, shards: int) -> int:
    wanted = max(-(-samples // _GROUP_SAMPLES), -(-shards // _MOST_GROUP_SHARDS))
    return max(min(wanted, shards // _CHUNKS_A_WINDOW), -(-samples // _MOST_GROUP_SAMPLES))


def _cut(bounds: np.ndarray, parts: np.ndarray, multiple: int) -> np.ndarray:
    """The bounds, with each span between them cut into that many parts, at multiples of that from its start."""
    span = np.repeat(np.arange(len(parts)), parts)
    cuts = bounds[span] + np.diff(bounds)[span] // multiple * _count_within(parts) // parts[span] * multiple
    return np.union1d(cuts, bounds)


def _count_within(lengths: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each length n, end to end."""
    return np.asarray(np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths))
