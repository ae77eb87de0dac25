"""The [output.fields] table: what is stored for each sample, and under which name."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardencode.errors import UsageError
from shardencode.options import Options, build
from shardencode.sample import Dtype
from shardencode.sinks.fields import SAFE_NAME, Field


class FieldOptions(Options):
    """One entry of [output.fields], as it is written."""

    value: str  # What to store.
    dtype: Dtype | None = None  # Makes an input field an array.
    default: Any = None  # For a sample that lacks the input field.
    add: dict[str, str] | None = None  # Keys to add to the JSON object, and their values.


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
