"""List, read, and commit whole files. The only code that knows S3 or the file system."""

from shardencode.storage.base import AccessDenied, Entry, InputChanged, Store, in_parallel
from shardencode.storage.location import Location, absolute, join, split
from shardencode.storage.pending import PendingFile, StoredFile, WritingPool

__all__ = [
    "AccessDenied",
    "Entry",
    "InputChanged",
    "Location",
    "PendingFile",
    "Store",
    "StoredFile",
    "WritingPool",
    "absolute",
    "in_parallel",
    "join",
    "split",
]
