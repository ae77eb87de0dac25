"""The [output.fields] table: what is stored for each sample, and under which name."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from shardencode.errors import BadSample, UsageError
from shardencode.options import Options, build
from shardencode.sample import ABSENT, Sample

Dtype = Literal["float16", "float32", "float64", "uint8", "int8", "int16", "uint16", "int32", "int64"]
SAFE_NAME = re.compile(r"[^\W_][\w.+@=-]*")
_DERIVED = {"key": "key", "text": "text", "meta": "meta", "image": "image_bytes", "image_sha256": "image_sha256"}


class FieldOptions(Options):
    value: str
    dtype: Dtype | None = None
    default: Any = None
    add: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class Field:
    name: str
    value: str  # "ENCODER.OUTPUT", "ENCODER.model", "input.FIELD" or "job.created"
    dtype: str | None = None
    default: Any = None
    add: dict[str, str] = field(default_factory=dict)  # Keys added to a JSON object, and their values.

    @property
    def references(self) -> list[str]:
        return [self.value, *self.add.values()]

    @property
    def is_array(self) -> bool:
        return self.dtype is not None or is_output(self.value)


def is_output(reference: str) -> bool:
    owner, _, name = reference.partition(".")
    return owner not in ("input", "job") and name != "model"


def parse_fields(table: Mapping[str, Any]) -> Iterator[Field]:
    for name, entry in table.items():
        where = f'output.fields."{name}"'
        if not SAFE_NAME.fullmatch(name) or ".." in name:
            raise UsageError(f"{where!r} cannot be part of a file name. Use letters, digits and . _ - only.")
        if isinstance(entry, dict) and not entry.keys() & {"value", "dtype", "default", "add"}:
            raise UsageError(f'{where} is a table without `value`. A name with a dot needs quotes: "{name}.npy" = ...')
        options = build(FieldOptions, {"value": entry} if isinstance(entry, str) else entry, where)
        if options.add and (options.value != "input.meta" or options.dtype):
            raise UsageError(f'{where}.add needs value = "input.meta", and no dtype.')
        if options.dtype and not options.value.startswith("input."):
            raise UsageError(f"{where}.dtype is for input fields. Set the encoder's own dtype key.")
        try:
            json.dumps(options.default)
        except TypeError:
            raise UsageError(f"{where}.default holds a date or a time. Put it in quotes.") from None
        yield Field(name=name, value=options.value, dtype=options.dtype, default=options.default, add=options.add or {})


def passed_through(sample: Sample, reference: str, dtype: str | None = None, default: Any = None) -> Any:
    """The value of an `input.` reference."""
    name = reference.removeprefix("input.")
    value = getattr(sample, _DERIVED[name]) if name in _DERIVED else sample.field(name)
    if default is not None and (value is ABSENT or value is None):
        value = default
    if value is ABSENT:
        raise sample.lacks(f"missing field {name}", "its value or default in output.fields")
    return value if dtype is None else numbers(value, dtype, name)


def numbers(value: Any, dtype: str, name: str) -> np.ndarray:
    """An input value as an array, or BadSample if that would change it by more than rounding."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "SU":
            whole = np.dtype(dtype).kind != "f" and not np.strings.count(array.astype(str), ".").any()
            array = array.astype(np.int64 if whole else np.float64)
        if array.dtype.kind not in "biuf":
            raise ValueError
    except (ValueError, OverflowError):
        raise BadSample(f"{name} is not a number: {str(value)[:40]!r}") from None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
    if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == array).all():
        raise BadSample(f"{name} does not fit {dtype}: {str(value)[:40]}")
    return cast
