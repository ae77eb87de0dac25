"""A run with other filters than its output has. One write of the manifest makes every shard stale at once.

The input is first compared under the filters that each shard was encoded with, so all refusals of `policy` still hold.
"""

import contextlib
import logging
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from shardencode.errors import BadSample, Filtered, ShardFailed, UsageError
from shardencode.job import Job
from shardencode.job.filters import Filter, filters_in
from shardencode.ledger.plan import filters_stamp, number_ranges
from shardencode.ledger.records import Filters, Manifest, Receipt
from shardencode.ledger.state import DamagedState, Receipts
from shardencode.options import keys_of, recipe_of, show
from shardencode.output import Chain, Output
from shardencode.planning.changes import Change, Comparison, compare
from shardencode.planning.input import Input
from shardencode.sample import Record, Sample
from shardencode.shard import Shard, digest
from shardencode.sources.base import Listing
from shardencode.storage import in_parallel
from shardencode.wording import count_text, spread

log = logging.getLogger(__name__)

_Removals = Counter[str | None]  # A shard's stored samples by what removes them, which is None for those that stay.

_TRIED_BYTES, _LEAST_TRIED, _MOST_TRIED = 1 << 30, 16, 256


def with_filters_of(job: Job, stored: Manifest) -> Manifest:
    """The manifest as it is once the output has the job's filters."""
    was, now = _digest(filters_in(stored["recipe"])), _digest(job.filters)
    if was == now:
        return stored
    recipe = {key: value for key, value in stored["recipe"].items() if key.partition(".")[0] != "filters"}
    recipe |= {key: value for each in job.filters for key, value in recipe_of(each, each.where).items()}
    return stored | {"recipe": recipe, "filters": Filters(first=stored.get("filters", {}).get("first", was), now=now)}


def refuse_forgotten_filters(job: Job, stored: Manifest) -> None:
    """A command that lacks the last one's --set for a filter is more likely a resume than a change."""
    was, now = ({each.name: _as_toml(each) for each in own} for own in (filters_in(stored["recipe"]), job.filters))
    for name in stored.get("set_filters", ()):
        if name not in job.set_filters and was.get(name) != now.get(name):
            theirs, ours = (f"filters.{name}={each.get(name, 'false')}" for each in (was, now))
            raise UsageError(
                f"{job.sink.store.root} was encoded with {theirs}, and this run has no --set for that filter.\n"
                f"To change the output, add --set {shlex.quote(ours)}\n"
                f"To go on as before, add --set {shlex.quote(theirs)}"
            )


def _as_toml(each: Filter) -> str:
    keys = {key: value for key, field in keys_of(each).items() if (value := getattr(each, key)) != field.default}
    return "{" + ", ".join(f"{key} = {show(value)}" for key, value in keys.items()) + "}"


def compare_as_encoded(
    planned: list[Shard], listing: Listing, receipts: Receipts, stored: Manifest | None
) -> Comparison:
    """`under_filters` turns its plan into the one to go on with."""
    made_with = {number: names[0].fingerprint.filters for number, names in receipts.by_number.items() if names}
    as_encoded = [shard.under_filters(made_with.get(shard.number, shard.fingerprint.filters)) for shard in planned]
    comparison = compare(as_encoded, listing, receipts)
    comparison.refiltered = {number for number, stamp in made_with.items() if stamp != filters_stamp(stored)}
    return comparison


def refuse_unreachable(job: Job, comparison: Comparison) -> None:
    lacking = {shard.number for shard in comparison.shards(Change.GONE, Change.OUT_OF_REACH)} & comparison.refiltered
    if lacking:
        raise UsageError(
            f"the filters of {job.sink.store.root} cannot change, because the input of its shards "
            f"{number_ranges(lacking)} is gone or out of reach.\n"
            "Restore it, keep the filters, or filter the stored samples with a job that has output.extends."
        )


def refuse_erasing(job: Job, input: Input, plan: list[Shard], receipts: Receipts, *, changes_filters: bool) -> None:
    """By the job's changed filters, or by what its base has dropped. Of a large output, a spread of shards is tried."""
    stale = [shard for shard in plan if receipts.has_samples(shard) and not receipts.current(shard)]
    if not stale or not job.fields:  # A selection holds nothing that could be lost.
        return
    output, total = Output(job.sink), sum(name.written for shard in plan for name in receipts.of(shard)[:1])

    def judge(shards: list[Shard], most: int, verdicts_on: Callable[[Shard, Receipt], _Removals]) -> None:
        def of_shard(shard: Shard) -> _Removals:
            with contextlib.suppress(ShardFailed, DamagedState):  # Such a shard tells nothing.
                if receipt := output.ledger.read(receipts.of(shard)[0].path, Receipt):
                    return verdicts_on(shard, receipt)
            return Counter()

        verdicts: _Removals = sum(in_parallel(of_shard, spread(shards, most), 8), Counter())
        seen, kept = verdicts.total(), verdicts.pop(None, 0)
        if seen == kept:
            return
        lost = round((1 - kept / seen) * sum(receipts.of(shard)[0].written for shard in shards))
        loss = f"{'about ' * (most < len(shards))}{lost:,} of the {total:,} samples of {output.root}"
        loss += f", mainly because of {verdicts.most_common(1)[0][0]}"
        if lost > total / 2 and not job.run.allow_erasing:
            raise UsageError(
                f"this run would erase {loss}.\nCorrect that, or make a selection with output.extends, which erases "
                "nothing. If it is meant, --set run.allow_erasing=true."
            )
        log.info("this run removes %s", loss)

    if base := input.base:
        rebased = [
            s for s in stale if s.number in base.done and s.fingerprint.base != receipts.of(s)[0].fingerprint.base
        ]
        judge(rebased, _MOST_TRIED, partial(_by_base, base, output))
    if changes_filters and job.filters:
        affordable = _TRIED_BYTES * len(stale) // (1 + sum(shard.size for shard in stale))
        most = min(max(affordable, _LEAST_TRIED), _MOST_TRIED)
        log.info("the filters have changed, and are tried on %s", count_text(min(most, len(stale)), "shard"))
        judge(stale, most, partial(_by_filters, job, input, output))


def _by_base(base: Chain, output: Output, shard: Shard, receipt: Receipt) -> _Removals:
    index, cause = output.index(shard, receipt, ()), f"a change to {base.root}"
    kept = {key for key, _ in base.samples(base.done[shard.number], ())}
    return Counter(
        None if key in kept else cause for key in (index.keys(np.arange(receipt["written"])) if index else ())
    )


def _by_filters(job: Job, input: Input, output: Output, shard: Shard, receipt: Receipt) -> _Removals:
    verdicts, decoding = _Removals(), job.source.decoding(job.run)
    left_out = output.left_out(receipt)
    for record in input.read(shard, job.run, Counter()):
        if not isinstance(record, Record):
            verdicts.clear()
        elif record.key not in left_out and not record.problem:
            verdicts[_rejecter(input.filters, record, Sample(record, decoding))] += 1
    return verdicts


def _rejecter(filters: Iterable[Filter], record: Record, sample: Sample) -> str | None:
    if record.filtered:
        return f"filters.{record.filtered}"
    for each in filters:
        try:
            if not each.keeps(each.value_in(sample)):
                return each.where
        except (BadSample, Filtered):
            return each.where
    return None


def _digest(filters: Iterable[Filter]) -> str:
    """Without the keys that are unset, so that a later release may add some."""
    keys = {key: value for each in filters for key, value in recipe_of(each, each.where).items() if value is not None}
    return digest(sorted(keys.items()), 4)
