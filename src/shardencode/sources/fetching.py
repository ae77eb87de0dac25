"""A sample's file as a field: its bytes or, for a large one that is decoded by seeking, its address."""

import functools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from xxhash import xxh3_64

from shardencode.media.kinds import KINDS
from shardencode.media.large_file import LargeFile
from shardencode.options import RunOptions
from shardencode.sources.base import Source
from shardencode.sources.files import extension
from shardencode.storage import Entry, Location, Store

_WORTH_SEEKING = 8 << 20


def is_left_in_place(source: Source, entry: Entry, run: RunOptions) -> bool:
    is_large = entry.size > min(_WORTH_SEEKING, run.max_sample_mb << 18)
    return is_large and extension(entry.name) in KINDS[source.kind].seekable_extensions


def fetched(source: Source, store: Store, entry: Entry, run: RunOptions) -> bytes | LargeFile:
    if is_left_in_place(source, entry, run):
        return _Address((("where", source.where), *source.access().items()), store.root, entry)
    return b"".join(store.blocks(entry))


class _Address(LargeFile):
    """All that another process needs to read this version of the file."""

    def __init__(self, access: tuple[tuple[str, Any], ...], root: str, entry: Entry) -> None:
        self._access, self._root, self._entry, self.size = access, root, entry, entry.size
        self._checksums: dict[int, int] = {}

    def open(self) -> BinaryIO:
        return _store(os.getpid(), self._access, self._root).seekable(self._entry)

    def blocks(self) -> Iterator[bytes]:
        return _store(os.getpid(), self._access, self._root).blocks(self._entry)

    def checksum(self, seed: int) -> int:
        if seed not in self._checksums:
            total = xxh3_64(seed=seed)
            for block in self.blocks():
                total.update(block)
            self._checksums[seed] = total.intdigest()
        return self._checksums[seed]


@functools.lru_cache(maxsize=16)
def _store(_process: int, access: tuple[tuple[str, Any], ...], root: str) -> Store:
    """A connection must not cross a fork."""
    return Location(**dict(access)).open_store(root)
