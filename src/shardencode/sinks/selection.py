"""An extension with no fields has no data files. Each shard's index lists the samples that it keeps."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from shardencode.shard import Shard
from shardencode.sinks.base import Columns, Files, Row, Sink, Stored
from shardencode.sinks.checked import damaged
from shardencode.sinks.fields import Field
from shardencode.sinks.index import IndexWriter, read_index


class SelectionSink(Sink):
    """No `type` names it."""

    seeks_rows: ClassVar = True

    def names_of(self, shard: Shard) -> list[str]:
        return []

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_SelectionWriter":
        return _SelectionWriter(shard, files.put_index)

    def read(self, stored: Stored, fields: list[Field] | None = None, ahead: bool = True) -> Iterator[tuple[str, Row]]:
        if index := read_index(self.store, stored.index, ()):
            yield from ((key, {}) for key in index.keys(np.arange(stored.count)))
        elif stored.index:
            raise damaged(self.store, stored.index["name"], "is missing")


class _SelectionWriter(IndexWriter):
    """It writes the index alone."""

    def write(self, keys: Sequence[str], columns: Columns) -> None:
        self.add_samples(keys, columns)
