"""How a map is cut into tiles, and the one place where kernels start."""

from typing import Any

import triton

GPU_TILE = 1 << 11  # Values in a tile.
# The interpreter's time goes by the number of tiles, and it has no registers to run out of.
TILE = 1 << 17 if triton.knobs.runtime.interpret else GPU_TILE
_WIDEST = 128


def tile(pixels: int, width: int) -> tuple[int, int]:
    """A tile's pixels and channels, for kernels that treat each channel alone."""
    channels = min(triton.next_power_of_2(width), _WIDEST)
    return min(TILE // channels, triton.next_power_of_2(pixels)), channels


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    kernel[(programs,)](*arguments, **constants)
