"""Floats in 8 bits each. Along the last axis come the values as int8, and then a float16 scale for each 32 of them."""

import numpy as np

_BLOCK = 32
LARGEST = 127 * float(np.finfo(np.float16).max)


def packed(values: np.ndarray) -> np.ndarray:
    width = values.shape[-1]
    if not width:
        return values.astype(np.int8)
    needed = np.maximum.reduceat(np.abs(values), np.arange(0, width, _BLOCK), -1) / np.float32(127)
    scales = needed.astype("<f2")
    scales.view("<u2")[...] += scales < needed  # The next float16 up, so that no value is clipped.
    steps = scales.astype(np.float32)
    steps[steps == 0] = 1
    whole = np.rint(values / steps.repeat(_BLOCK, -1)[..., :width]).astype(np.int8)
    return np.concatenate([whole, np.ascontiguousarray(scales).view(np.int8)], -1)


def unpacked(stored: np.ndarray) -> np.ndarray:
    width = unpacked_width(stored.shape[-1])
    scales = np.ascontiguousarray(stored[..., width:]).view("<f2").astype(np.float32)
    return np.asarray(stored[..., :width] * scales.repeat(_BLOCK, -1)[..., :width])


def packed_width(width: int) -> int:
    return width + 2 * -(-width // _BLOCK)


def unpacked_width(width: int) -> int:
    return width - 2 * -(-width // (_BLOCK + 2))


def errors(values: np.ndarray) -> np.ndarray:
    """For each vector along the last axis that is not zero, the length of what packing loses over its own."""
    lost, lengths = (np.linalg.norm(each, axis=-1).ravel() for each in (unpacked(packed(values)) - values, values))
    return np.asarray(lost[lengths > 0] / lengths[lengths > 0])
