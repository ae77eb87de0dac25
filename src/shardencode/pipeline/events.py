"""What flows through the pipeline. Each shard is a Begin, its samples in some form, and an End."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardencode.errors import ShardFailed
from shardencode.sample import new_checksum
from shardencode.shard import Shard


class EncodeAgain(Exception):
    """The shard's values are in doubt. Nothing of this attempt is kept, and the rank makes another."""


@dataclass(eq=False)
class ShardRun:
    """One attempt at a shard. Each stage adds its part as the shard passes."""

    shard: Shard
    read: int = 0
    position: float = 0.0
    written: int = 0
    skipped: list[tuple[str, str]] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    field_bytes: Counter[str] = field(default_factory=Counter)
    stored_bytes: int = 0
    tokens: Counter[str] = field(default_factory=Counter)  # By encoder, the sum of its `length` output.
    forms: dict[str, Any] = field(default_factory=dict)
    other_kinds: dict[str, dict[str, str]] = field(default_factory=dict)
    kernels: dict[str, Any] = field(default_factory=dict)  # What ran, and its spot checks, as the receipt has them.
    checksum: Any = field(default_factory=new_checksum)  # Of the records that were read.
    failure: ShardFailed | None = None
    is_overtaken: bool = False  # Another rank has claimed or finished the shard.

    @property
    def is_void(self) -> bool:
        """Nothing of it will be kept, so the stages may pass over the rest."""
        return self.is_overtaken or self.failure is not None

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start


@dataclass
class Begin:
    run: ShardRun


class StartOver:
    """The shard's samples so far are void."""


@dataclass
class End:
    read: int
    position: float
    notes: Counter[str]
    failure: ShardFailed | None


@dataclass
class Batch:
    keys: list[str]
    values: list[dict[str, Any]]  # Each sample's input fields, by field name or reference.
    position: float
    inputs: dict[tuple[str, str | None], Any]  # By encoder and the name that `prepare` gave.
    input_bytes: int = 0
    value_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.value_bytes


@dataclass
class Encoded:
    keys: list[str]
    values: list[dict[str, Any]]
    position: float
    outputs: dict[str, Any]  # Host tensors by reference, valid once `wait` has returned.
    wait: Callable[[], float]  # Returns the seconds that the device spent on the batch.
    nbytes: int
