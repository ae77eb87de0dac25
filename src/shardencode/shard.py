"""The unit of work, retry and commit."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """What a listing tells of a shard's input, in short hashes. A receipt is named after it.

    An equal one means that nothing has changed. Another one proves nothing: only the content can tell.
    """

    place: str  # Where the input is.
    outline: str  # What survives a copy, such as names and sizes.
    version: str  # What may not: ETags and mtimes.
    base: str = ""  # The commit of the shard that it extends.
    table: str = ""  # The version of its joined table.
    retries: int = 0  # How often it was made pending again, for the samples that it had skipped.
    quota: str = ""  # For filters with `top`, how many of the extended shard's samples each keeps.
    filters: str = ""  # The output's, unless they are those that it began with.

    @classmethod
    def parse(cls, text: str) -> Self:
        place, second, third = text.split("-")
        outline, base, quota = f"{second}__".split("_")[:3]
        version, table, retries, filters = f"{third}___".split("_")[:4]
        return cls(place, outline, version, base, table, int(retries or 0), quota, filters)

    def __str__(self) -> str:
        second = f"{self.outline}_{self.base}_{self.quota}"
        parts = self.place, second, f"{self.version}_{self.table}_{self.retries or ''}_{self.filters}"
        return "-".join(part.rstrip("_") for part in parts)

    @property
    def files(self) -> tuple[str, str, str]:
        """The part that is about the source's own files."""
        return self.place, self.outline, self.version

    @property
    def has_input(self) -> bool:
        return self.files != NO_INPUT.files


NO_INPUT = Fingerprint("0", "0", "0")  # Of a selection that judges by stored fields and joined columns alone.


@dataclass(slots=True, kw_only=True)
class Shard:
    """The unit of work, retry and commit."""

    name: str  # Output files are named after it.
    number: int = -1  # A source may propose one; the plan decides.
    size: int  # Input bytes.
    fingerprint: Fingerprint  # Of its input.
    part: Any  # What the source needs to read it, as JSON.
    split: str = "train"  # Such as train or test.
    ordinal: int = 1  # Its place among the shards of its split.
    absent: bool = False  # Planned once, and not in the input now.
    moved_from: list[Fingerprint] = field(default_factory=list)  # Earlier ones, whose content was found to be the same.
    skips_checked: str = ""  # For a receipt that lists no obstacles: the limits under which its skips were tried.

    def matches(self, encoded_from: Fingerprint) -> bool:
        """Whether output made from the input with that fingerprint is current."""
        return encoded_from == self.fingerprint or encoded_from in self.moved_from

    def was_at(self, location: str) -> bool:
        return self.fingerprint.place == digest(location, 3)

    def stamped(self, **parts: Any) -> "Shard":
        """With other parts in its fingerprint, so that no earlier one matches."""
        return replace(self, fingerprint=replace(self.fingerprint, **parts), moved_from=[])

    def under_filters(self, stamp: str) -> "Shard":
        return self if self.fingerprint.filters == stamp else self.stamped(filters=stamp)


def fingerprint(location: str, outline: object, versions: object = "") -> Fingerprint:
    return Fingerprint(digest(location, 3), digest(outline), digest(versions))


def digest(value: object, size: int = 6) -> str:
    """A short hash that is the same in every release. For text, numbers, and lists of them."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=size).hexdigest()
