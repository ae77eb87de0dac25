"""Mixed batches for a long training run."""

import contextlib
import logging
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NoReturn

import numpy as np

from shardencode.errors import UsageError
from shardencode.shard import digest
from shardencode.training.contents import Contents, Described, Item, OneOrMore, collate, listed
from shardencode.training.drawing import Drawing
from shardencode.training.fetching import Fetched, Fetcher, ahead
from shardencode.training.pool import MOST_REPEATS, Pool
from shardencode.training.ranks import ReaderPlace, distributed_place, first_ranks_value, given_place
from shardencode.training.schedule import Leg, Schedule, Short
from shardencode.training.state import Position, as_state, position_in

log = logging.getLogger(__name__)

OutputPath = str | os.PathLike[str]


class NotADataLoader(UsageError, AttributeError):
    """`hasattr` takes it for a no, and a library that counts on the attribute shows the way out."""


class Loader(Described):
    """Batches of one output or several, each a dict of `__key__` and the fields, with arrays stacked into tensors.

    The order follows from the seed, the epoch and the number of ranks. Every rank gets the same number of batches,
    each of one bucket. A finished pass moves on to the next epoch. Any rank's `state_dict` resumes all ranks, at any
    world size. `rank` and `world_size` default to torch.distributed's. `num_workers` threads read ahead.
    """

    batch_sampler = None  # Lightning asks for it wherever it finds a `sampler`.

    def __init__(
        self,
        location: OutputPath | Sequence[OutputPath] | Mapping[OutputPath, int],
        batch_size: int,
        *,
        seed: int = 0,
        num_workers: int = 2,
        latents: Literal["sample", "mean"] | None = None,
        caption_dropout: float = 0.0,
        drop_last: bool = True,
        repeats: str | None = None,
        fields: OneOrMore = None,
        split: OneOrMore = None,
        rank: int | None = None,
        world_size: int | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        self._batch_size, self._workers = _whole("batch_size", batch_size, 1), _whole("num_workers", num_workers, 0)
        self._seed, self._given_place = _whole("seed", seed), given_place(rank, world_size)
        self._short = Short.SMALL_BUCKETS if drop_last else Short.ANY
        if not (isinstance(caption_dropout, int | float | np.floating) and 0 <= caption_dropout <= 1):
            raise UsageError(f"caption_dropout must be a probability from 0 to 1, not {caption_dropout!r}.")
        if latents not in ("sample", "mean", None):
            raise UsageError(f'latents must be "sample" or "mean", not {latents!r}.')
        if not isinstance(repeats, str | None):
            raise UsageError(f"repeats names a field. To repeat a whole output, write Loader({{location: {repeats}}}).")
        locations, times = _with_repeats(location)
        outputs = [Contents(each, storage, split, shuffles=True, way_out="Finish the job first.") for each in locations]
        for contents in outputs:
            if not contents.done:
                raise UsageError(f"{contents.root} holds no sample. `shardencode status` says why.")
            contents.chosen(repeats)
        self._drawings = [Drawing(contents, listed(fields), latents, caption_dropout) for contents in outputs]
        first = self._drawings[0]
        for contents, drawing in zip(outputs, self._drawings, strict=True):
            for name in sorted({*drawing.fields} ^ {*first.fields}):
                raise UsageError(
                    f"only one of {outputs[0].root} and {contents.root} has the field {name}.\n"
                    "Name those that all outputs have in `fields`."
                )
        self._pool = Pool(outputs, times, repeats, first.fields)
        self._describe(outputs[0], {name: self._pool.forms[name] for name in first.chosen}, self._pool.total)
        self._padded = {*self._pool.padded} - {*first.picked}
        self._has_compared_seeds = False
        self._loaded: Position | None = None  # Until its epoch is over.
        self.set_epoch(0)

    @property
    def epoch(self) -> int:
        """That of the pass that is under way, or else of the next one."""
        return self._epoch

    @property
    def left_over(self) -> int:
        """The samples that no rank gets in the epoch of the latest batch, because they fill no batch on every rank."""
        return self._schedule(self._position.going_on(self._leg())).left_over

    @property
    def sampler(self) -> Any:
        """Lightning tells of each of its epochs through `sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self._follow_trainer)

    @property
    def dataset(self) -> NoReturn:
        raise NotADataLoader(
            "a shardencode.Loader is no DataLoader, and needs no skip_first_batches, because it resumes by itself.\n"
            "Call accelerator.register_for_checkpointing(loader) before load_state, or use its load_state_dict."
        )

    def __getitem__(self, index: int) -> NoReturn:
        raise UsageError(
            "a shardencode.Loader makes its own batches, and has no index.\n"
            "Iterate over it in place of the DataLoader, or give the DataLoader a shardencode.Dataset."
        )

    def __len__(self) -> int:
        """The batches that each rank gets in a whole epoch."""
        return self._leg().length(self._pool.buckets.sizes, self._pool.buckets.sizes)

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass that epoch's order. In the epoch of a loaded state, it still goes on from there."""
        epoch = _whole("the epoch", epoch)
        if self._loaded and epoch != self._loaded.epoch:
            if epoch < self._loaded.epoch:
                log.warning("set_epoch(%d) discards the loaded state, which is of epoch %d", epoch, self._loaded.epoch)
            self._loaded = None
        # Where the next pass begins, and how far the latest has come.
        self._start = self._position = self._loaded or self._beginning_of(epoch)
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """A few numbers, which count the batches that were handed out. At the same step, all ranks' are equal."""
        return as_state(self._position, self._pool.identity, self._seed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of that state's epoch or, if nothing of it is left, the next epoch."""
        splits = self._contents.splits
        hint = f" If it was saved for all splits together, pass split={splits}." if splits[1:] else ""
        position = position_in(state, self._pool.root, self._pool.identity, self._seed, hint)
        steps_left = self._steps_left(position)
        if steps_left < 0:
            raise UsageError(f"this state counts more samples than {self._pool.root} has. Pass what state_dict() gave.")
        self._loaded = self._position = position
        self._start = position if steps_left else self._beginning_of(position.epoch + 1)
        self._epoch = self._start.epoch

    def __iter__(self) -> Iterator[Item]:
        place = self._place()
        self._require_a_batch(place)
        self._require_one_seed(place)
        return self._pass(place)

    def _pass(self, place: ReaderPlace) -> Iterator[Item]:
        """One that is given up changes nothing: the next begins where it did."""
        position = self._position = self._start.going_on(self._leg())
        self._epoch, schedule = position.epoch, self._schedule(position)
        if place.rank == 0:
            self._report(schedule, position)
        fetcher = Fetcher(self._pool, schedule.mixing, position.grain.in_order, self._workers)
        samples = fetcher.batches(schedule.loads(place.rank), position.legs[-1].steps)
        batches = ahead(self._batch_of, samples, self._workers, self._workers)
        with contextlib.closing(samples), contextlib.closing(batches):
            last = None
            for batch in batches:
                following = position.after_a_step()
                if following.legs[-1].steps == schedule.steps:
                    last = batch  # It waits until all is checked, because a caller that counts never asks for more.
                    continue
                self._position, position = following if self._position is position else self._position, following
                yield batch
        if self._position is position:  # Unless the epoch or the state was set meanwhile.
            self._position = position.after_a_step() if last else position
            self._loaded, self._start = None, self._beginning_of(position.epoch + 1)
        try:
            yield from [last] if last else []
        finally:
            self._epoch = self._start.epoch

    def _follow_trainer(self, epoch: int) -> None:
        """After a resume, Lightning may count an epoch of one batch or none. So its number holds only at the start."""
        if self._loaded:
            self.load_state_dict(self.state_dict())
        else:
            self.set_epoch(self._position.epoch + 1 if self._position.legs else epoch)

    def _batch_of(self, samples: list[Fetched]) -> Item:
        items = [self._drawings[each.output](each.item, each.draw, samples[0].draw) for each in samples]
        return collate(items, self._padded)

    def _place(self) -> ReaderPlace:
        return self._given_place or distributed_place() or ReaderPlace(0, 1)

    def _leg(self) -> Leg:
        return Leg(self._place().world_size, self._batch_size, 0, self._short)

    def _beginning_of(self, epoch: int) -> Position:
        return Position(epoch, self._pool.grain, ())

    def _schedule(self, position: Position) -> Schedule:
        pool = self._pool
        return Schedule(pool.counts, pool.buckets, position.grain, self._seed, position.epoch, position.legs)

    def _steps_left(self, position: Position) -> int:
        """At the size that it was saved with."""
        first, *others = position.legs or [self._leg()]
        left = first.length(self._pool.buckets.sizes, self._pool.buckets.sizes) - first.steps
        return self._schedule(position).steps - others[-1].steps if others and left >= 0 else left

    def _report(self, schedule: Schedule, position: Position) -> None:
        message = "epoch %d of %s: %s batches to go for each rank, and %s of %s samples are left over"
        counts = (schedule.steps - position.legs[-1].steps, schedule.left_over, self.total)
        log.info(message, position.epoch, self._pool.root, *(f"{count:,}" for count in counts))

    def _require_a_batch(self, place: ReaderPlace) -> None:
        if not len(self):
            of = ", each of one bucket" if self._pool.buckets.count > 1 else ""
            raise UsageError(
                f"the {self.total:,} samples of {self._pool.root} do not fill a batch of {self._batch_size:,} on each "
                f"of {place.world_size:,} ranks{of}. Lower batch_size, or pass drop_last=False."
            )

    def _require_one_seed(self, place: ReaderPlace) -> None:
        if place.world_size > 1 and not self._has_compared_seeds:
            topic = digest([self._pool.identity, self._batch_size, list(self.fields)])
            if (theirs := first_ranks_value(topic, str(self._seed))) != str(self._seed):
                raise UsageError(
                    f"this rank's Loader has seed={self._seed} and another's has {theirs}, so they would drop some "
                    "samples and repeat others.\nGive every rank the same seed. Each gets its own samples anyway."
                )
        self._has_compared_seeds = True


def _with_repeats(
    location: OutputPath | Sequence[OutputPath] | Mapping[OutputPath, int],
) -> tuple[list[OutputPath], list[int]]:
    locations = [location] if isinstance(location, str | os.PathLike) else list(location)
    if not locations:
        raise UsageError("a Loader needs the location of at least one output.")
    times = location.values() if isinstance(location, Mapping) else [1] * len(locations)
    return locations, [
        _whole(f"the repeats of {at}", n, 1, MOST_REPEATS) for at, n in zip(locations, times, strict=True)
    ]


def _whole(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if (least is None or number >= least) and (most is None or number <= most):
            return number
    bounds = ("" if least is None else f" of at least {least}") + ("" if most is None else f" and at most {most:,}")
    raise UsageError(f"{name} must be a whole number{bounds}, not {value!r}.")
