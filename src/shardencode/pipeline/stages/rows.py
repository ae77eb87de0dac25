"""An encoded batch as values to store: checked, cast, cut to length, and joined with the input's fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardencode.encoders.contract import NOT_FINITE
from shardencode.errors import Error, ShardFailed
from shardencode.job import Job
from shardencode.ledger.state import State
from shardencode.media import q8
from shardencode.media.arrays import as_array, dtype_named, is_float
from shardencode.pipeline.events import Encoded
from shardencode.pipeline.origins import producer_of
from shardencode.sinks.base import Columns, Forms, Row, form_of

_HALF_EXPONENTS = {"float16": 0x7C00, "bfloat16": 0x7F80}


class NotFinite(ShardFailed):
    """An encoder's output holds NaN or infinity."""

    def __init__(self, message: str, encoder: str) -> None:
        super().__init__(message)
        self.encoder = encoder


class Rows:
    """Call it with an encoded batch, once the device is done with it."""

    def __init__(self, job: Job, manifest: State) -> None:
        self._job = job
        self._constants = {f"{name}.model": facts["model"] for name, facts in manifest["encoders"].items()}
        self._constants["job.created"] = manifest["created"]
        self._varying = {
            f"{name}.{out}": axes
            for name, encoder in job.encoders.items()
            for out, axes in encoder.varying_axes().items()
        }
        self._lengths = {
            f"{name}.{out}": f"{name}.{length}"
            for name, encoder in job.encoders.items()
            for out, length in encoder.row_counts().items()
        }

    def __call__(self, batch: Encoded, old: Mapping[str, list[Row]] | None = None) -> dict[str, list[Any]]:
        """By field, each sample's value. `old` has the stored rows for the producers that have not run."""
        arrays = {name: self._checked(name, as_array(tensor), batch.keys) for name, tensor in batch.outputs.items()}

        def column(reference: str, field: str, added: str | None = None) -> list[Any]:
            if reference in self._constants:
                return [self._constants[reference]] * len(batch.keys)
            if old and (rows := old.get(producer_of(reference))):
                return [row[field] if added is None else row[field][added] for row in rows]
            if reference not in arrays:
                passed = field if added is None else f"+{reference}"
                return [values[passed] for values in batch.values]
            array = arrays[reference]
            if reference in self._lengths:  # Copied, or a writer that keeps a view would keep the batch's padding too.
                return [
                    row[:length].copy() for row, length in zip(array, arrays[self._lengths[reference]], strict=True)
                ]
            return [array[index, ...] for index in range(len(array))]

        columns = {}
        for field in self._job.fields:
            values = column(field.value, field.name)
            for name, reference in field.add.items():
                added = column(reference, field.name, name)
                values = [value | {name: each} for value, each in zip(values, added, strict=True)]
            columns[field.name] = values
        return columns

    def forms(self, columns: Columns) -> Forms:
        """Each field's kind, dtype and shape. An axis whose length differs from sample to sample is -1."""
        forms = {field.name: form_of(columns[field.name][0]) for field in self._job.fields}
        for field in self._job.fields:
            for axis in self._varying.get(field.value, ()):
                forms[field.name]["shape"][axis] = -1
            form, encoder = forms[field.name], self._job.encoders.get(field.value.partition(".")[0])
            if encoder and encoder.dtype == "q8" and form.get("dtype") == "float32" and form["shape"]:
                form["q8"] = True
        return forms

    def _checked(self, reference: str, array: np.ndarray, keys: list[str]) -> np.ndarray:
        name, _, out = reference.partition(".")
        encoder = self._job.encoders[name]
        flat = array.reshape(len(array), -1)
        if exponent := _HALF_EXPONENTS.get(array.dtype.name):  # NumPy has no fast isfinite for halves.
            broken = (flat.view(np.uint16) & exponent).max(1, initial=0) == exponent
        elif array.dtype.kind == "f":
            broken = ~np.isfinite(np.einsum("ij->i", flat))  # A sum is the quickest look, but may itself overflow.
            broken[broken] = ~np.isfinite(flat[broken]).all(1)
        else:
            broken = (flat == NOT_FINITE).any(1) if array.dtype == np.int64 else np.zeros(1, bool)
        if broken.any():
            raise NotFinite(
                f"{reference} is not finite for {keys[broken.argmax()]}, stored as {array.dtype}: the precision is "
                f'too low for this model.\nSet encoders.{name}.precision = "fp32" or "bf16", or a wider dtype.',
                name,
            )
        is_main = out == encoder.outputs[0]
        if encoder.dtype == "q8":
            return _for_q8(reference, array, is_main)
        wants_floats = "float" in (encoder.dtype or "")
        if not encoder.dtype or not (is_main or (not is_float(array) and not wants_floats)):
            return array
        with np.errstate(all="ignore"):
            cast = array.astype(dtype_named(encoder.dtype), copy=False)
        if cast is not array and (misfits := cast != array).any():
            raise Error(
                f"{reference} holds {array[misfits][0]}, which does not fit {encoder.dtype}.\n"
                f"Set encoders.{name}.dtype to a wider type."
            )
        return cast


def _for_q8(reference: str, array: np.ndarray, is_main: bool) -> np.ndarray:
    """They are packed on their way to the sink."""
    way_out = f"Set encoders.{reference.partition('.')[0]}.dtype to"
    if not is_float(array):
        if is_main:
            raise Error(f"{reference} holds integers, and q8 is for floats.\n{way_out} one such as int16.")
        return array
    array = array.astype(np.float32, copy=False)
    if array.ndim > 1 and (largest := max(array.max(initial=0), -array.min(initial=0))) > q8.LARGEST:
        raise Error(f"{reference} holds a value of size {largest:g}, which does not fit q8.\n{way_out} float32.")
    return array
