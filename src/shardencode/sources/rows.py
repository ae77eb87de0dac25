"""Habits of tables, which several sources meet."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from shardencode.sample import IMAGE_NAMES, Record
from shardencode.sources.base import Source

FAILED_DOWNLOAD = "failed download"  # The name under which such rows are counted as filtered.


def is_failed_download(row: Mapping[str, Any]) -> bool:
    """For a row without an image. img2dataset keeps one for each URL that gave it none."""
    return row.get("status") in ("failed_to_download", "failed_to_resize")


def squashed(column: str) -> str:
    """The same for `File Name`, `FileName` and `file_name`."""
    return re.sub(r"[\W_]", "", column.lower())


class RepeatedKeys:
    """An image may have a row for each of its captions, all with one id. The second gets the key `ID#2`."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Hashable, Hashable]] = {}
        self._later: set[tuple[str, Hashable]] = set()
        self._further: Counter[str] = Counter()

    def key_for(self, key: str, image: Hashable, row: Hashable) -> str:
        """An id with two images, or a row that is there twice, is a mistake. It keeps its key, and so is skipped."""
        first_image, first_row = self._first.setdefault(key, (image, row))
        if image != first_image or row == first_row or (key, row) in self._later:
            return key
        self._later.add((key, row))
        self._further[key] += 1
        return f"{key}#{self._further[key] + 1}"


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
        names = (self._source.image.lower(),) if self._source.image else IMAGE_NAMES
        return tuple(hash(fields[name]) for name in names if name in fields), hash(frozenset(fields.items()))
