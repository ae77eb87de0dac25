"""A sample of separate files, as the plan holds it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardencode.shard import digest
from shardencode.storage import Entry

FURTHER = "+"  # Before a field's name in `LooseRow.files`, so that it differs from the kinds.


@dataclass
class LooseRow:
    """One sample."""

    key: str  # Unique in the input.
    fields: dict[str, Any] = field(default_factory=dict)  # Those that the list itself holds.
    # Fields that are read from files: the sample's own by its kind, and those beside it by their extensions.
    files: dict[str, Entry] = field(default_factory=dict)
    problem: str | None = None  # Why it is known to be bad.
    lacks_image: bool = False  # A list names one that is not there. The plan does not hold this.
    filtered: str | None = None  # The name under which it is left out on purpose.
    split: str = "train"  # The plan holds this for its shard.

    def traits(self) -> set[int | str | None]:
        """What may survive a move. A row that has its key and one of these is taken for the same sample."""
        size = next((entry.size for entry in self.files.values()), None)
        return {size, digest(json.dumps(self.fields, sort_keys=True)) if self.fields else None} - {None}

    def packed(self) -> str:
        files = {name: entry[:3] for name, entry in self.files.items()}
        parts = [self.key, self.fields, files, self.problem, *([self.filtered] if self.filtered else [])]
        return json.dumps(parts, separators=(",", ":"))


def unpack(part: str) -> Iterator[LooseRow]:
    for line in part.splitlines():
        key, fields, files, problem, *filtered = json.loads(line)
        entries = {name: Entry(*entry) for name, entry in files.items()}
        yield LooseRow(key, fields, entries, problem, filtered=filtered[0] if filtered else None)
