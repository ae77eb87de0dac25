"""What flows through the pipeline. Each pass of a shard is a Begin, its samples in some form, and an End.

A stage keeps its own counts, and hands them on with the End. So one thread at a time owns them.
"""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from shardencode.errors import ShardFailed
from shardencode.pipeline.reuse import OldFiles
from shardencode.planning.checksums import Checksums
from shardencode.reasons import Obstacle
from shardencode.shard import Shard


class EncodeAgain(Exception):
    """Nothing of this pass is kept, and the shard gets another: its records were taken back, or its values doubted."""


@dataclass(frozen=True, eq=False)
class Begin:
    """The events up to the next End are one pass of this shard."""

    shard: Shard  # As the plan has it.
    old: OldFiles | None = None  # What it may copy from.
    dropped: threading.Event = field(default_factory=threading.Event)  # Nothing will be kept, so stages skip the rest.


class Repeats:
    """The shards that are to get another pass. Any stage may add one, and the reader takes it next."""

    def __init__(self) -> None:
        self._due, self._added = deque[Shard](), WeakSet[Begin]()

    def __bool__(self) -> bool:
        return bool(self._due)

    def add(self, begin: Begin) -> None:
        """Once for each pass, however many stages ask."""
        begin.dropped.set()
        if begin not in self._added:
            self._added.add(begin)
            self._due.append(begin.shard)

    def before(self, shards: Iterable[Shard]) -> Iterator[Shard]:
        shards = iter(shards)
        while shard := self._due.popleft() if self._due else next(shards, None):
            yield shard


@dataclass
class Intake:
    """What the reader found in a shard."""

    checksums: Checksums  # Of its records.
    count: int = 0  # Samples.
    position: float = 1.0  # How much of the shard those are, from 0 to 1.
    notes: Counter[str] = field(default_factory=Counter)  # The source's.
    seconds: float = 0.0  # Of work.


@dataclass
class Tally:
    """What became of a shard's samples in the workers. The batch thread adds it up."""

    skipped: list[tuple[str, str]] = field(default_factory=list)  # A key and a reason for each.
    filtered: list[tuple[str, str]] = field(default_factory=list)  # Likewise.
    lacking: list[int] = field(default_factory=list)  # The places of those two kinds among the samples that were read.
    notes: Counter[str] = field(default_factory=Counter)  # What was odd, and kept.
    amounts: Counter[str] = field(default_factory=Counter)  # As the receipt has them.
    buckets: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # As the receipt has them.
    cropped: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # Likewise.
    obstacles: dict[str, Obstacle] = field(default_factory=dict)  # By key, for the skips that have one.
    origins: list[bytes] = field(default_factory=list)  # For the index, a line for each good sample.
    copied: Counter[str] = field(default_factory=Counter)  # As the receipt has them.
    seconds: float = 0.0  # Of the workers' work.


@dataclass(frozen=True)
class End:
    """Each stage passes on a copy that has its own part too."""

    read: Intake  # The reader's.
    failure: ShardFailed | EncodeAgain | None = None  # Why the pass is not to be committed.
    tally: Tally = field(default_factory=Tally)  # The batch thread's.
    waits: dict[str, float] = field(default_factory=dict)  # The main thread's, as `bottleneck.py` names them.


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
    old_rows: list[dict[str, int]] = field(default_factory=list)  # If any encoder is not to run, each sample's.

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
    old_rows: list[dict[str, int]] = field(default_factory=list)  # As the batch's.
