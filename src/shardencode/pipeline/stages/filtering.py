"""Leaving samples out on purpose, and stopping a run whose filter or table fits none of them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardencode.errors import BadSample, Filtered, ShardFailed, UsageError
from shardencode.job.filters import Filter
from shardencode.ledger.plan import filters_stamp
from shardencode.media.fields import ABSENT
from shardencode.media.reads import MEASURES
from shardencode.options import RunOptions
from shardencode.pipeline.events import Intake, Tally
from shardencode.planning.setup import Setup
from shardencode.sample import Record, Sample, reasons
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
                seen.others.update(sample.shared.names())
    for each in filters:
        # What a filter of keys excludes need not be a good sample.
        if (not each.reads or not record.problem) and not each.keeps(each.value_in(sample)):
            raise Filtered(each.name)
    if record.problem:
        raise BadSample(record.problem)


class FilterCheck:
    """A typing error would filter out the whole dataset, or join nothing to it. One finished shard rules that out."""

    def __init__(self, setup: Setup) -> None:
        names = (name for names in setup.receipts.by_number.values() for name in names)
        proven = {name.fingerprint.filters for name in names if name.written or name.filtered}
        self._join, is_proven = None if proven else setup.input.join, filters_stamp(setup.manifest) in proven
        self._unseen = [each for each in setup.input.filters if each.may_be_absent and not is_proven]
        self._stored = setup.input.base.fields if setup.input.base else {}
        self._others: set[str] = set()

    def note(self, seen: FieldsSeen) -> None:
        self._unseen = [each for each in self._unseen if each.name not in seen.found]
        self._others |= seen.others if self._unseen else set()

    def check(self, shard: Shard, read: Intake) -> None:
        """At the end of a shard."""
        if self._join and read.checksums.joined.keys:
            if read.notes[NO_ROW] >= len(read.checksums.joined.keys):
                raise self._join.mismatch(shard, read.checksums.joined.keys)
            self._join = None
        if self._unseen and self._others:
            lacking = self._unseen[0]
            nearest = suggest(lacking.subject, {*self._others, *self._stored, *MEASURES})
            way_out = nearest if nearest.endswith("?") else "Correct it."
            if lacking.subject in MEASURES:
                way_out = f"Set input.{MEASURES[lacking.subject][0]} to the right one."
            raise UsageError(
                f"no sample of shard {shard.number} has the field {lacking.subject}, which {lacking.where}.field "
                f"names. They have {some(sorted(self._others), 40)}.\n"
                f"{way_out} If the field is just rare, first run a "
                "--start-shard that has it."
            )


def too_many_bad(tally: Tally, read: int, options: RunOptions) -> ShardFailed | None:
    bad = len(tally.skipped)
    if bad <= options.max_bad_samples or bad <= options.max_bad_fraction * read:
        return None
    reason, count = reasons(tally.skipped).most_common(1)[0]
    key, example = next(skip for skip in tally.skipped if reason in reasons([skip]))
    return ShardFailed(
        f'{bad:,} of its {read:,} samples are bad. The commonest reason is "{reason}" ({count:,}), '
        f"for example in sample {key}{example.removeprefix(reason)}.\n"
        "Correct that, or raise run.max_bad_fraction to go on without them."
    )
