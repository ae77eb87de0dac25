"""Mixed batches for a long training run."""

import contextlib
import logging
import operator
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardencode.errors import UsageError
from shardencode.output import Chain, Part
from shardencode.shard import digest
from shardencode.sinks.base import is_trimmed
from shardencode.sinks.fields import is_output
from shardencode.sinks.index import index_name
from shardencode.training.contents import Contents, Item, collate, no_empty_prompt
from shardencode.training.fetching import REQUESTS, Fetcher, ahead, read_buckets
from shardencode.training.mixing import CHUNK_BYTES, MOST_CHUNK_ROWS, Buckets, Grain
from shardencode.training.ranks import Place, distributed_place, first_ranks_value, given_place
from shardencode.training.schedule import Load, Schedule
from shardencode.training.state import Position, as_state, position_in

log = logging.getLogger(__name__)

_TEXT_ENCODERS = ("text", "sentence")


class Loader(Contents):
    """Batches of an output, each a dict of `__key__` and the fields, with arrays stacked into tensors.

    The order follows from the seed, the epoch and the number of ranks. Every rank gets the same number of full
    batches, each of one bucket, and no sample comes twice in an epoch. Any rank's `state_dict` resumes all ranks, at
    any world size. `rank` and `world_size` default to torch.distributed's. `num_workers` threads read ahead.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        batch_size: int,
        *,
        seed: int = 0,
        num_workers: int = 2,
        caption_dropout: float = 0.0,
        fields: Sequence[str] | None = None,
        split: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        self._batch_size, self._workers = _whole("batch_size", batch_size, 1), _whole("num_workers", num_workers, 0)
        self._seed, self._given_place = _whole("seed", seed), given_place(rank, world_size)
        if not (isinstance(caption_dropout, int | float | np.floating) and 0 <= caption_dropout <= 1):
            raise UsageError(f"caption_dropout must be a probability from 0 to 1, not {caption_dropout!r}.")
        chain, parts = self._open(location, storage, fields, split, "Finish the job first.")
        self._root = chain.root
        if not self._done:
            raise UsageError(f"{self._root} holds no sample. `shardencode status` says why.")
        self._dropout = caption_dropout
        if caption_dropout:
            self._require_empty_prompt(chain)
        bucketed = sorted(n for n, form in self.fields.items() if -1 in form.get("shape", ()) and not is_trimmed(form))
        self._counts = np.array([finished.count for finished in self._done])
        self._buckets = read_buckets(chain, self._done, bucketed) if bucketed else Buckets([self.total])
        if rare := sum(size for size in self._buckets.sizes if bucketed and size < self._batch_size):
            message = "%s samples of %s are never given, because their buckets hold less than a batch of %d"
            log.warning(message, f"{rare:,}", self._root, self._batch_size)
        self._grain = self._grain_of([part for part in parts if part.output in map(chain.fields.get, self.fields)])
        created = [output.manifest["created"] for output in chain.outputs]
        # In 6 bytes, which JSON and a float hold exactly.
        self._identity = int(digest([created, bucketed, [[f.shard.number, f.count] for f in self._done]], 6), 16)
        self._start = self._position = Position(0, self._grain, ())  # Of the next pass, and of the latest batch.
        self._has_compared_seeds = False

    @property
    def epoch(self) -> int:
        """As `set_epoch` or `load_state_dict` has set it."""
        return self._start.epoch

    @property
    def left_over(self) -> int:
        """The samples that no rank gets in this epoch, because they do not fill a batch on every rank."""
        return self._schedule(self._position).left_over

    def __len__(self) -> int:
        """The batches that each rank gets in a whole epoch."""
        return sum(size // self._batch_size for size in self._buckets.sizes) // self._place().world_size

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass that epoch's order. In the epoch of a loaded state, it still goes on from there."""
        epoch = _whole("the epoch", epoch)
        if epoch < self._start.epoch and self._start.legs:
            log.warning("set_epoch(%d) discards the loaded state, which is of epoch %d", epoch, self._start.epoch)
        if epoch != self._start.epoch:
            self._start = Position(epoch, self._grain, ())
        self._position = self._start

    def state_dict(self) -> dict[str, Any]:
        """A few numbers, which count the batches that were handed out. At the same step, all ranks' are equal."""
        return as_state(self._position, self._identity, self._seed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of that state's epoch."""
        position = position_in(state, self._root, self._identity, self._seed)
        if sum(leg.world_size * leg.batch_size * leg.steps for leg in position.legs) > self.total:
            raise UsageError(f"this state counts more samples than {self._root} has. Pass what state_dict() gave.")
        self._start = self._position = position

    def __iter__(self) -> Iterator[Item]:
        place = self._place()
        self._require_a_batch(place)
        self._require_one_seed(place)
        return self._pass(place)

    def _pass(self, place: Place) -> Iterator[Item]:
        position = self._position = self._start.going_on(place.world_size, self._batch_size)
        self._start = Position(position.epoch, self._grain, ())
        schedule, chain = self._schedule(position), self._reopen()
        if place.rank == 0:
            self._report(schedule, position)
        is_remote = any(output.sink.store.remote for output in chain.outputs)
        threads = max(self._workers, REQUESTS if is_remote else 0)
        fetcher = Fetcher(chain, self._done, self.fields, schedule.mixing, threads)
        with contextlib.ExitStack() as stack:
            loads = ahead(fetcher.read, schedule.loads(place.rank), min(self._workers, 1), 1)
            samples = self._fill(schedule.bucket_order(place.rank), loads)
            batches = ahead(partial(collate, forms=self.fields), samples, self._workers, self._workers)
            for close in (loads.close, batches.close, fetcher.stop):
                stack.callback(close)
            for batch in batches:
                following = position.after_a_step()
                if self._position is position:  # Unless the epoch or the state was set meanwhile.
                    self._position = following
                position = following
                yield batch
            fetcher.finish()

    def _fill(self, bucket_order: Iterable[int], loads: Iterator[tuple[Load, list[Item]]]) -> Iterator[list[Item]]:
        waiting: dict[int, deque[Item]] = defaultdict(deque)
        for bucket in bucket_order:
            while len(waiting[bucket]) < self._batch_size:
                load, items = next(loads)
                for at in np.flatnonzero(load.samples.draws < self._dropout):
                    items[at] |= self.empty_prompt
                for its_bucket, item in zip(load.buckets.tolist(), items, strict=True):
                    waiting[its_bucket].append(item)
                items.clear()  # So that each sample's memory is free once it is in a batch.
            yield [waiting[bucket].popleft() for _ in range(self._batch_size)]

    def _place(self) -> Place:
        return self._given_place or distributed_place() or Place(0, 1)

    def _schedule(self, position: Position) -> Schedule:
        position = position.going_on(self._place().world_size, self._batch_size)
        return Schedule(self._counts, self._buckets, position.grain, self._seed, position.epoch, position.legs)

    def _grain_of(self, parts: list[Part]) -> Grain:
        sample_bytes = sum(file["size"] / part.receipt["written"] for part in parts for file in part.receipt["files"])
        indexes = {index_name(finished.shard.number) for finished in self._done}
        can_seek = all(part.output.sink.seeks_rows and indexes <= part.output.indexed() for part in parts)
        return Grain(int(np.clip(CHUNK_BYTES // max(sample_bytes, 1), 1, MOST_CHUNK_ROWS)), not can_seek)

    def _report(self, schedule: Schedule, position: Position) -> None:
        message = "epoch %d of %s: %s batches to go for each rank, and %s of %s samples are left over"
        counts = (schedule.steps - position.legs[-1].steps, schedule.left_over, self.total)
        log.info(message, position.epoch, self._root, *(f"{count:,}" for count in counts))

    def _require_a_batch(self, place: Place) -> None:
        if not len(self):
            of = ", each of one bucket" if self._buckets.count > 1 else ""
            raise UsageError(
                f"the {self.total:,} samples of {self._root} do not fill a batch of {self._batch_size:,} on each of "
                f"{place.world_size:,} ranks{of}. Lower batch_size."
            )

    def _require_one_seed(self, place: Place) -> None:
        if place.world_size > 1 and not self._has_compared_seeds:
            topic = digest([self._identity, self._batch_size, list(self.fields)])
            if (theirs := first_ranks_value(topic, str(self._seed))) != str(self._seed):
                raise UsageError(
                    f"this rank's Loader has seed={self._seed} and another's has {theirs}, so they would drop some "
                    "samples and repeat others.\nGive every rank the same seed. Each gets its own samples anyway."
                )
        self._has_compared_seeds = True

    def _require_empty_prompt(self, chain: Chain) -> None:
        """Every chosen field of a text encoder must have one, or the caption would show through."""
        for output in chain.outputs:
            for field in output.fields:
                kind = output.manifest["recipe"].get(f"encoders.{field.value.partition('.')[0]}.type")
                is_chosen = field.name in self.fields and chain.fields[field.name] is output
                is_of_text = is_output(field.value) and kind in _TEXT_ENCODERS
                if is_chosen and is_of_text and field.name not in self.empty_prompt:
                    raise no_empty_prompt(output.root)
        if not self.empty_prompt:
            raise UsageError("caption_dropout needs a text encoder's field, and `fields` has none. Add one, or set 0.")


def _whole(name: str, value: Any, least: int | None = None) -> int:
    with contextlib.suppress(TypeError):
        if least is None or operator.index(value) >= least:
            return operator.index(value)
    raise UsageError(f"{name} must be a whole number{'' if least is None else f' of at least {least}'}, not {value!r}.")
