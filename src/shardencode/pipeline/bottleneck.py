"""Which stage limits a rank, from how long its queues made the others wait.

Stages overlap, so busy time misleads. But the stages after the slowest wait for work, and those before it for room.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

# Each wait as the receipts name it, and in words. `elapsed` is the time in which they were measured.
WAITS = {
    "read": "the workers waited for input",
    "prepare": "the encoders waited for batches",
    "write": "the encoders waited for the writers",
    "device": "the writers waited for the GPU",
}
_NOTICEABLE = 0.1


def shares(waits: Mapping[str, float]) -> dict[str, float]:
    """Of the time, for each wait. Several writers may wait at once."""
    return {name: min(waits.get(name, 0) / max(waits.get("elapsed", 0), 1e-9), 1) for name in WAITS}


def bottleneck(waits: Mapping[str, float]) -> str:
    waited = {name for name, share in shares(waits).items() if share > _NOTICEABLE}
    # A GPU works after its batch is queued, so a slow one holds the encoders up through the writers.
    if "write" in waited and "device" not in waited:
        return "serialising and sending"
    if "prepare" in waited:
        return "reading the input" if "read" in waited else "decoding and resizing"
    return "the encoders"


def totals(seconds: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Of several shards, name by name."""
    summed = defaultdict[str, float](float)
    for each in seconds:
        for name, value in each.items():
            summed[name] += value
    return summed
