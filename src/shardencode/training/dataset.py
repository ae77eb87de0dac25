"""Single samples, for a torch DataLoader."""

import logging
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardencode.errors import UsageError
from shardencode.output import Finished
from shardencode.shard import digest
from shardencode.training.contents import Contents, Described, Item, OneOrMore, as_item, collate
from shardencode.training.ranks import ReaderPlace, accelerate_wrapper, distributed_place, given_place
from shardencode.training.shared_memory import fall_back_to_pipes, shared_number

log = logging.getLogger(__name__)

_RowRange = tuple[Finished, range]  # Some rows of a shard.

_LARGE_SHARD = 64 << 20


class Dataset(Described, IterableDataset[Item]):
    """The samples of an output, each a dict of `__key__` and its fields, with arrays as tensors.

    Across all ranks and DataLoader workers, one pass gives every sample exactly once, and the ranks' counts differ by
    at most one. `rank` and `world_size` default to torch.distributed's. With a `seed`, the shards are shuffled, and
    then the samples within a buffer, and of several splits it gives `train`.
    `storage` takes the access keys of [output], such as `endpoint_url`.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        fields: OneOrMore = None,
        split: OneOrMore = None,
        seed: int | None = None,
        shuffle_buffer: int = 1000,
        rank: int | None = None,
        world_size: int | None = None,
        allow_unfinished: bool = False,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        way_out = None if allow_unfinished else "Finish the job, or pass allow_unfinished=True."
        contents = Contents(location, storage, split, shuffles=seed is not None, way_out=way_out)
        self._describe(contents, contents.chosen(fields), contents.total)
        self._done, self._padded = contents.done, contents.padded(self.fields)
        self._seed, self._buffer_size = seed, max(shuffle_buffer, 1)
        self._given_place, self._parents_place = given_place(rank, world_size), distributed_place()
        self._epoch = shared_number()
        self._allow_unfinished = allow_unfinished
        self._indexed = (
            set.intersection(*(o.ledger.indexed() for o in contents.open().outputs)) if allow_unfinished else set()
        )
        self._is_sharded_by_accelerate = self._is_dispatched = False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask."""
        return vars(self) | {"_parents_place": distributed_place() or self._parents_place}

    def __len__(self) -> int:
        """This rank's samples. `total` counts those of all ranks."""
        self._notice_accelerate()
        if self._allow_unfinished:
            return sum(len(rows) for _, rows in self._pieces())
        return len(_part(range(self.total), *self._place()))

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError("a shardencode.Dataset streams, and has no index. Iterate over it, with a seed to shuffle.")

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass another order."""
        if self._notice_accelerate() == "IterableDatasetShard":
            self._require_one_order()
        self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Item]:
        pieces, seed = self._pieces(), f"{self._seed} {int(self._epoch)}"
        own = range(sum(len(rows) for _, rows in pieces))
        if worker := get_worker_info():
            own = _part(own, worker.id, worker.num_workers)
            fall_back_to_pipes()
        if self._seed is None:
            return self._read(_cut(pieces, own))
        random.Random(seed).shuffle(pieces)
        start = _part(range(self.total), *self._place()).start + own.start
        return _shuffled(self._read(_cut(pieces, own)), self._buffer_size, random.Random(f"{seed} {start}"))

    def collate(self, samples: Sequence[Item]) -> Item:
        """For `collate_fn`. A trimmed field is padded with zeros, and `NAME.mask` marks its real rows.

        Arrays from different buckets cannot be stacked, and stay a list.
        """
        batch = collate(samples, self._padded)
        if self._is_dispatched:
            return {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
        return batch

    def _place(self) -> ReaderPlace:
        if self._is_sharded_by_accelerate:
            return ReaderPlace(0, 1)
        return self._given_place or distributed_place() or self._parents_place or ReaderPlace(0, 1)

    def _pieces(self) -> list[_RowRange]:
        """This rank's. They follow from nothing in which ranks may differ, such as the seed."""
        place = self._place()
        if self._allow_unfinished and place.world_size > 1:
            return [(finished, rows) for finished in self._done if (rows := self._share_of(finished, place))]
        shards = [(finished, range(finished.count)) for finished in self._done]
        if self._seed is not None and place.world_size > 1:
            random.Random(f"ranks {int(self._epoch)}").shuffle(shards)
        return _cut(shards, _part(range(self.total), *place))

    def _share_of(self, finished: Finished, place: ReaderPlace) -> range:
        """Ranks may have seen different shards finish, so each shard is shared out without a look at the others."""
        (rank, ranks), shard = place, finished.shard
        if shard.size > _LARGE_SHARD and shard.number not in self._indexed:  # No rank could seek in it.
            return range(finished.count if shard.number % ranks == rank else 0)
        # The odd samples go to the ranks in turn, from one shard to the next.
        return _part_in_turn(finished.count, (rank - shard.number * finished.count) % ranks, ranks)

    def _read(self, pieces: list[_RowRange]) -> Iterator[Item]:
        chain = self._contents.open()
        for finished, rows in pieces:
            for key, row in chain.reader(finished, self.fields).rows(rows):
                yield as_item(key, row)

    def _notice_accelerate(self) -> str | None:
        """Accelerate's `prepare` shares the samples out itself, so it must be given all of them."""
        wrapper = accelerate_wrapper()
        if wrapper not in ("IterableDatasetShard", "DataLoaderDispatcher"):
            return None
        if self._given_place and self._given_place.world_size > 1:
            raise UsageError(
                "this Dataset has a rank and a world_size, and Accelerate's `prepare` would shard it a second time.\n"
                "Leave them out, or do not pass its DataLoader to `prepare`."
            )
        if wrapper == "DataLoaderDispatcher" and not self._is_dispatched:
            self._is_dispatched = True
            log.warning(
                "Accelerate reads on rank 0 and can send only tensors, so `collate` leaves out __key__ and other "
                "lists. To keep them, set dispatch_batches=False, or use shardencode.Loader"
            )
        self._is_sharded_by_accelerate = True
        return wrapper

    def _require_one_order(self) -> None:
        """Here every rank reads all samples, and Accelerate keeps some of them by their places."""
        if place := distributed_place():
            orders: list[Any] = [None] * place.world_size
            own = digest([self._seed, self._buffer_size, [finished.shard.number for finished in self._done]])
            torch.distributed.all_gather_object(orders, own)
            if len(set(orders)) > 1:
                raise UsageError(
                    "the ranks differ in their Dataset's seed or finished shards, so Accelerate would drop some "
                    "samples and repeat others.\nGive every rank the same seed, and a finished output."
                )


def _part(items: range, index: int, count: int) -> range:
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def _part_in_turn(size: int, index: int, count: int) -> range:
    """As `_part`, but the larger parts come first."""
    each, odd = divmod(size, count)
    return range(index * each + min(index, odd), (index + 1) * each + min(index + 1, odd))


def _cut(pieces: list[_RowRange], wanted: range) -> list[_RowRange]:
    """Those samples of the pieces, when they are laid end to end."""
    kept, start = [], 0
    for finished, rows in pieces:
        if own := rows[max(wanted.start - start, 0) : max(wanted.stop - start, 0)]:
            kept.append((finished, own))
        start += len(rows)
    return kept


def _shuffled(items: Iterable[Item], size: int, chance: random.Random) -> Iterator[Item]:
    buffer: list[Item] = []
    for item in items:
        if len(buffer) < size:
            buffer.append(item)
        else:
            at = chance.randrange(size)
            yield buffer[at]
            buffer[at] = item
    chance.shuffle(buffer)
    yield from buffer
