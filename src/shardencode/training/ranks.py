"""Which rank a reader is, and whether the ranks agree."""

import sys
from collections import Counter
from types import FrameType
from typing import NamedTuple

import torch.distributed

from shardencode.errors import UsageError

_comparisons: Counter[str] = Counter()


class ReaderPlace(NamedTuple):
    """A reader among those that share the samples."""

    rank: int  # From 0.
    world_size: int  # How many there are.


def given_place(rank: int | None, world_size: int | None) -> ReaderPlace | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(f"rank={rank} and world_size={world_size} do not fit. Give both, with 0 <= rank < world_size.")
    return ReaderPlace(rank, world_size)


def distributed_place() -> ReaderPlace | None:
    """Ask as late as possible, because a reader may be made before `init_process_group`."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return ReaderPlace(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def first_ranks_value(topic: str, value: str) -> str:
    """What the first rank to come here said about the topic. No rank waits for another, so none can hang."""
    if not distributed_place():
        return value
    _comparisons[topic] += 1
    store = torch.distributed.distributed_c10d._get_default_store()
    return store.compare_set(f"shardencode/{topic}/{_comparisons[topic]}", "", value).decode()


def accelerate_wrapper() -> str | None:
    """The name of the class in Accelerate's data_loader.py that is calling, if one is.

    Its `prepare` shards a dataset without telling it, and offers no hook. Its calls of `set_epoch` and `len` are the
    only trace.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(5):
        if frame and frame.f_globals.get("__name__") == "accelerate.data_loader":
            return frame.f_code.co_qualname.partition(".")[0]
        frame = frame and frame.f_back
    return None
