"""What an encoder, a filter or a stored field reads of a sample."""

from typing import NamedTuple

from shardencode.media.containers import without_compression
from shardencode.media.fields import Decoding, Names
from shardencode.media.kinds import KINDS


class Read(NamedTuple):
    """It decides what is decoded, what a change makes stale, and what must be fetched."""

    kind: str | None  # One of KINDS, or None for a field as it is.
    fields: Names = ()  # Empty for those that [input] names, or else the usual ones. Without a kind, for all.

    def resolved(self, decoding: Decoding) -> "Read":
        """With the fields that [input] names."""
        return self._replace(fields=decoding.names(self.kind, self.fields)) if self.kind else self

    def covers(self, field: str) -> bool:
        """Whether a record's field of this name may take part. Call it on one that is `resolved`."""
        usual = KINDS[self.kind].usual_names if self.kind else ()
        spellings = {field.lower(), without_compression(field).lower()}
        if not self.fields:
            return not self.kind or any(name.rpartition(".")[2] in usual for name in spellings)
        stems = {stem for stem, _, end in (name.rpartition(".") for name in spellings) if end in usual}
        return any(
            wanted in stems or any(f"{wanted}.".startswith(f"{name}.") for name in spellings)
            for wanted in map(str.lower, self.fields)
        )

    @property
    def may_have_views(self) -> bool:
        return KINDS[self.kind].has_views if self.kind else not self.fields


ANYTHING = Read(None)
# By the name that a job file uses, the kind and the attribute of its decoder.
STORED = {name: (kind, attribute) for kind, each in KINDS.items() for name, attribute in each.stored.items()}
MEASURES = {name: (kind, attribute) for kind, each in KINDS.items() for name, attribute in each.measures.items()}


def reads_of_reference(reference: str) -> tuple[Read, ...]:
    """For an `input.` reference."""
    name = reference.removeprefix("input.")
    return () if name == "key" else (Read(STORED[name][0]) if name in STORED else Read(None, (name,)),)
