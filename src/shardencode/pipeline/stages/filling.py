"""Batches in the making: one for each layout of what `prepare` returns, since a batch holds only one shape."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardencode.media.pixels import Deferred
from shardencode.pipeline.events import Batch
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.runtime.memory import concatenate
from shardencode.pipeline.stages.preparing import Column, Layout, Ready, SameAs, is_stackable
from shardencode.sample import weigh

_WINDOW_BATCHES, _WIDEST_WINDOW = 20, 256
_BATCH_BYTES = 512 << 20  # A batch leaves short rather than pass this, unless it is one sample.
_OPEN_BYTES = 1 << 30  # Of the samples that wait in all open batches.


class OpenBatches:
    """Those of one shard.

    The writer restores the input's order, and holds every sample that has overtaken one that still waits here. So a
    batch leaves unfilled when its first sample is a window behind the latest.
    """

    def __init__(self, size: int, device: Device) -> None:
        self._size, self._device, self._count, self._bytes = size, device, 0, 0
        self._window = max(min(_WINDOW_BATCHES * size, _WIDEST_WINDOW), 2 * size)
        self._open: dict[Layout, _OpenBatch] = {}  # The oldest comes first.

    def add(self, sample: Ready) -> Iterator[Batch]:
        """Yields the batches that are due."""
        batch = self._open.get(sample.layout)
        if batch is None:
            is_roomy = sum(other.batch.input_bytes for other in self._open.values()) < _OPEN_BYTES
            batch = self._open[sample.layout] = _OpenBatch(sample, self._size, self._device, self._count, is_roomy)
        self._bytes += batch.add(sample, self._count)
        self._count += 1
        if len(batch.batch.keys) == batch.size or batch.filled_bytes >= _BATCH_BYTES:
            yield self._take(sample.layout)
        while self._open:
            layout, oldest = next(iter(self._open.items()))
            if self._count - oldest.first < self._window and self._bytes <= _OPEN_BYTES:
                break
            yield self._take(layout)

    def copy_rows(self) -> None:
        """Call this before the added samples' arrays are overwritten."""
        for batch in self._open.values():
            batch.copy_rows()

    def rest(self) -> Iterator[Batch]:
        return map(self._take, list(self._open))

    def _take(self, layout: Layout) -> Batch:
        batch = self._open.pop(layout)
        self._bytes -= batch.filled_bytes
        return batch.take()


class _OpenBatch:
    """Arrays are copied straight into the buffers that go to the device.

    That is done for many rows at once: each copy empties the processor's cache, which slows the Python after it.
    """

    def __init__(self, like: Ready, size: int, device: Device, first: int, is_roomy: bool) -> None:
        """Unless memory `is_roomy` the buffers start small and double, since this shape may never come again."""
        self.batch, self.first, self.filled_bytes = Batch([], [], 0.0, dict(like.inputs)), first, 0
        self._uncopied: dict[Column, list[np.ndarray]] = {c: [] for c, v in like.inputs.items() if is_stackable(v)}
        self._listed = [c for c, v in like.inputs.items() if c not in self._uncopied and not isinstance(v, SameAs)]
        self.batch.inputs |= {column: [] for column in self._listed}
        self._row_bytes = sum(like.inputs[column].nbytes for column in self._uncopied)
        self.size = max(min(size, _BATCH_BYTES // max(self._row_bytes, 1)), 1)
        self._device, self._room, self._least_room = device, 0, self.size if is_roomy else 1
        self._arrays: dict[Column, np.ndarray] = {}

    def add(self, sample: Ready, number: int) -> int:
        """Returns the bytes that it took."""
        batch, listed_bytes = self.batch, 0
        if len(batch.keys) == self._room:
            self._grow(sample)
        for column, rows in self._uncopied.items():
            rows.append(sample.inputs[column][None])
        for column in self._listed:
            value = sample.inputs[column]
            if isinstance(value, Deferred):
                tensor = self._buffer(value.image.shape, value.image.dtype)
                tensor.numpy()[...] = value.image
                value, listed_bytes = Deferred(tensor, value.pixels), listed_bytes + tensor.nbytes
            else:
                value, listed_bytes = copy.deepcopy(value), listed_bytes + weigh(value)
            batch.inputs[column].append(value)
        batch.keys.append(sample.key)
        batch.numbers.append(number)
        if sample.old_rows:
            batch.old_rows.append(sample.old_rows)
        batch.values.append({k: v.copy() if isinstance(v, np.ndarray) else v for k, v in sample.values.items()})
        batch.position = sample.position
        batch.value_bytes += sample.nbytes
        batch.input_bytes += listed_bytes
        self.filled_bytes += (taken := self._row_bytes + listed_bytes + sample.nbytes)
        return taken

    def copy_rows(self) -> None:
        end = len(self.batch.keys)
        for column, rows in self._uncopied.items():
            if rows:
                concatenate(rows, self._arrays[column][end - len(rows) : end])
                rows.clear()

    def take(self) -> Batch:
        self.copy_rows()
        for column in self._arrays:
            self.batch.inputs[column] = self.batch.inputs[column][: len(self.batch.keys)]
        return self.batch

    def _grow(self, like: Ready) -> None:
        self.copy_rows()
        filled, self._room = self._room, min(max(2 * self._room, self._least_room), self.size)
        self.batch.input_bytes += (self._room - filled) * self._row_bytes
        for column in self._uncopied:
            tensor = self._buffer((self._room, *like.inputs[column].shape), like.inputs[column].dtype)
            if filled:
                tensor.numpy()[:filled] = self._arrays[column]
            self.batch.inputs[column], self._arrays[column] = tensor, tensor.numpy()

    def _buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with self._device.explained():
            return self._device.host_buffer(shape, dtype)
