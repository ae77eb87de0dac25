"""How images have fallen into buckets, for the dry run and the report."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass
class BucketUse:
    """One encoder's, over several shards."""

    samples: Counter[str] = field(default_factory=Counter)  # By shape, as in `480x832` or `81x480x832`.
    cropped: float = 0.0  # The sum of the shares of the images that were cropped away.

    def tallest_first(self) -> dict[str, int]:
        def aspect(shape: str) -> list[float]:
            *frames, height, width = map(int, shape.split("x"))
            return [width / height, *frames]

        return {shape: self.samples[shape] for shape in sorted(self.samples, key=aspect)}

    def axes_text(self) -> str:
        return "frames x height x width" if any(shape.count("x") > 1 for shape in self.samples) else "height x width"

    def cropped_text(self) -> str:
        return f"{self.cropped / self.samples.total():.1%} of an image is cropped away, on average"


def bucket_use(shards: Iterable[tuple[Mapping[str, Mapping[str, int]], Mapping[str, float]]]) -> dict[str, BucketUse]:
    """By encoder, from each shard's `buckets` and `cropped`, as its receipt has them."""
    use = defaultdict[str, BucketUse](BucketUse)
    for buckets, cropped in shards:
        for name, samples in buckets.items():
            use[name].samples.update(samples)
            use[name].cropped += cropped.get(name, 0.0)
    return use
