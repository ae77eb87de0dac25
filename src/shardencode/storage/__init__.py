"""List, read, and commit whole files. The only code that knows S3 or the file system."""

from shardencode.storage.base import AccessDenied, Entry, InputChanged, NameClash, Store, Unpublished, in_parallel
from shardencode.storage.location import Location, absolute, join, split
from shardencode.storage.pending import PendingFile, Staged, StoredFile, WritingPool

__all__ = [
    "AccessDenied",
    "Entry",
    "InputChanged",
    "Location",
    "NameClash",
    "PendingFile",
    "Staged",
    "Store",
    "StoredFile",
    "Unpublished",
    "WritingPool",
    "absolute",
    "in_parallel",
    "join",
    "split",
]
