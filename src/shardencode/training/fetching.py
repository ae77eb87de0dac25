"""Reading a schedule's samples ahead of training, on threads."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardencode.output import ChainReader
from shardencode.training.contents import Item, as_item
from shardencode.training.mixing import Mixing
from shardencode.training.pool import REQUESTS, EpochPiece, Pool
from shardencode.training.schedule import Load

T = TypeVar("T")
R = TypeVar("R")

LOAD_BYTES = 512 << 20  # One load is handed out while the next is read.


class Fetched(NamedTuple):
    """A sample as it is stored, on its way into a batch."""

    item: Item  # Its repeats may share it.
    output: int  # The place of its output among the Loader's.
    draw: float  # See `Window`.
    step: int  # At which it is handed out.
    batch_size: int  # Of that step.


@dataclass
class _OpenShard:
    """One that is open."""

    reader: ChainReader  # Of the Loader's fields.
    other_bytes: float  # See `Pool.other_bytes`.
    group: int = 0  # The latest that it was read for.


class Fetcher:
    """Reads one load after another. A shard stays open for as long as its group lasts."""

    def __init__(self, pool: Pool, mixing: Mixing, in_order: bool, workers: int) -> None:
        self._pool, self._mixing, self._in_order, self._workers = pool, mixing, in_order, workers
        self._chains = [contents.open() for contents in pool.outputs]
        is_remote = any(output.sink.store.remote for chain in self._chains for output in chain.outputs)
        self._threads = max(workers, REQUESTS if is_remote else 0)
        self._shards: dict[tuple[int, ...], _OpenShard] = {}
        self._is_stopped = threading.Event()

    def batches(self, loads: Iterable[Load], first_step: int) -> Generator[list[Fetched], None, None]:
        """The samples of each step."""
        reading, waiting, step = self._read(loads), dict[int, list[Fetched]](), first_step
        lots = ahead(lambda _: next(reading, None), itertools.count(), min(self._workers, 1), 1)
        try:
            while (lot := next(lots)) is not None:
                while lot:  # So that each sample's memory is free once its batch is.
                    sample = lot.popleft()
                    waiting.setdefault(sample.step, []).append(sample)
                    while step in waiting and len(waiting[step]) == waiting[step][0].batch_size:
                        yield waiting.pop(step)
                        step += 1
        finally:
            self._is_stopped.set()
            lots.close()

    def _read(self, loads: Iterable[Load]) -> Iterator[deque[Fetched]]:
        for load in loads:
            stretches, rows, _ = load.samples
            self._close(self._mixing.group_of[stretches.min()])
            distinct, which = np.unique(stretches, return_inverse=True)
            shards = self._open(distinct.tolist())
            sizes = self._pool.bucket_bytes[self._pool.buckets.of(self._mixing.piece_of[stretches], rows)]
            ends = np.cumsum(sizes + np.array([shard.other_bytes for shard in shards])[which])
            lots = ends * (ends[-1] // LOAD_BYTES + 1) // (ends[-1] + 1)  # Of equal size.
            for places in _runs(np.arange(len(rows)), lots):
                yield self._read_lot(load.at(places))
        self._close(len(self._mixing.group_of))

    def _read_lot(self, load: Load) -> deque[Fetched]:
        stretches, rows, draws = load.samples
        rows, outputs, items = rows.copy(), np.empty_like(rows), list[Any]([None] * len(rows))
        by_shard: dict[tuple[int, ...], list[np.ndarray]] = {}
        order = np.argsort(stretches)
        for places in _runs(order, stretches[order]):
            name, piece = self._place_of(int(stretches[places[0]]))
            rows[places] = rows[places] if piece.rows is None else piece.rows[rows[places]]
            outputs[places] = piece.output
            by_shard.setdefault(name, []).append(places)

        def read_shard(name: tuple[int, ...]) -> None:
            if not self._is_stopped.is_set():
                places = np.concatenate(by_shard[name])
                wanted, which = np.unique(rows[places], return_inverse=True)
                read = [as_item(*sample) for sample in self._shards[name].reader.rows(wanted.tolist())]
                for place, at in zip(places.tolist(), which.tolist(), strict=True):
                    items[place] = read[at]

        self._each(read_shard, list(by_shard))
        return deque(map(Fetched, items, *(each.tolist() for each in (outputs, draws, load.steps, load.batch_sizes))))

    def _place_of(self, stretch: int) -> tuple[tuple[int, ...], EpochPiece]:
        """With a name for its reader. One that can seek serves all of a shard's repeats."""
        piece = self._pool.pieces[self._mixing.piece_of[stretch]]
        return (stretch,) if self._in_order else (piece.output, piece.finished.shard.number), piece

    def _open(self, stretches: list[int]) -> list[_OpenShard]:
        def open_shard(name: tuple[int, ...]) -> None:
            if not self._is_stopped.is_set():
                chain = self._chains[pieces[name].output]
                parts = chain.parts(pieces[name].finished)
                reader = ChainReader(parts, {field: chain.fields[field] for field in self._pool.forms}, ahead=False)
                self._shards[name] = _OpenShard(reader, self._pool.other_bytes(chain, parts))

        pieces = dict(places := [self._place_of(stretch) for stretch in stretches])
        self._each(open_shard, [name for name in pieces if name not in self._shards])
        for stretch, (name, _) in zip(stretches, places, strict=True):
            self._shards[name].group = self._mixing.group_of[stretch]
        return [self._shards[name] for name, _ in places]

    def _close(self, group: int) -> None:
        """Those of the groups before it."""
        over = [name for name, shard in self._shards.items() if shard.group < group]
        self._each(ChainReader.finish, [self._shards.pop(name).reader for name in over])

    def _each(self, function: Callable[[T], None], items: list[T]) -> None:
        deque(ahead(function, items, self._threads if self._threads > 1 else 0, len(items)), maxlen=0)


def _runs(places: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """The places, cut wherever their value changes."""
    return np.split(places, np.flatnonzero(np.diff(values)) + 1)


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int, depth: int) -> Generator[R, None, None]:
    """`map`, with up to `depth` results under way beside the one that is given. With no threads, nothing is."""
    if not threads:
        yield from map(function, items)
        return
    pool, running = ThreadPoolExecutor(threads, "shardencode"), deque[Future[R]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > depth:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
