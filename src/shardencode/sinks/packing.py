"""A field whose form is marked `q8` is floats to everything but its sink, which holds an int8 array."""

from collections.abc import Collection, Sequence
from typing import Any

from shardencode.media import q8
from shardencode.sinks.base import Columns, Forms, Reader, Samples


def packed_fields(forms: Forms) -> list[str]:
    return [name for name, form in forms.items() if form.get("q8")]


def packed_columns(columns: Columns, forms: Forms) -> Columns:
    return {**columns} | {name: list(map(q8.packed, columns[name])) for name in packed_fields(forms)}


def packed_form(form: dict[str, Any]) -> dict[str, Any]:
    if not form.get("q8"):
        return form
    *outer, width = form["shape"]
    return {"kind": "array", "dtype": "int8", "shape": [*outer, -1 if width < 0 else q8.packed_width(width)]}


def unpacked_shape(form: dict[str, Any], stored: tuple[int, ...]) -> tuple[int, ...]:
    return (*stored[:-1], q8.unpacked_width(stored[-1])) if form.get("q8") else stored


def read_bytes(form: dict[str, Any], stored_bytes: float) -> float:
    """At most, what so many stored bytes of the field become when they are read."""
    return 4 * stored_bytes if form.get("q8") else stored_bytes


class Unpacking(Reader):
    """Gives those fields of a sink's reader as floats."""

    def __init__(self, reader: Reader, fields: Collection[str]) -> None:
        self._reader, self._fields = reader, fields

    def rows(self, rows: Sequence[int]) -> Samples:
        for key, row in self._reader.rows(rows):
            yield key, row | {name: q8.unpacked(row[name]) for name in self._fields if name in row}

    def finish(self) -> None:
        self._reader.finish()
