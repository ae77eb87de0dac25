"""Aspect buckets: a few shapes of about one area, so that images keep their form and can still be batched."""

import math
from collections.abc import Sequence

Shape = tuple[int, int]  # Height and width.

_STEPS_A_SIDE = 16  # At 1024 that gives steps of 64, and the shapes that SDXL was trained on.


def default_buckets(side: int, multiple: int) -> tuple[Shape, ...]:
    """From 1:4 to 4:1, with no more area than the square. `side` is a multiple of `multiple`, and so is every side."""
    step = max(round(side / _STEPS_A_SIDE / multiple), 1) * multiple
    shorts = range(side, (side + 1) // 2 - 1, -step)
    wide = [(short, side + (side * side // short - side) // step * step) for short in shorts]
    return tuple(sorted({*wide, *((width, height) for height, width in wide)}, key=lambda shape: shape[1] / shape[0]))


def nearest(buckets: Sequence[Shape], width: int, height: int) -> Shape:
    """The one that crops least away. Of equals it is the first."""
    return min(buckets, key=lambda shape: abs(math.log(shape[1] * height / (shape[0] * width))))
