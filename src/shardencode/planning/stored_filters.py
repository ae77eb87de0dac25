"""The filters of an extension that judge by what its chain stores. They need no input.

`top` is settled in the plan: each shard gets a quota, which is how many of its best samples are among the best of all.
So a rank looks at its own shard alone, and a base that grows makes stale just the shards whose quota changes.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardencode.errors import BadSample, UsageError
from shardencode.job.filters import Filter
from shardencode.media.fields import ABSENT, Decoding
from shardencode.media.reads import MEASURES
from shardencode.output import Chain, Finished
from shardencode.sample import Record, Sample
from shardencode.shard import Shard, digest
from shardencode.sinks.fields import Field
from shardencode.storage import in_parallel
from shardencode.wording import count_text, some, spread, suggest

log = logging.getLogger(__name__)

Verdicts = list[tuple[str, str | None]]  # Each sample's key, and the first filter that rejects it.

_INPUTS_NAMES = {"input.meta": ("json", "meta"), "input.text": ("txt",)}
_SHARDS_SEARCHED = 8


class StoredFilters:
    """Those of a job's filters. `others` are left for the input's samples."""

    def __init__(
        self, base: Chain, filters: Sequence[Filter], decoding: Decoding, *, is_selection: bool, has_join: bool
    ) -> None:
        self._base, self._decoding = base, decoding
        fields = base.definitions
        self._holders: dict[Filter, str] = {}
        for each in filters:
            field = _holder(each, fields)
            # A field that the input has too is read there by a job that needs the input or a table anyway.
            needs_no_other = is_selection and not (has_join and each.field in fields)
            if field and (each.top or needs_no_other or not _is_copy(field)):
                self._holders[each] = field.name
            elif each.top:
                raise UsageError(
                    f"{each.where}.top needs a stored field, and {base.root} has no {each.field}. "
                    + suggest(each.field, fields)
                )
        self.filters = list(self._holders)
        self.others = tuple(each for each in filters if each not in self._holders)
        self._tops = [each for each in self.filters if each.top]

    def check(self) -> None:
        """A name that no sample has inside its JSON is usually a typing error."""
        looked_at = spread(self._base.finished(allow_unfinished=True), _SHARDS_SEARCHED)
        for each, holder in self._holders.items() if looked_at else ():
            values = (value for finished in looked_at for _, value in self._values(each, finished))
            if each.field != holder and all(value is ABSENT for value in values):
                key, row = next(self._base.samples(looked_at[0], [holder]))
                names = list(Sample(Record(key, row), self._decoding).shared.names())
                raise UsageError(
                    f"{each.where}.field names {each.field}, which {self._base.root} does not store: it has "
                    f"{some(names, 40)}.\nCorrect it or, for the input's field, write input.{each.field}."
                )

    def with_quotas(self, shards: list[Shard], planned: list[Shard]) -> list[Shard]:
        if not self._tops:
            return shards
        self._base.require_finished(f"{self._tops[0].where}.top is a share of all of it, so finish its job first.")
        total = sum(finished.count for finished in self._base.done.values())
        wanted = [min(max(round((each.top or 0) * total), 1), total) for each in self._tops]
        subject = digest([each.field for each in self._tops], 2)
        quotas = {shard.number: shard.fingerprint.quota for shard in planned}
        is_known = (
            {s.number: s.fingerprint.base for s in planned} == {n: self._base.stamp(n) for n in self._base.done}
            and all(quota.startswith(subject) for quota in quotas.values())
            and [sum(each) for each in zip(*map(_counts, quotas.values()), strict=True)] == wanted
        )
        if not is_known:
            by_shard = zip(self._base.done, *map(self._shared_out, self._tops, wanted), strict=True)
            quotas = {number: "x".join([subject, *map(str, counts)]) for number, *counts in by_shard}
        return [shard.stamped(quota=quotas[shard.number]) for shard in shards]

    def verdicts(self, shard: Shard) -> Verdicts:
        finished = self._base.done[shard.number]
        keys = [key for key, _ in self._base.samples(finished, ())]
        rejected: list[str | None] = [None] * len(keys)
        quotas = dict(zip(self._tops, _counts(shard.fingerprint.quota), strict=False))
        for each in reversed(self.filters):
            values = list(self._values(each, finished))
            is_kept = np.array([self._judged(each.keeps, *pair) for pair in values], bool)
            if each in quotas:
                numbers = np.array([self._judged(each.number, *pair) for pair in values], float)
                beyond = np.argsort(-numbers, kind="stable")[quotas[each] :]
                is_kept[beyond] &= np.isnan(numbers[beyond])
            for row in np.flatnonzero(~is_kept).tolist():
                rejected[row] = each.name
        return list(zip(keys, rejected, strict=True))

    def numbers(self, each: Filter, finished: Finished) -> np.ndarray:
        """NaN where a sample has no value."""
        return np.array([self._judged(each.number, *pair) for pair in self._values(each, finished)], float)

    def _shared_out(self, each: Filter, wanted: int) -> list[int]:
        """Of samples that are tied at the cut, each shard keeps the same share."""
        log.info("reading %s of %s", each.field, count_text(len(self._base.done), "shard"))
        by_shard = list(in_parallel(partial(self.numbers, each), self._base.done.values()))
        numbers = np.concatenate(by_shard)
        if not (wanted := min(wanted, int((~np.isnan(numbers)).sum()))):
            return [0] * len(by_shard)
        np.negative(numbers, out=numbers).partition(wanted - 1)  # NaN goes last.
        cut = -numbers[wanted - 1]
        above = np.array([(own > cut).sum() for own in by_shard])
        tied = np.cumsum([(own == cut).sum() for own in by_shard])
        log.info("%s keeps %s, with %s of %g or more", each.where, count_text(wanted, "sample"), each.field, cut)
        return list(above + np.diff(tied * (wanted - above.sum()) // tied[-1], prepend=0))

    def _values(self, each: Filter, finished: Finished) -> Iterator[tuple[str, Any]]:
        holder = self._holders[each]
        for key, row in self._base.samples(finished, [holder]):
            value = row[holder]
            if isinstance(value, np.ndarray):
                value = row[holder] = value.item() if value.size == 1 else value.tolist()
            if holder != each.field or isinstance(value, bytes):
                value = self._judged(each.value_in, key, Sample(Record(key, row), self._decoding))
            yield key, value

    def _judged(self, judge: Any, key: str, value: Any) -> Any:
        try:
            return judge(value)
        except BadSample as bad:
            raise UsageError(f"in {key} of {self._base.root}, {bad}.\nFilter by another field.") from None


def _holder(each: Filter, fields: dict[str, Field]) -> Field | None:
    """The stored field that is, or holds, what the filter names."""
    name = "" if each.field in ("key", *MEASURES) else each.field
    while name and name not in fields:
        name = name.rpartition(".")[0]
    return fields.get(name)


def _is_copy(field: Field) -> bool:
    """Of the input's field of the same name."""
    return field.value == f"input.{field.name}" or field.name in _INPUTS_NAMES.get(field.value, ())


def _counts(quota: str) -> list[int]:
    return list(map(int, quota.split("x")[1:]))
