"""The second and third stages: chunks go to the workers, and come back in order as batches."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from shardencode.errors import Error, ShardFailed
from shardencode.media.pixels import Deferred
from shardencode.options import RunOptions
from shardencode.pipeline.events import Batch, Begin, End, ShardRun
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.runtime.workers import Ticket, Workers
from shardencode.pipeline.stages.crashes import redeemed
from shardencode.pipeline.stages.preparing import Column, Ready, SameAs, Skipped
from shardencode.pipeline.stages.reading import Chunk
from shardencode.sample import reasons
from shardencode.wording import some


def submit_chunks(events: Iterable[Begin | Chunk | End], workers: Workers) -> Iterator[Begin | Ticket | End]:
    for event in events:
        if isinstance(event, Chunk):
            yield partial(redeemed, workers.submit(event.records), event.records, workers)
        else:
            yield event


def collect_batches(
    events: Iterable[Begin | Ticket | End], options: RunOptions, device: Device, beat: Callable[[], None]
) -> Iterator[Begin | Batch | End]:
    filling = _Filling(options.batch_size, device)
    failure: ShardFailed | None = None
    for event in events:
        beat()
        if isinstance(event, Begin):
            run, failure = event.run, None
            yield event
        elif isinstance(event, End):
            run.read, run.position = event.read, event.position
            run.notes += event.notes
            event.failure = event.failure or failure or _too_many_bad(run, options)
            batch = filling.take()
            if batch.keys and not event.failure:
                yield batch
            del batch
            yield event
        else:
            with event() as chunk:
                run.seconds["prepare"] += chunk.seconds
                run.checksum.update(chunk.checksums)
                failure = failure or chunk.failure
                for sample in () if failure else chunk.samples:
                    if isinstance(sample, Skipped):
                        run.skipped.append((sample.key, sample.reason))
                        continue
                    if sample.notes:
                        run.notes += sample.notes
                    if filling.add(sample):
                        yield filling.take()
                filling.copy_rows()


def _too_many_bad(run: ShardRun, options: RunOptions) -> ShardFailed | None:
    bad = len(run.skipped)
    if bad <= options.max_bad_samples or bad <= options.max_bad_fraction * run.read:
        return None
    reason, count = reasons(run.skipped).most_common(1)[0]
    key, example = next(skip for skip in run.skipped if skip[1].startswith(reason))
    return ShardFailed(
        f'{bad:,} of its {run.read:,} samples are bad. The commonest reason is "{reason}" ({count:,}), '
        f"for example in sample {key}{example.removeprefix(reason)}.\n"
        "Correct that, or raise run.max_bad_fraction to go on without them."
    )


class _Filling:
    """A batch in the making. Arrays are copied straight into the buffers that go to the device.

    That is done for many rows at once: each copy empties the processor's cache, which slows the Python after it.
    """

    def __init__(self, size: int, device: Device) -> None:
        self._size, self._device = size, device
        self._batch = Batch([], [], 0.0, {})
        self._arrays: dict[Column, np.ndarray] = {}
        self._uncopied: dict[Column, list[np.ndarray]] = defaultdict(list)

    def add(self, sample: Ready) -> bool:
        """Returns whether the batch is full."""
        batch, row = self._batch, len(self._batch.keys)
        if row and sample.inputs.keys() != batch.inputs.keys():
            raise self._unlike(sample, some({name for name, _ in sample.inputs.keys() ^ batch.inputs.keys()}), "keys")
        for column, value in sample.inputs.items():
            if isinstance(value, SameAs):
                batch.inputs[column] = value
            elif isinstance(value, (np.ndarray, np.number)) and value.dtype.kind in "biuf":
                if not row:
                    batch.inputs[column], self._arrays[column] = self._buffer((self._size, *value.shape), value.dtype)
                array = self._arrays.get(column)
                if array is None or array.shape[1:] != value.shape or array.dtype != value.dtype:
                    raise self._unlike(sample, column[0], f"a shape or dtype ({value.shape}, {value.dtype})")
                self._uncopied[column].append(np.asarray(value)[None])
            elif column in self._arrays:
                raise self._unlike(sample, column[0], "a type")
            elif isinstance(value, Deferred):
                tensor, array = self._buffer(value.image.shape, value.image.dtype)
                array[...] = value.image
                batch.inputs.setdefault(column, []).append(Deferred(tensor, value.pixels))
            else:
                batch.inputs.setdefault(column, []).append(copy.deepcopy(value))
        batch.keys.append(sample.key)
        batch.values.append({k: v.copy() if isinstance(v, np.ndarray) else v for k, v in sample.values.items()})
        batch.position = sample.position
        batch.value_bytes += sample.nbytes
        return row + 1 == self._size

    def copy_rows(self) -> None:
        """Call this before the added samples' arrays are overwritten."""
        end = len(self._batch.keys)
        for column, rows in self._uncopied.items():
            np.concatenate(rows, out=self._arrays[column][end - len(rows) : end])
        self._uncopied.clear()

    def take(self) -> Batch:
        self.copy_rows()
        batch, self._batch = self._batch, Batch([], [], 0.0, {})
        for column in self._arrays:
            batch.inputs[column] = batch.inputs[column][: len(batch.keys)]
        self._arrays = {}
        return batch

    def _buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, np.ndarray]:
        with self._device.explained():
            tensor = self._device.host_buffer(shape, dtype)
        self._batch.input_bytes += tensor.nbytes
        return tensor, tensor.numpy()

    def _unlike(self, sample: Ready, encoder: str, what: str) -> Error:
        return Error(
            f"encoders.{encoder} prepared {sample.key} with {what} unlike {self._batch.keys[0]}'s.\n"
            "Make prepare return the same form for every sample, or wrap the value in a list."
        )
