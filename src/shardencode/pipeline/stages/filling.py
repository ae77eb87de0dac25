"""Batches in the making: one for each shape, since a batch holds only one."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardencode.errors import Error
from shardencode.media.buckets import Shape
from shardencode.media.pixels import Deferred
from shardencode.pipeline.events import Batch
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.stages.preparing import Column, Ready, SameAs
from shardencode.wording import some

_WINDOW_BATCHES, _WIDEST_WINDOW = 20, 256


class Fillings:
    """Those of one shard.

    The writer restores the input's order, and holds every sample that has overtaken one that still waits here. So a
    batch leaves unfilled when its first sample is a window behind the latest.
    """

    def __init__(self, size: int, device: Device) -> None:
        self._size, self._device, self._count = size, device, 0
        self._window = max(min(_WINDOW_BATCHES * size, _WIDEST_WINDOW), 2 * size)
        self._open: dict[tuple[Shape, ...], _Filling] = {}  # The oldest comes first.

    def add(self, sample: Ready) -> Iterator[Batch]:
        """Yields the batches that are due."""
        shapes = tuple(bucket.shape for bucket in sample.buckets)
        if shapes not in self._open:
            self._open[shapes] = _Filling(self._size, self._device, self._count)
        is_full = self._open[shapes].add(sample, self._count)
        self._count += 1
        if is_full:
            yield self._open.pop(shapes).take()
        oldest = next(iter(self._open), None)
        if oldest is not None and self._count - self._open[oldest].first >= self._window:
            yield self._open.pop(oldest).take()

    def copy_rows(self) -> None:
        """Call this before the added samples' arrays are overwritten."""
        for filling in self._open.values():
            filling.copy_rows()

    def rest(self) -> Iterator[Batch]:
        for shapes in list(self._open):
            yield self._open.pop(shapes).take()


class _Filling:
    """A batch in the making. Arrays are copied straight into the buffers that go to the device.

    That is done for many rows at once: each copy empties the processor's cache, which slows the Python after it.
    """

    def __init__(self, size: int, device: Device, first: int) -> None:
        self._size, self._device, self.first = size, device, first
        self._batch = Batch([], [], 0.0, {})
        self._arrays: dict[Column, np.ndarray] = {}
        self._uncopied: dict[Column, list[np.ndarray]] = defaultdict(list)

    def add(self, sample: Ready, number: int) -> bool:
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
        batch.numbers.append(number)
        batch.values.append({k: v.copy() if isinstance(v, np.ndarray) else v for k, v in sample.values.items()})
        batch.position = sample.position
        batch.value_bytes += sample.nbytes
        return row + 1 == self._size

    def copy_rows(self) -> None:
        end = len(self._batch.keys)
        for column, rows in self._uncopied.items():
            np.concatenate(rows, out=self._arrays[column][end - len(rows) : end])
        self._uncopied.clear()

    def take(self) -> Batch:
        self.copy_rows()
        batch = self._batch
        for column in self._arrays:
            batch.inputs[column] = batch.inputs[column][: len(batch.keys)]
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
