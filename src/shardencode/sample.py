"""A sample as a source reads it, and as an encoder sees it."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from PIL import Image

from shardencode.errors import BadSample, UsageError
from shardencode.media.decoder import Decoder, Placement
from shardencode.media.fields import ABSENT, Decoding, Fields, FolderName, Names
from shardencode.media.kinds import KINDS
from shardencode.media.numbers import numbers
from shardencode.media.pixels import Pixels
from shardencode.media.reads import ANYTHING, Read, stored_as
from shardencode.reasons import Reason

Dtype = Literal["float16", "float32", "float64", "uint8", "int8", "int16", "uint16", "int32", "int64"]


@dataclass(slots=True)
class Record:
    """One sample's fields, not yet decoded."""

    key: str  # Unique in the shard.
    fields: dict[str, Any]  # By extension or column.
    position: float = 0.0  # How much of the shard has been read with it, from 0 to 1.
    problem: Reason | str | None = None  # Why the source knows it to be bad. Plain text is a fault in the data.
    place: str | None = None  # Where to look in the input, if the key does not say.
    filtered: str | None = None  # The name under which a source or a filter leaves it out on purpose.
    part: int = 0  # Which of several samples that were made of the same fields.
    renamed_from: str | None = None  # For such a sample, the key that the source gave.
    copies: dict[str, Any] | None = None  # By encoder, the values that the shard's old files have for it.

    @property
    def whole_key(self) -> str:
        """The key that the source gave, which all parts share."""
        return self.renamed_from or self.key

    @property
    def nbytes(self) -> int:
        return weigh(self.fields)


def weigh(value: Any) -> int:
    if isinstance(value, (bytes, str)):
        return len(value)
    if not isinstance(value, (dict, list)):
        return getattr(value, "nbytes", 8)
    total = 0
    for item in value.values() if isinstance(value, dict) else value:
        kind = type(item)  # This runs for every sample, and a call for each item would be most of its time.
        total += len(item) if kind is str or kind is bytes else 8 if kind is int or kind is float else weigh(item)
    return total


class Access(NamedTuple):
    """What a user's encoder gets of a sample."""

    where: str = ""  # Its table.
    reads: tuple[Read, ...] = (ANYTHING,)  # What it has declared. Nothing else is given.
    view: Pixels | None = None  # It sees only this of the view's kind.


class Sample:
    """What `Encoder.prepare` is given. `key`, `fields` and an attribute for each kind of media are public."""

    image: Image.Image  # Upright 8-bit RGB, decoded once for all encoders: copy it before changing it in place.
    text: str
    meta: dict[str, Any]

    def __init__(self, record: Record, decoding: Decoding) -> None:
        self.key = record.key
        self.shared = Fields(record.key, record.fields, decoding, record.part)
        self.notes = self.shared.notes
        self._access = _FULL_ACCESS

    def limited_to(self, access: Access) -> "Sample":
        sample = object.__new__(Sample)
        vars(sample).update(vars(self), _access=access)
        return sample

    @property
    def fields(self) -> dict[str, Any]:
        if ANYTHING in self._access.reads:
            return self.shared.values
        reads = [read.resolved(self.shared.decoding) for read in self._access.reads]
        return {name: value for name, value in self.shared.values.items() if any(read.covers(name) for read in reads)}

    def __getattr__(self, kind: str) -> Any:
        if kind not in KINDS:
            raise AttributeError(f"a sample has key, fields, {', '.join(KINDS)}, and no {kind}")
        where, reads, view = self._access
        if view and view.kind == kind:
            return self.decoder(kind, view.fields).value_in(view)
        for read in reads:
            if read.kind == kind:
                return self.decoder(kind, read.fields).value
        if ANYTHING not in reads:
            raise UsageError(f'{where} uses sample.{kind}, which its `reads` lacks. Add "{kind}" to that.')
        return self.decoder(kind).value

    def decoder(self, kind: str, fields: Names = ()) -> Any:
        """Without fields, for those that [input] names."""
        return KINDS[kind].of(self.shared, self.shared.decoding.names(kind, fields))

    def pixels(self, view: Pixels) -> Any:
        return self.decoder(view.kind, view.fields).view(view)

    def placement(self, view: Pixels) -> Placement:
        decoder: Decoder = self.decoder(view.kind, view.fields)
        return decoder.placement(view)


_FULL_ACCESS = Access()


def in_parts(record: Record, read: Read, decoding: Decoding, before: float) -> Iterator[Record]:
    """A record for each sample that a kind makes of it, with the keys KEY, KEY#2 and so on.

    The source's own KEY#2, for a second caption, gives KEY#2#1 and so on. `before` is the position before the record.
    """
    sample, count = Sample(record, decoding), 1
    if read.kind and not (record.problem or record.filtered):
        with contextlib.suppress(BadSample):  # A worker meets the same fault, and accounts for it.
            count = sample.decoder(read.kind, read.fields).count_parts()
    _, mark, number = record.key.rpartition("#")
    for part in range(count):
        key = f"{record.key}#{part + 1}" if part or (mark and number.isdigit()) else record.key
        position = record.position - (record.position - before) * (count - 1 - part) / count
        yield replace(record, key=key, position=position, part=part, renamed_from=record.key)


def passed_through(sample: Sample, reference: str, dtype: str | None = None, default: Any = None) -> Any:
    """The value of an `input.` reference."""
    name = reference.removeprefix("input.")
    if found := stored_as(name, sample.shared.decoding.kind):
        kind, attribute = found
        value = getattr(sample.decoder(kind), attribute)
    else:
        value = sample.key if name == "key" else sample.shared.get(name)
    if isinstance(value, FolderName):  # A job that stores class numbers has a default for samples without one.
        value = default if dtype and default is not None and not value.isdigit() else str(value)
    if default is not None and (value is ABSENT or value is None):
        value = default
    if value is ABSENT:
        raise sample.shared.lacks(f"missing field {name}", "its value or default in output.fields")
    return value if dtype is None else numbers(value, dtype, name)


def reasons(skipped: Iterable[Sequence[str]]) -> Counter[str]:
    """Skipped samples, each a key and a reason, counted by the part of the reason before its colon."""
    return Counter(reason.partition(":")[0] for _, reason in skipped)
