"""Training from an output."""

import itertools
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import safetensors.torch
import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardencode.errors import Error, UsageError
from shardencode.ledger.records import ReceiptName
from shardencode.ledger.state import EMPTY_PROMPT
from shardencode.media.arrays import as_tensor
from shardencode.options import build
from shardencode.planning.completeness import Completeness
from shardencode.planning.output import Output
from shardencode.shard import Shard
from shardencode.sinks.base import is_trimmed
from shardencode.storage import Location, absolute
from shardencode.wording import suggest

Item = dict[str, Any]


class Dataset(IterableDataset[Item]):
    """The samples of an output, each a dict of `__key__` and its fields, with arrays as tensors.

    Across all ranks and DataLoader workers, one pass gives every sample exactly once, and the ranks' counts differ by
    at most one. `rank` and `world_size` default to torch.distributed's. With a `seed`, the shards are shuffled, and
    then the samples within a buffer. `storage` takes the access keys of [output], such as `endpoint_url`.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        fields: Sequence[str] | None = None,
        split: str | None = None,
        seed: int | None = None,
        shuffle_buffer: int = 1000,
        rank: int | None = None,
        world_size: int | None = None,
        allow_unfinished: bool = False,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        self._location = {**(storage or {}), "path": absolute(os.fspath(location))}
        output = self._open()
        self._done = _finished_shards(output, split, allow_unfinished)
        self._seed, self._buffer_size = seed, max(shuffle_buffer, 1)
        self._rank, self._world_size = _place(rank, world_size)
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Shared, so that persistent workers see it.

        fields = [fields] if isinstance(fields, str) else fields
        stored = [field.name for field in output.fields]
        for name in set(fields or ()) - set(stored):
            raise UsageError(f"{output.root} has no field {name}. {suggest(name, stored)}")
        forms = output.receipt(self._done[0][1])["fields"] if self._done else {}
        self.fields: dict[str, dict[str, Any]] = {name: forms.get(name, {}) for name in fields or stored}
        self.recipe: dict[str, Any] = output.manifest["recipe"]
        self.encoders: dict[str, dict[str, Any]] = output.manifest["encoders"]
        self.total: int = sum(receipt.written for _, receipt in self._done)

    @cached_property
    def empty_prompt(self) -> dict[str, torch.Tensor]:
        """The text encoders' fields for an empty caption, as a sample would have them."""
        output = self._open()
        data = output.ledger.store.read(EMPTY_PROMPT)
        if data is None:
            raise UsageError(
                f"{output.root} holds no empty prompt. It is stored when a job with a built-in text encoder encodes a "
                "shard.\nTo get it, run the same job on one sample, with another --output."
            )
        try:
            return {name: value for name, value in safetensors.torch.load(data).items() if name in self.fields}
        except safetensors.SafetensorError as error:
            raise Error(
                f"{output.ledger.store.url(EMPTY_PROMPT)} is damaged: {error}. Restore it from a copy."
            ) from None

    def __len__(self) -> int:
        """This rank's samples. `total` counts those of all ranks."""
        return len(_part(range(self.total), self._rank, self._world_size))

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError("a shardencode.Dataset streams, and has no index. Iterate over it, with a seed to shuffle.")

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass another order."""
        self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Item]:
        own = _part(range(self.total), self._rank, self._world_size)
        if worker := get_worker_info():
            own = _part(own, worker.id, worker.num_workers)
        if self._seed is None:
            return self._read(self._done, own)
        shards, seed = list(self._done), f"{self._seed} {int(self._epoch)}"
        random.Random(seed).shuffle(shards)
        return _shuffled(self._read(shards, own), self._buffer_size, random.Random(f"{seed} {own.start}"))

    def collate(self, samples: Sequence[Item]) -> Item:
        """For `collate_fn`. A trimmed field is padded with zeros, and `NAME.mask` marks its real rows.

        Arrays from different buckets cannot be stacked, and stay a list.
        """
        batch: Item = {}
        for name in samples[0]:
            batch[name] = values = [sample[name] for sample in samples]
            if is_trimmed(self.fields.get(name, {})):
                batch[name] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
                lengths = torch.tensor([len(value) for value in values])
                batch[f"{name}.mask"] = torch.arange(batch[name].shape[1]) < lengths[:, None]
            elif all(isinstance(value, torch.Tensor) and value.shape == values[0].shape for value in values):
                batch[name] = torch.stack(values)
        return batch

    def _open(self) -> Output:
        return Output(build(Location, self._location, "storage"))

    def _read(self, shards: list[tuple[Shard, ReceiptName]], own: range) -> Iterator[Item]:
        output, end = self._open(), 0
        for shard, receipt in shards:
            start, end = end, end + receipt.written
            if max(start, own.start) < min(end, own.stop):
                samples = output.samples(shard, output.receipt(receipt))
                # To its end where it can, because that is where a short shard shows.
                stop = own.stop - start if own.stop < end else None
                for key, row in itertools.islice(samples, max(own.start - start, 0), stop):
                    yield {"__key__": key} | {name: _as_tensor(row[name]) for name in self.fields}


def _finished_shards(output: Output, split: str | None, allow_unfinished: bool) -> list[tuple[Shard, ReceiptName]]:
    plan, receipts = [shard for shard in output.plan if split in (None, shard.split)], output.ledger.receipts()
    if split and not plan:
        raise UsageError(f"{output.root} has no split {split}. {suggest(split, {s.split for s in output.plan})}")
    if not allow_unfinished:
        allow_missing = bool(output.manifest["input"].get("allow_missing"))
        completeness = Completeness(output.root, output.plan, receipts, allow_missing=allow_missing)
        completeness.require("Finish the job, or pass allow_unfinished=True.", split)
    # Without `part`, which lists every file of a folder, and would be copied into each worker.
    return [(replace(s, part=None), receipt) for s in plan if (receipt := receipts.current(s)) and receipt.written]


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else (0, 1)
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(f"rank={rank} and world_size={world_size} do not fit. Give both, with 0 <= rank < world_size.")
    return rank, world_size


def _part(items: range, index: int, count: int) -> range:
    return items[len(items) * index // count : len(items) * (index + 1) // count]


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


def _as_tensor(value: Any) -> Any:
    return as_tensor(value) if isinstance(value, np.ndarray) else value
