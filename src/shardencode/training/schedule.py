"""Which samples each rank gets, at the start of an epoch and after any number of changes in the world size.

The samples of each bucket are numbered in their mixed order, and what is left of them is a few ranges of those numbers.
Each bucket's rest is cut into batches, which are ordered by their last samples. Each rank takes an equal run of them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardencode.training.mixing import Buckets, Grain, Mixing, Window


class Leg(NamedTuple):
    """A part of an epoch with one world size and batch size."""

    world_size: int  # Ranks.
    batch_size: int  # Of one rank.
    steps: int  # The batches that each rank has handed out.


class Load(NamedTuple):
    """Samples to read together, in the order in which they join their buckets' batches."""

    samples: Window  # Where they are.
    buckets: np.ndarray  # Each one's.


class Schedule:
    """The last of the `legs` is the present one, and goes on from its `steps`."""

    def __init__(
        self, counts: np.ndarray, buckets: Buckets, grain: Grain, seed: int, epoch: int, legs: Sequence[Leg]
    ) -> None:
        self.mixing = Mixing(counts, grain, seed, epoch, legs[0].world_size, legs[0].batch_size)
        self._buckets, self._tally = buckets, self.mixing.tally(buckets)
        self.bucket_sizes = self._tally[:, -1]
        self._rests = [np.array([[0, size]]) for size in self.bucket_sizes]
        for leg in legs[:-1]:
            self._deal(leg)
            self._remove_handed_out()
        self._deal(legs[-1])

    def bucket_order(self, rank: int) -> np.ndarray:
        """The bucket of each batch that the rank has yet to hand out."""
        return self._order[rank * self.steps + self._leg.steps : (rank + 1) * self.steps]

    def loads(self, rank: int) -> Iterator[Load]:
        """Exactly the samples of those batches. Windows that hold only a few of them are read together."""
        start, end = rank * self.steps + self._leg.steps, (rank + 1) * self.steps
        wanted = [_among(rest, *self._samples_before(b, [start, end])) for b, rest in enumerate(self._rests)]
        firsts = np.cumsum(self.bucket_sizes) - self.bucket_sizes  # So that one sorted list holds all buckets' ranges.
        bounds = np.concatenate([ranges.ravel() + first for ranges, first in zip(wanted, firsts, strict=True)])
        gathered: list[list[np.ndarray]] = []
        count, windows = 0, self._windows_with(wanted)
        for number in windows:
            window = self.mixing.window(number)
            buckets = self._buckets.of(self.mixing.shard_of[window.stretches], window.rows)
            numbers = (firsts + self._tally[:, number])[buckets] + _places_among_equals(buckets)
            is_wanted = np.searchsorted(bounds, numbers, "right") % 2 == 1
            gathered.append([column[is_wanted] for column in (*window, buckets)])
            count += is_wanted.sum()
            if 2 * count >= self.mixing.window_rows or number == windows[-1]:
                *columns, buckets = map(np.concatenate, zip(*gathered, strict=True))
                yield Load(Window(*columns), buckets)
                gathered, count = [], 0

    def _deal(self, leg: Leg) -> None:
        sizes = [int(np.diff(rest).sum()) for rest in self._rests]
        batch_counts = [size // leg.batch_size for size in sizes]
        self._leg, self.steps = leg, sum(batch_counts) // leg.world_size
        self.left_over = sum(sizes) - self.steps * leg.world_size * leg.batch_size
        if len(sizes) == 1:
            self._order = np.broadcast_to(0, batch_counts[0])
            return
        times = []
        for rest, tally, size in zip(self._rests, self._tally, sizes, strict=True):
            lasts, ends = np.arange(leg.batch_size - 1, size, leg.batch_size), np.diff(rest).cumsum()
            at = np.searchsorted(ends, lasts, "right")
            numbers = rest[at, 1] - (ends[at] - lasts)
            windows = np.searchsorted(tally, numbers, "right") - 1
            times.append(windows + (numbers - tally[windows] + 0.5) / (tally[windows + 1] - tally[windows]))
        self._order = np.repeat(np.arange(len(sizes)), batch_counts)[np.argsort(np.concatenate(times), kind="stable")]

    def _samples_before(self, bucket: int, batches: Sequence[int] | np.ndarray) -> np.ndarray:
        """For each of those places in the order of batches, how many samples of the bucket's rest come before it."""
        if len(self._rests) > 1:
            batches = np.searchsorted(np.flatnonzero(self._order == bucket), batches)
        return np.asarray(batches) * self._leg.batch_size

    def _remove_handed_out(self) -> None:
        starts = np.arange(self._leg.world_size) * self.steps
        for bucket, rest in enumerate(self._rests):
            firsts = self._samples_before(bucket, starts + self._leg.steps)
            ends = [*self._samples_before(bucket, starts[1:]), self.bucket_sizes[bucket]]
            self._rests[bucket] = np.concatenate([_among(rest, *span) for span in zip(firsts, ends, strict=True)])

    def _windows_with(self, wanted: list[np.ndarray]) -> list[int]:
        found = [np.zeros(0, np.int64)]
        for ranges, tally in zip(wanted, self._tally, strict=True):
            for first, last in np.searchsorted(tally, ranges - [0, 1], "right") - 1:
                found.append(first + np.flatnonzero(np.diff(tally[first : last + 2])))
        return list(np.unique(np.concatenate(found)).tolist())


def _among(ranges: np.ndarray, start: int, end: int) -> np.ndarray:
    """Of the numbers in these ranges, those from place `start` to place `end`, as ranges."""
    lengths = np.diff(ranges)
    cut = ranges[:, :1] + np.clip([start, end] - (lengths.cumsum(0) - lengths), 0, lengths)
    return np.asarray(cut[cut[:, 0] < cut[:, 1]])


def _places_among_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    places = np.empty(len(values), np.int64)
    places[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return places
