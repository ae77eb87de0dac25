"""Reading a stored file against the size and the checksum in its receipt."""

import hashlib
import io
from collections.abc import Iterator

from shardencode.errors import ShardFailed
from shardencode.storage import Entry, Store, StoredFile
from shardencode.storage.base import stream_of

_SMALL_BLOCK = 4 << 20


class Damaged(ShardFailed):
    """A stored file is not what its receipt describes."""


def damaged(store: Store, name: str, flaw: str = "is damaged: its checksum is wrong") -> Damaged:
    return Damaged(
        f"{store.url(name)} {flaw}.\nRestore it from a copy, or run `shardencode verify {store.root} --deep --repair` "
        "and then the job, which encodes that shard again."
    )


def entry_of(store: Store, name: str, size: int) -> Entry:
    """A file to read, if it still has that size. Checksums vouch for its bytes, so it may be touched meanwhile."""
    entry = store.stat(name)
    if entry is None or entry.size != size:
        raise damaged(store, name, f"has {entry.size:,} bytes in place of {size:,}" if entry else "is missing")
    return entry._replace(version="")


def checked_blocks(store: Store, file: StoredFile, ahead: bool = True) -> Iterator[bytes]:
    """The whole file. Its last block comes only if the checksum is right.

    Without `ahead` it holds little memory, for a caller that has many files open.
    """
    entry = entry_of(store, file["name"], file["size"])
    starts = range(0, entry.size, _SMALL_BLOCK)
    small = (store.read_range(entry, start, min(start + _SMALL_BLOCK, entry.size)) for start in starts)
    digest, head, seen = hashlib.sha256(), b"", 0
    for block in store.blocks(entry) if ahead else small:
        if not seen:
            head = block[: file.get("head", 0)]
        digest.update(memoryview(block)[0 if seen else len(head) :])
        seen += len(block)
        if seen == entry.size:
            digest.update(head)
            if digest.hexdigest() != file["sha256"]:
                raise damaged(store, entry.name)
        yield block


def checked_stream(store: Store, file: StoredFile, ahead: bool = True) -> io.BufferedReader:
    return stream_of(checked_blocks(store, file, ahead))


def check_whole(store: Store, file: StoredFile) -> None:
    for _ in checked_blocks(store, file):
        pass
