"""Leaving samples out on purpose, and stopping a run whose filter or table fits none of them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardencode.errors import BadSample, Filtered, UsageError
from shardencode.job.filters import OF_CAPTION, Filter
from shardencode.pipeline.events import Read
from shardencode.planning.setup import Setup
from shardencode.sample import ABSENT, META_NAMES, Record, Sample
from shardencode.shard import Shard
from shardencode.sources.join.tables import NO_ROW
from shardencode.wording import some, suggest


@dataclass(slots=True)
class FieldsSeen:
    """What the filters saw of some samples."""

    found: set[str] = field(default_factory=set)  # The filters whose field one of them had.
    others: set[str] = field(default_factory=set)  # The fields of the first that lacked one.


def apply_filters(filters: Sequence[Filter], record: Record, sample: Sample, seen: FieldsSeen) -> None:
    """Raise Filtered for the first that rejects the sample, or BadSample."""
    if record.filtered:
        raise Filtered(record.filtered)
    for each in filters if not record.problem else ():
        if each.may_be_absent and each.name not in seen.found:
            with contextlib.suppress(BadSample):
                seen.found |= set() if each.value_in(sample) is ABSENT else {each.name}
            if each.name not in seen.found and not seen.others:
                with contextlib.suppress(BadSample):
                    seen.others.update(_field_names(sample))
    for each in filters:
        # What a filter of keys excludes need not be a good sample.
        if (each.reads == "key" or not record.problem) and not each.keeps(each.value_in(sample)):
            raise Filtered(each.name)
    if record.problem:
        raise BadSample(record.problem)


def _field_names(sample: Sample) -> Iterator[str]:
    for name, value in sample.fields.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in value)
        elif name.lower() in META_NAMES:
            yield from (f"{name}.{inner}" for inner in sample.meta)


class FilterCheck:
    """A typing error would filter out the whole dataset, or join nothing to it. One finished shard rules that out."""

    def __init__(self, setup: Setup) -> None:
        names = (name for names in setup.receipts.by_number.values() for name in names)
        is_proven = any(name.written or name.filtered for name in names)
        self._join = None if is_proven else setup.input.join
        self._unseen = [each for each in setup.job.filters if each.may_be_absent and not is_proven]
        self._others: set[str] = set()

    def note(self, seen: FieldsSeen) -> None:
        self._unseen = [each for each in self._unseen if each.name not in seen.found]
        self._others |= seen.others if self._unseen else set()

    def check(self, shard: Shard, read: Read) -> None:
        """At the end of a shard."""
        if self._join and read.joined.keys:
            if read.notes[NO_ROW] >= len(read.joined.keys):
                raise self._join.mismatch(shard, read.joined.keys)
            self._join = None
        if self._unseen and self._others:
            lacking, nearest = self._unseen[0], suggest(self._unseen[0].reads, {*self._others, "text.length"})
            way_out = nearest if nearest.endswith("?") else "Correct it."
            way_out = "Set input.text to the caption's." if lacking.reads in OF_CAPTION else way_out
            raise UsageError(
                f"no sample of shard {shard.number} has the field {lacking.reads}, which {lacking.where}.field "
                f"names. They have {some(sorted(self._others), 40)}.\n"
                f"{way_out} If the field is just rare, first run a "
                "--start-shard that has it."
            )
