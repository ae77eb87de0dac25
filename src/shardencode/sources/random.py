"""Seeded random rows in the form that `numeric_csv` gives, for trying a trainer without data."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardencode.options import RunOptions, option
from shardencode.sample import Record
from shardencode.shard import Shard, digest, fingerprint
from shardencode.sources.base import Listing, Sieve, Source


class RandomSource(Source):
    """`type = "random"`."""

    rows: dict[str, int]  # By split.
    seed: int = option(default=0, minimum=0)  # Decides all values.
    width: int = option(default=150_528, minimum=1)  # Values in a row.
    classes: int = option(default=10, minimum=1)  # How many labels there are.
    shard_size: int = option(default=10_000, minimum=1)  # Rows.

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        shards = []
        for split, total in self.rows.items():
            for ordinal, start in enumerate(range(0, total, self.shard_size), 1):
                name, end = f"{split}_{ordinal:03d}", min(start + self.shard_size, total)
                size, content = (end - start) * self.width, fingerprint("", name)
                shards.append(
                    Shard(name=name, size=size, fingerprint=content, part=[start, end], split=split, ordinal=ordinal)
                )
        return Listing(shards)

    def is_row_number(self, shard: Shard, key: str) -> bool:
        return True

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record]:
        random = np.random.default_rng([self.seed, int(digest(shard.name), 16)])
        start, end = shard.part
        for row in range(start, end):
            fields = {"label": int(random.integers(self.classes)), "values": random.integers(256, size=self.width)}
            yield Record(f"{shard.split}-{row}", fields, (row + 1 - start) / (end - start))
