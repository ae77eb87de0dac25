"""Which vectors are near an earlier one that is kept.

Going through them in order, each is compared with those kept so far. So a duplicate is always within the threshold
of the sample that stands for it, a slow pan is not chained into one group, and equal vectors cost one comparison each.
Many vectors are clustered first. Each then joins its few nearest clusters, and is compared only there.
"""

import logging
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch.nn import functional as F

from shardencode.curate.progress import tracked

log = logging.getLogger(__name__)

EXACT_UP_TO = 50_000
DIGITS = 4  # Of a similarity. One that rounds to the threshold has reached it.
_CLUSTERS_JOINED = 4
_CLUSTERS_A_ROOT = 2.5  # Times the root of the count. Then assigning costs about as much as comparing.
_TRAINED_ON_EACH, _ROUNDS = 16, 3
_HELD_BYTES = 256 << 20
_TILE = 8192


class Search:
    """`run` fills `nearest` and `similarity`. A sample is a duplicate of its nearest if that reaches the threshold."""

    def __init__(self, vectors: np.ndarray, threshold: float, device: torch.device) -> None:
        """The vectors are N x D, and may be a map of a file."""
        self._vectors, self._device, self._least = vectors, device, threshold - 10**-DIGITS / 2
        self._block = 256 if device.type == "cpu" else 4096
        self._random = np.random.default_rng(0)
        self.nearest = np.full(len(vectors), -1, np.int64)
        self.similarity = np.zeros(len(vectors), np.float32)

    @property
    def is_duplicate(self) -> np.ndarray:
        return self.similarity >= self._least

    def run(self) -> "Search":
        rows = np.arange(len(self._vectors))
        while len(rows) > EXACT_UP_TO:
            for members in self._clusters(rows):
                self._compare(members, range(0, len(members), self._block))
            rows = self._regroup()
        self._compare(rows, tracked(range(0, len(rows), self._block), "comparing"))
        return self

    def _load(self, rows: np.ndarray) -> torch.Tensor:
        return F.normalize(torch.from_numpy(self._vectors[rows]).to(self._device).float())

    def _compare(self, members: np.ndarray, starts: Iterable[int]) -> None:
        """Exactly, among these rows, which rise. `starts` are those of their blocks."""
        width = self._vectors.shape[1]
        room = max(_HELD_BYTES // (4 * width * _TILE), 1) * _TILE
        held = torch.empty(min(len(members), room), width, device=self._device)  # The first of the kept ones.
        kept, count = np.empty_like(members), 0
        for start in starts:
            block = self._load(rows := members[start : start + self._block])
            for first in range(0, count, _TILE):
                tile = slice(first, min(first + _TILE, count))
                self._note(rows, block @ (held[tile] if first < room else self._load(kept[tile])).T, kept[tile])
            within, is_kept = (block @ block.T).tril_(-1), self.similarity[rows] < self._least
            if len(contested := torch.nonzero(within.amax(1) >= self._least)[:, 0]):
                for at, is_near in zip(
                    contested.tolist(), (within[contested] >= self._least).cpu().numpy(), strict=True
                ):
                    is_kept[at] &= not (is_near & is_kept).any()
            chosen = torch.from_numpy(is_kept).to(self._device)
            self._note(rows, within.mul_(chosen), rows)
            added = rows[is_kept]
            kept[count : count + len(added)] = added
            held[count : count + len(added)] = block[chosen][: max(len(held) - count, 0)]
            count += len(added)

    def _note(self, rows: np.ndarray, similarities: torch.Tensor, others: np.ndarray) -> None:
        best = similarities.amax(1).cpu().numpy()
        if len(better := np.flatnonzero(best > self.similarity[rows])):
            # NumPy's argmax is several times as fast as torch's on a CPU.
            places = similarities.numpy().argmax(1) if similarities.is_cpu else similarities.argmax(1).cpu().numpy()
            self.similarity[rows[better]], self.nearest[rows[better]] = best[better], others[places[better]]

    def _clusters(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The members of each that are no duplicates by then."""
        centres = self._centres(rows, round(_CLUSTERS_A_ROOT * math.sqrt(len(rows))))
        homes, step = np.empty((len(rows), _CLUSTERS_JOINED), np.int32), self._rows_beside(centres)
        for start in tracked(range(0, len(rows), step), "assigning to clusters"):
            near = self._load(rows[start : start + step]) @ centres.T
            homes[start : start + step] = near.topk(_CLUSTERS_JOINED, sorted=False).indices.cpu().numpy()
        order = np.argsort(homes.ravel(), kind="stable")
        for places in tracked(np.split(order, np.bincount(homes.ravel()).cumsum()[:-1]), "comparing"):
            members = rows[places // _CLUSTERS_JOINED]
            yield members[self.similarity[members] < self._least]

    def _centres(self, rows: np.ndarray, count: int) -> torch.Tensor:
        """By k-means on a sample."""
        sample = self._random.choice(rows, min(count * _TRAINED_ON_EACH, len(rows)), replace=False)
        centres, sample = self._load(sample[:count]), np.sort(sample)
        step = self._rows_beside(centres)
        for _ in tracked(range(_ROUNDS), "clustering"):
            sums = centres.cpu() * 1e-3  # On the host, where the order of a sum is fixed. An empty cluster stays.
            for start in range(0, len(sample), step):
                block = self._load(sample[start : start + step])
                sums.index_add_(0, (block @ centres.T).argmax(1).cpu(), block.cpu())
            centres = F.normalize(sums).to(self._device)
        return centres

    def _rows_beside(self, centres: torch.Tensor) -> int:
        return max(self._block * _TILE // len(centres), self._block)

    def _regroup(self) -> np.ndarray:
        """A sample that stood for others may prove a duplicate in a later cluster. Its group then follows it.

        This returns those that are too far from their new leader, and so are kept again.
        """
        is_duplicate = self.is_duplicate
        moved = left = np.flatnonzero(is_duplicate & is_duplicate[self.nearest])
        while len(left):
            self.nearest[left] = self.nearest[self.nearest[left]]
            left = left[is_duplicate[self.nearest[left]]]
        for rows in (moved[start : start + _TILE] for start in range(0, len(moved), _TILE)):
            self.similarity[rows] = (self._load(rows) * self._load(self.nearest[rows])).sum(1).cpu().numpy()
        return moved[self.similarity[moved] < self._least]
