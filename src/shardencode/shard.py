"""The unit of work, retry and commit."""

import hashlib
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, kw_only=True)
class Shard:
    name: str  # Output files are named after it.
    number: int = -1  # A source may propose one; the plan decides.
    size: int  # Input bytes.
    fingerprint: str
    part: Any  # What the source needs to read it, as JSON.
    split: str = "train"
    ordinal: int = 1  # Its place among the shards of its split.
    absent: bool = False  # Planned once, and not in the input now.

    def matches(self, encoded_from: str) -> bool:
        """Whether output made from the input with that fingerprint is current."""
        if encoded_from == self.fingerprint:
            return True
        (place, content, _), (old_place, old_content, _) = self.fingerprint.split("-"), encoded_from.split("-")
        return content == old_content and place != old_place


def fingerprint(location: str, content: object, versions: object = "") -> str:
    """`content` is what survives a copy, such as names and sizes; `versions` (ETags, mtimes) does not."""
    return f"{digest(location, 3)}-{digest(content)}-{digest(versions)}"


def digest(value: object, size: int = 6) -> str:
    """A short hash that is the same in every release. For text, numbers, and lists of them."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=size).hexdigest()
