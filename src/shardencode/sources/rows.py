"""Habits of tables, which several sources meet."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from shardencode.media.kinds import KINDS
from shardencode.sample import Record
from shardencode.sources.base import Source

FAILED_DOWNLOAD = "failed download"  # The name under which such rows are counted as filtered.
NOT_IN_METADATA = "not in the metadata"  # Likewise. `datasets` leaves these out too, and many are masks.


def is_failed_download(row: Mapping[str, Any]) -> bool:
    """For a row without an image. img2dataset keeps one for each URL that gave it none."""
    return row.get("status") in ("failed_to_download", "failed_to_resize")


def squashed(column: str) -> str:
    """The same for `File Name`, `FileName` and `file_name`."""
    return re.sub(r"[\W_]", "", column.lower())


class RepeatedKeys:
    """An image may have a row for each of its captions, all with one id. The second gets the key `ID#2`."""

    def __init__(self, earlier: Mapping[str, int] | None = None) -> None:
        """`earlier` says how many rows have a key in the shards that precede this one in their file."""
        self._first: dict[str, tuple[Hashable, Hashable, str]] = {}
        self._later: set[tuple[str, Hashable]] = set()
        self._counts = Counter(earlier)

    def clashes(self, key: str, image: Hashable) -> bool:
        return key in self._first and self._first[key][0] != image

    def key_for(self, key: str, image: Hashable, row: Hashable) -> str:
        """An id with two images, or a row that is there twice, is a mistake. It repeats a key, and is skipped."""
        if key not in self._first:
            self._first[key] = image, row, numbered(key, self._counts[key] + 1)
            return self._first[key][2]
        if self.clashes(key, image) or row == self._first[key][1] or (key, row) in self._later:
            return self._first[key][2]
        self._later.add((key, row))
        self._counts[key] += 1
        return numbered(key, self._counts[key] + 1)


def numbered(key: str, number: int) -> str:
    return key if number == 1 else f"{key}#{number}"


class AdjacentRepeats:
    """The same for samples of a tar that follow each other. Only those that share a key are looked into."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._key: str | None = None
        self._first: dict[str, Any] = {}
        self._repeats: RepeatedKeys | None = None

    def key_for(self, record: Record) -> str:
        if record.key != self._key:
            self._key, self._first, self._repeats = record.key, dict(record.fields), None
            return record.key
        if self._repeats is None:
            self._repeats = RepeatedKeys()
            self._repeats.key_for(record.key, *self._parts(self._first))
        image, row = self._parts(record.fields)
        return self._repeats.key_for(record.key, image, row) if image else record.key

    def _parts(self, fields: dict[str, Any]) -> tuple[Hashable, Hashable]:
        files = tuple(hash(data) for name, data in fields.items() if self._is_file(name))
        return files, hash(frozenset(fields.items()))

    def _is_file(self, field: str) -> bool:
        source = self._source
        return field in KINDS[source.kind].usual_names or field == (source.own_column or "").lower()
