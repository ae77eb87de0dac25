"""The one record that `dedup` leaves in an output."""

from typing import TypedDict


class Duplicates(TypedDict):
    """What the latest `dedup` found, for the report."""

    table: str  # Where it wrote that.
    field: str  # The vector that it compared.
    threshold: float  # The least cosine of a duplicate.
    samples: int  # That it compared.
    duplicates: int  # Of those.
    groups: int  # The samples that are kept in their place.
    histogram: list[int]  # Of each sample's cosine to its nearest, in equal steps from 0 to 1.
    # The `largest` groups, and pairs just `over` and `under` the threshold. A member is a shard, a key and a cosine.
    examples: dict[str, list[list[tuple[int, str, float]]]]
