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
from shardencode.sources.join.tables import JoinedRows


class EncodeAgain(Exception):
    """The shard's values are in doubt. Nothing of this attempt is kept, and the rank makes another."""


class StartOver(Exception):
    """Ends a run whose source has taken its records back. The next run is of the same shard."""


@dataclass(eq=False)
class ShardRun:
    """One attempt at a shard. Each stage adds its part as the shard passes."""

    shard: Shard  # What it is an attempt at.
    read: int = 0  # Samples, once the shard has been read.
    position: float = 0.0  # How much of the shard those are, from 0 to 1.
    written: int = 0  # Samples so far.
    skipped: list[tuple[str, str]] = field(default_factory=list)  # A key and a reason for each.
    filtered: list[tuple[str, str]] = field(default_factory=list)  # Likewise.
    lacking: list[int] = field(default_factory=list)  # The places of those two kinds among the samples that were read.
    joined: JoinedRows = field(default_factory=JoinedRows)  # What the samples got from a joined table.
    notes: Counter[str] = field(default_factory=Counter)  # What was odd, and kept.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # Of work, by stage.
    encoder_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # On the device.
    waits: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # As `bottleneck.py` names them.
    batches: int = 0  # How many its samples were encoded in.
    buckets: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # As the receipt has them.
    cropped: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # Likewise.
    field_bytes: Counter[str] = field(default_factory=Counter)  # By field.
    stored_bytes: int = 0  # Of its files.
    row_totals: Counter[str] = field(default_factory=Counter)  # The sum of each output that a `Saving` counts rows by.
    forms: dict[str, Any] = field(default_factory=dict)  # Each field's kind, dtype and shape.
    other_kinds: dict[str, dict[str, str]] = field(default_factory=dict)  # By field and key, the exceptions.
    kernels: dict[str, Any] = field(default_factory=dict)  # What ran, and its spot checks, as the receipt has them.
    checksum: Any = field(default_factory=new_checksum)  # Of the records that were read.
    failure: ShardFailed | None = None  # Why it cannot be finished.
    starts_over: bool = False  # Whatever came of it, the next run takes its place.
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
    """The events up to the next End belong to this run."""

    run: ShardRun  # Which the stages fill in.


@dataclass
class End:
    """What the reader found."""

    read: int  # Samples.
    position: float  # How much of the shard those are, from 0 to 1.
    notes: Counter[str]  # The source's.
    failure: ShardFailed | StartOver | None  # Why the run is not to be committed.


@dataclass
class Batch:
    """Prepared samples of one shard and one shape, on the host."""

    keys: list[str]  # In input order.
    values: list[dict[str, Any]]  # Each sample's input fields, by field name or reference.
    position: float  # In the shard, of the last sample.
    inputs: dict[tuple[str, str | None], Any]  # By encoder and the name that `prepare` gave.
    numbers: list[int] = field(default_factory=list)  # Each sample's place among the shard's good ones.
    input_bytes: int = 0  # Of `inputs`.
    value_bytes: int = 0  # Of `values`.

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.value_bytes


@dataclass
class Encoded:
    """A batch that has been queued on the device."""

    keys: list[str]  # As the batch's.
    numbers: list[int]  # As the batch's.
    values: list[dict[str, Any]]  # As the batch's.
    position: float  # As the batch's.
    outputs: dict[str, Any]  # Host tensors by reference, valid once `wait` has returned.
    wait: Callable[[], float]  # Returns the seconds that the device spent on the batch.
    laps: Callable[[], dict[str, float]]  # After that, gives each encoder's part of them.
    nbytes: int  # Of `outputs` and `values`.
