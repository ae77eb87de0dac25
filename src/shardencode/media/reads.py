"""What an encoder, a filter or a stored field reads of a sample."""

from collections.abc import Iterable
from typing import Any, NamedTuple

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
    def may_be_media(self) -> bool:
        """As a picture or a video is, and a caption is not."""
        return bool(KINDS[self.kind].extensions) if self.kind else not self.fields

    @property
    def may_have_views(self) -> bool:
        return KINDS[self.kind].has_views if self.kind else not self.fields


ANYTHING = Read(None)
# By the name that a job file uses, the kind and the attribute of its decoder.
STORED = {name: (kind, attribute) for kind, each in KINDS.items() for name, attribute in each.stored.items()}
MEASURES = {name: (kind, attribute) for kind, each in KINDS.items() for name, attribute in each.measures.items()}


def own_kind(input: Any, reads: Iterable[Read]) -> str:
    """That of a sample's own file. It is a picture, unless [input] or a reader asks for another."""
    read = {each.kind for each in reads}
    asked = (name for name, kind in KINDS.items() if kind.asked_by and (name in read or kind.is_asked_for(input)))
    return next(asked, "image")


def stored_as(name: str, own: str) -> tuple[str, str] | None:
    """The kind and the attribute for `input.NAME`. In a job that reads no video, `start` is a field like any other."""
    found = STORED.get(name)
    return found if found and (found[0] == own or not KINDS[found[0]].asked_by) else None


def reads_of_reference(reference: str, own: str = "image") -> tuple[Read, ...]:
    """For an `input.` reference, in a job whose samples have files of the kind `own`."""
    name = reference.removeprefix("input.")
    return () if name == "key" else (Read(found[0]) if (found := stored_as(name, own)) else Read(None, (name,)),)
