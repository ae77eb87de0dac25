"""Which samples each rank gets, at the start of an epoch and after any number of changes in the world size.

The samples of each bucket are numbered in their mixed order, and what is left of them is a few ranges of those numbers.
Each bucket's rest is cut into batches, which are ordered by their last samples. Each rank takes an equal run of them.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from shardencode.training.mixing import Buckets, Grain, Mixing, Window

_STEPS_AT_ONCE = 1 << 20  # Planning them takes some bytes for each.


class Short(IntEnum):
    """Which batches may be short."""

    NONE = 0  # Only in a state of version 1.
    SMALL_BUCKETS = 1  # The one of a bucket that is smaller than a batch.
    ANY = 2  # As many as it takes to give every sample.


class Leg(NamedTuple):
    """A part of an epoch with one world size and batch size."""

    world_size: int  # Ranks.
    batch_size: int  # Of one rank.
    steps: int  # The batches that each rank has handed out.
    short: Short  # From `drop_last`.

    def batch_counts(self, sizes: np.ndarray, whole_sizes: np.ndarray) -> np.ndarray:
        """For buckets that have so many samples left, of so many in all."""
        is_small = (whole_sizes < self.batch_size) & (self.short == Short.SMALL_BUCKETS)
        return np.where(is_small | (self.short == Short.ANY), -(-sizes // self.batch_size), sizes // self.batch_size)

    def length(self, sizes: np.ndarray, whole_sizes: np.ndarray) -> int:
        """The steps that it takes to give them."""
        count = int(self.batch_counts(sizes, whole_sizes).sum())
        return -(-count // self.world_size) if self.short == Short.ANY else count // self.world_size


class Load(NamedTuple):
    """Samples to read together, in the order of their batches."""

    samples: Window  # Where they are.
    steps: np.ndarray  # The step at which each is handed out.
    batch_sizes: np.ndarray  # Of that step.

    def at(self, places: np.ndarray) -> "Load":
        return Load(Window(*(each[places] for each in self.samples)), self.steps[places], self.batch_sizes[places])


class Schedule:
    """The last of the `legs` is the present one, and goes on from its `steps`."""

    def __init__(
        self, counts: np.ndarray, buckets: Buckets, grain: Grain, seed: int, epoch: int, legs: Sequence[Leg]
    ) -> None:
        self.mixing = Mixing(counts, grain, seed, epoch, legs[0].world_size, legs[0].batch_size)
        self._buckets, self._tally = buckets, self.mixing.tally(buckets)
        self._whole_sizes = self._tally[:, -1]
        self._rests = [np.array([[0, size]]) for size in self._whole_sizes]
        for leg in legs[:-1]:
            self._deal(leg)
            self._remove_handed_out()
        self._deal(legs[-1])

    def loads(self, rank: int) -> Iterator[Load]:
        """Exactly the samples that the rank has yet to hand out."""
        first, end = self._starts[rank : rank + 2].tolist()
        for start in range(first + self._leg.steps, end, _STEPS_AT_ONCE):
            yield from self._loads(start, min(start + _STEPS_AT_ONCE, end), start - first)
        if max(end - first, self._leg.steps) < self.steps:  # No sample is left for its last step, so one comes again.
            yield from self._loads(again := rank % self._starts[-1], again + 1, self.steps - 1)

    def _loads(self, start: int, end: int, first_step: int) -> Iterator[Load]:
        """Those batches of the order. Windows that hold only a few of their samples are read together."""
        firsts = np.cumsum(self._whole_sizes) - self._whole_sizes  # So that one sorted list holds all buckets' numbers.
        wanted, batches = [], []
        for bucket, rest in enumerate(self._rests):
            places = np.flatnonzero(self._order[start:end] == bucket)
            edges = self._samples_before(bucket, np.append(start + places, end))
            wanted.append(_among(rest, edges[0], edges[-1]))
            batches.append([firsts[bucket] + _numbers_at(rest, edges[1:] - 1), first_step + places, np.diff(edges)])
        lasts, steps, sizes = np.concatenate(batches, 1)
        bounds = np.concatenate([ranges.ravel() + first for ranges, first in zip(wanted, firsts, strict=True)])
        gathered: list[list[np.ndarray]] = []
        count, windows = 0, self._windows_with(wanted)
        for number in windows:
            window = self.mixing.window(number)
            buckets = self._buckets.of(self.mixing.piece_of[window.stretches], window.rows)
            numbers = (firsts + self._tally[:, number])[buckets] + _places_among_equals(buckets)
            is_wanted = np.searchsorted(bounds, numbers, "right") % 2 == 1
            gathered.append([column[is_wanted] for column in (*window, numbers)])
            count += is_wanted.sum()
            if 2 * count >= self.mixing.window_rows or number == windows[-1]:
                *columns, numbers = map(np.concatenate, zip(*gathered, strict=True))
                batch = np.searchsorted(lasts, numbers)
                yield Load(Window(*columns), steps[batch], sizes[batch]).at(np.argsort(steps[batch], kind="stable"))
                gathered, count = [], 0

    def _deal(self, leg: Leg) -> None:
        sizes = np.array([np.diff(rest).sum() for rest in self._rests])
        self._leg, self.steps = leg, leg.length(sizes, self._whole_sizes)
        counts, chance = leg.batch_counts(sizes, self._whole_sizes), self.mixing.chance("batches")
        self._splits, surplus = np.zeros_like(counts), counts.sum() - self.steps * leg.world_size
        for _ in range(min(-surplus, (sizes - counts).sum())):  # Batches are split, until all ranks have as many.
            fullest = np.argmax(sizes / np.maximum(counts, 1))
            counts[fullest] += 1
            self._splits[fullest] += 1
        if surplus > 0 and len(counts) > 1 and leg.short != Short.NONE:  # Or the last could be the same in each epoch.
            dropped = np.searchsorted(counts.cumsum(), chance.choice(counts.sum(), surplus, replace=False), "right")
            counts -= np.bincount(dropped, minlength=len(counts))
        self._counts, self._sizes = counts, np.minimum(sizes, counts * leg.batch_size)
        self._starts = np.arange(leg.world_size + 1) * min(counts.sum(), self.steps * leg.world_size) // leg.world_size
        if len(counts) == 1:
            self._order = np.broadcast_to(0, counts[0])
        else:
            times = np.concatenate([self._times(bucket, chance) for bucket in range(len(counts))])
            self._order = np.repeat(np.arange(len(counts)), counts)[np.argsort(times, kind="stable")]
        given = (self._samples_before(bucket, self._starts[-1:])[0] for bucket in range(len(counts)))
        self.left_over = int(sizes.sum() - sum(given))

    def _times(self, bucket: int, chance: np.random.RandomState) -> np.ndarray:
        """For each of its batches, a moment in the window of its last sample."""
        rest, tally, edges = self._rests[bucket], self._tally[bucket], np.arange(self._counts[bucket] + 1)
        edges = self._samples_in(bucket, edges)
        firsts, lasts = _numbers_at(rest, edges[:-1]), _numbers_at(rest, edges[1:] - 1)
        windows = np.searchsorted(tally, lasts, "right") - 1
        firsts = np.maximum(firsts, tally[windows])
        moments = firsts + chance.random_sample(len(lasts)) * (lasts + 1 - firsts)
        moments = lasts + 0.5 if self._leg.short == Short.NONE else moments
        return np.asarray(windows + (moments - tally[windows]) / (tally[windows + 1] - tally[windows]))

    def _samples_in(self, bucket: int, batches: np.ndarray) -> np.ndarray:
        """Of so many of the bucket's first batches. A split halves a batch, and the short ones come last."""
        count, size, batch_size = self._counts[bucket], self._sizes[bucket], self._leg.batch_size
        full = max(count - 1 - 2 * self._splits[bucket], 0)
        in_short = np.maximum(batches - full, 0) * (size - full * batch_size) // max(count - full, 1)
        return np.asarray(np.minimum(batches, full) * batch_size + in_short)

    def _samples_before(self, bucket: int, places: np.ndarray) -> np.ndarray:
        """For each of those places in the order of batches, how many samples of the bucket's rest come before it."""
        if len(self._rests) > 1:
            places = np.searchsorted(np.flatnonzero(self._order == bucket), places)
        return self._samples_in(bucket, places)

    def _remove_handed_out(self) -> None:
        starts, ends = np.minimum(self._starts[:-1] + self._leg.steps, self._starts[1:]), self._starts[1:-1]
        for bucket, rest in enumerate(self._rests):
            lasts = [*self._samples_before(bucket, ends), self._whole_sizes[bucket]]
            spans = zip(self._samples_before(bucket, starts), lasts, strict=True)
            self._rests[bucket] = np.concatenate([_among(rest, *span) for span in spans])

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


def _numbers_at(ranges: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Of the numbers in these ranges, those at these places."""
    ends = np.diff(ranges).cumsum()
    at = np.searchsorted(ends, places, "right")
    return np.asarray(ranges[at, 1] - (ends[at] - places))


def _places_among_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    places = np.empty(len(values), np.int64)
    places[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return places
