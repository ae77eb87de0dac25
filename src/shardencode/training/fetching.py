"""Reading a schedule's samples ahead of training, on threads."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardencode.output import Chain, ChainReader, Finished
from shardencode.storage import in_parallel
from shardencode.training.contents import Item, as_item
from shardencode.training.mixing import Buckets, Mixing
from shardencode.training.schedule import Load

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 16  # Shards that are read at once from remote storage.


class Fetcher:
    """Reads one load after another. A shard stays open for as long as its group lasts."""

    def __init__(
        self, chain: Chain, shards: list[Finished], fields: Collection[str], mixing: Mixing, threads: int
    ) -> None:
        self._open = partial(chain.reader, fields=fields, ahead=False)
        self._shards, self._mixing, self._threads = shards, mixing, threads
        self._readers: dict[int, ChainReader] = {}  # By stretch.
        self._is_stopped = threading.Event()

    def read(self, load: Load) -> tuple[Load, list[Item]]:
        stretches, rows, _ = load.samples
        group_of = self._mixing.group_of
        self.finish([stretch for stretch in self._readers if group_of[stretch] < group_of[stretches.min()]])
        items: list[Any] = [None] * len(rows)

        def read_stretch(places: np.ndarray) -> None:
            if self._is_stopped.is_set():
                return
            if (stretch := int(stretches[places[0]])) not in self._readers:
                self._readers[stretch] = self._open(self._shards[self._mixing.shard_of[stretch]])
            for place, sample in zip(places.tolist(), self._readers[stretch].rows(rows[places].tolist()), strict=True):
                items[place] = as_item(*sample)

        order = np.lexsort((rows, stretches))
        self._each(read_stretch, np.split(order, np.flatnonzero(np.diff(stretches[order])) + 1))
        return load, items

    def finish(self, stretches: list[int] | None = None) -> None:
        """Close those, or all."""
        readers = [self._readers.pop(stretch) for stretch in (list(self._readers) if stretches is None else stretches)]
        self._each(ChainReader.finish, readers)

    def stop(self) -> None:
        self._is_stopped.set()

    def _each(self, function: Callable[[T], None], items: list[T]) -> None:
        deque(ahead(function, items, self._threads if self._threads > 1 else 0, len(items)), maxlen=0)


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


def read_buckets(chain: Chain, shards: list[Finished], fields: list[str]) -> Buckets:
    """Two samples share a bucket if each of these fields has the same shape in both."""
    numbers: dict[Any, int] = {}
    by_shard = []
    for shapes, kinds in in_parallel(partial(_shapes_in, chain, fields), shards, REQUESTS):
        own = [numbers.setdefault(each, len(numbers)) for each in shapes]
        by_shard.append(np.array(own, np.min_scalar_type(len(numbers)))[kinds])
    sizes = np.sum([np.bincount(own, minlength=len(numbers)) for own in by_shard], 0)
    return Buckets(sizes.tolist(), by_shard)


def _shapes_in(chain: Chain, fields: list[str], finished: Finished) -> tuple[list[Any], np.ndarray]:
    """The shard's combinations of shapes, and which of them each sample has."""
    shapes: list[list[tuple[int, ...]]] = []
    kinds = []
    for output, shard, receipt, rows in chain.parts(finished):
        names = [name for name in fields if chain.fields[name] is output]
        if names and (index := output.index(shard, receipt, names)):
            own = [([shape for _, shape in index.forms[name]], index.form_numbers[name][rows]) for name in names]
        elif names:
            read = [[row[name].shape for name in names] for _, row in output.samples(shard, receipt, names, rows)]
            own = [(list(column), np.arange(len(read))) for column in zip(*read, strict=True)]
        else:
            continue
        shapes += [listed for listed, _ in own]
        kinds += [numbers for _, numbers in own]
    distinct, which = np.unique(np.stack(kinds, 1), axis=0, return_inverse=True)
    return [tuple(listed[n] for listed, n in zip(shapes, each, strict=True)) for each in distinct], which.ravel()
