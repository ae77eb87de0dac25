"""The unit of work, retry and commit."""

import hashlib
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, kw_only=True)
class Shard:
    """The unit of work, retry and commit."""

    name: str  # Output files are named after it.
    number: int = -1  # A source may propose one; the plan decides.
    size: int  # Input bytes.
    fingerprint: str  # Of its input: the place, the names and sizes, and the versions.
    part: Any  # What the source needs to read it, as JSON.
    split: str = "train"  # Such as train or test.
    ordinal: int = 1  # Its place among the shards of its split.
    absent: bool = False  # Planned once, and not in the input now.
    moved_from: list[str] = field(default_factory=list)  # Earlier fingerprints of the same input.

    def matches(self, encoded_from: str) -> bool:
        """Whether output made from the input with that fingerprint is current."""
        return encoded_from == self.fingerprint or encoded_from in self.moved_from

    def succeed(self, planned: "Shard") -> None:
        """Take the place of the shard that was planned under this name. A move is trusted once, by sizes alone."""
        self.number, self.ordinal = planned.number, planned.ordinal
        if self.fingerprint == planned.fingerprint:
            self.moved_from = planned.moved_from
        elif self.has_input_of(planned) and table_in(self.fingerprint) == table_in(planned.fingerprint):
            self.moved_from = sorted({*planned.moved_from, planned.fingerprint})

    def looks_like(self, other: str) -> bool:
        """The input with that fingerprint, by what survives a copy."""
        return self.fingerprint.split("-")[1] == other.split("-")[1]

    def has_input_of(self, planned: "Shard") -> bool:
        """Whether it has the same input as before, moved or not, apart from a joined table."""
        is_unchanged = self.fingerprint.split("-")[2].split("_")[0] == planned.fingerprint.split("-")[2].split("_")[0]
        return self.looks_like(planned.fingerprint) and (is_unchanged or self.has_moved_since(planned))

    def was_at(self, location: str) -> bool:
        return _place(self.fingerprint) == _place(fingerprint(location, ""))

    def has_moved_since(self, planned: "Shard") -> bool:
        return _place(self.fingerprint) != _place(planned.fingerprint)


def fingerprint(location: str, content: object, versions: object = "") -> str:
    """`content` is what survives a copy, such as names and sizes; `versions` (ETags, mtimes) does not."""
    return f"{digest(location, 3)}-{digest(content)}-{digest(versions)}"


def stamped(fingerprint: str, *, base: str | None = None, table: str | None = None) -> str:
    """With what else a shard is made from: the shard that it extends, and the version of a joined table.

    The first counts as content, so a change is certain. The second is a version, so the joined rows decide.
    """
    place, *parts = fingerprint.split("-")
    for at, stamp in enumerate((base, table)):
        if stamp is not None:
            parts[at] = f"{parts[at].partition('_')[0]}_{stamp}".rstrip("_")
    return "-".join([place, *parts])


def base_in(fingerprint: str) -> str:
    return fingerprint.split("-")[1].partition("_")[2]


def table_in(fingerprint: str) -> str:
    return fingerprint.split("-")[2].partition("_")[2]


def _place(fingerprint: str) -> str:
    return fingerprint.partition("-")[0]


def digest(value: object, size: int = 6) -> str:
    """A short hash that is the same in every release. For text, numbers, and lists of them."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=size).hexdigest()
