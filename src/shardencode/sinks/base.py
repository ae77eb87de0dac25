"""What a sink provides."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from shardencode.media.arrays import dtype_named
from shardencode.options import attached, option
from shardencode.shard import Shard
from shardencode.sinks.checked import entry_of
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index
from shardencode.storage import Entry, Location, PendingFile, StoredFile

Row = dict[str, Any]
Samples = Iterator[tuple[str, Row]]
Columns = Mapping[str, Sequence[Any]]  # By field, a value for each of some samples.
Forms = dict[str, dict[str, Any]]  # By field, as `form_of` gives them.

_KINDS = {np.ndarray: "array", bytes: "bytes", str: "text"}


class Files(Protocol):
    """One shard's files. They are committed for the sink, after its writer has closed."""

    def create(self, name: str, head: int = 0) -> PendingFile: ...

    def put(self, name: str, content: Callable[[], bytes]) -> None:
        """A small file, made and written on the pool."""

    def put_index(self, number: int, content: Callable[[], bytes]) -> None: ...


class Writer(Protocol):
    """Takes one shard's samples in order, some at a time. It may keep views of their values."""

    def write(self, keys: Sequence[str], columns: Columns) -> None: ...

    def close(self, origins: Sequence[bytes] = ()) -> None:
        """`origins` has a line for each sample, which is for the index."""


class Reader:
    """Some fields of one shard. It is for one thread at a time."""

    def rows(self, rows: Sequence[int]) -> Samples:
        """The samples with these numbers, which rise."""
        raise NotImplementedError

    def finish(self) -> None:
        """Check what has been given unchecked, which takes reading the files to their end."""


@dataclass(frozen=True)
class Schema:
    """What a sink is to store."""

    fields: list[Field]  # Of each sample.
    unique_keys: bool  # No key is in two shards.
    encoding: str | None = None  # The input's, for a sink that stores a field's bytes as text.


@dataclass(frozen=True)
class Stored:
    """A finished shard, as its receipt describes it."""

    shard: Shard  # As the plan has it.
    files: dict[str, StoredFile]  # Those of its data, by name.
    index: StoredFile | None  # A shard may lack one, as an adopted one does.
    forms: Forms  # Of its fields.
    other_kinds: dict[str, dict[str, str]]  # By field and key, where a value is not of its form's kind, such as a null.
    count: int  # Of its samples.

    def form(self, field: str, key: str) -> dict[str, Any]:
        kind = self.other_kinds.get(field, {}).get(key)
        return {"kind": kind} if kind else self.forms[field]


class Sink(Location):
    """The [output] table. A subclass adds its keys, and writes `names_of`, `open` and `read`."""

    part_mb: int = option(default=16, recipe=False, minimum=5)  # The size of an upload's parts.

    takes_shapes: ClassVar[bool] = True  # It can hold a field whose shape differs from sample to sample.
    has_file_formats: ClassVar[bool] = False  # Each value is a file, in the format that the field's name gives.
    seeks_rows: ClassVar[bool] = False  # With an index, any few rows can be read without their neighbours.
    schema: Schema = attached()  # See `bound_to`.

    def bound_to(self, schema: Schema) -> Self:
        """A copy that stores these fields."""
        bound = replace(self, schema=schema)
        bound.check_fields()
        return bound

    def check_fields(self) -> None:
        """Raise UsageError if the schema does not suit this sink."""

    def names_of(self, shard: Shard) -> list[str]:
        """The shard's files, as far as they are known before it is read."""
        raise NotImplementedError

    def folders(self) -> list[str]:
        """Where the files go whose names are not known before."""
        return []

    def extra_files(self, shards: list[Shard]) -> dict[str, str]:
        """Text files that describe the whole output to other tools."""
        return {}

    def is_unedited(self, extra_file: bytes) -> bool:
        """Whether that is what `extra_files` gave for some plan, and so may be replaced."""
        return False

    def stores_keys(self) -> bool:
        """If not, a reader makes keys up from the samples' places."""
        return True

    def key_problem(self, key: str) -> str | None:
        return None

    def column_types(self, stated: dict[str, Any], finished: Shard) -> dict[str, Any]:
        """The types that the input states, corrected to those that a finished shard was stored with."""
        return stated

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> Writer:
        raise NotImplementedError

    def read(self, stored: Stored, fields: list[Field] | None = None, ahead: bool = True) -> Iterator[tuple[str, Row]]:
        """All samples in order, without the index, from files that are opened with `checked_stream`."""
        raise NotImplementedError

    def reader(self, stored: Stored, fields: list[Field], index: Index | None) -> Reader | None:
        """A way to chosen rows, if the sink has a better one than `read`."""
        return None

    def entry(self, name: str, sizes: dict[str, int]) -> Entry:
        """A file to read, if it still has the size that its receipt gives."""
        return entry_of(self.store, name, sizes[name])


def form_of(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"kind": "array", "dtype": value.dtype.name, "shape": list(value.shape)}
    return {"kind": kind_of(value)}


def common_shape(shapes: Iterable[Sequence[int]]) -> list[int]:
    """An axis in which they differ is -1."""
    return [lengths[0] if len(set(lengths)) == 1 else -1 for lengths in zip(*shapes, strict=False)]


def is_trimmed(form: dict[str, Any]) -> bool:
    """Its arrays differ in their number of rows, and in nothing else."""
    shape = form.get("shape", [])
    return shape[:1] == [-1] and -1 not in shape[1:]


def row_bytes(form: dict[str, Any]) -> int:
    """Of an array of that form or, if it is trimmed, of one token."""
    return int(dtype_named(form["dtype"]).itemsize * abs(math.prod(form["shape"])))


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "json")
