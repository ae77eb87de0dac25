"""Each score's histogram, with the samples at its ends and around its thresholds."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from shardencode.audit.report import charts
from shardencode.audit.report.samples import Card, SamplePlace, cards_at
from shardencode.audit.survey import Survey
from shardencode.errors import BadSample, Error
from shardencode.job.filters import Filter, filters_in
from shardencode.output import Chain
from shardencode.sinks.fields import is_output
from shardencode.wording import count_text, spread

_SHARDS, _SAMPLES = 40, 10_000  # The first of each shard, so that little of the input is read for their pictures.
_IN_A_ROW = 6
_SHARES = (0.9, 0.7, 0.5, 0.3, 0.1)


class Score(NamedTuple):
    """One section of the page."""

    field: str  # Its name.
    histogram: Markup | str  # Or why there is none.
    shares: str = ""  # Where some values of `top` would cut.
    rows: tuple[tuple[str, list[tuple[Card, str]]], ...] = ()  # Each has a title, and samples with their values.


def scores(survey: Survey) -> Iterator[Score]:
    """Of all samples that were scored, be they kept by later outputs or not."""
    levels = survey.chained()
    for at, level in enumerate(levels):
        later = [(each, other.chain.base) for other in levels[at + 1 :] for each in _filters_of(other)]
        forms = _forms(level.chain)
        for field in level.output.fields:
            judges = [(each, base) for each, base in later if base and base.fields.get(each.field) is level.output]
            judges = [(each, base) for each, base in judges if each.field == field.name]
            form = forms.get(field.name, {})
            is_score = is_output(field.value) and "float" in form.get("dtype", "") and form["shape"] in ([], [1])
            try:
                if (is_score or judges) and (values := _values(level.chain, field.name)):
                    cuts = {title: cut for each, base in judges for title, cut in _cuts(each, base)}
                    yield _score(level, field.name, values, cuts)
            except Error as error:
                yield Score(field.name, f"It could not be read: {error}")


def _filters_of(survey: Survey) -> list[Filter]:
    return [
        each for each in filters_in(survey.output.manifest["recipe"]) if (each.min, each.max, each.top) != (None,) * 3
    ]


def _forms(chain: Chain) -> dict[str, dict]:
    with contextlib.suppress(Error):  # A report is most wanted when something is damaged.
        for finished in chain.finished(allow_unfinished=True)[:1]:
            return chain.newest.receipt(finished.receipts[-1])["fields"]
    return {}


def _values(chain: Chain, field: str) -> dict[SamplePlace, float]:
    shards, values = spread(chain.finished(allow_unfinished=True), _SHARDS), {}
    each = _SAMPLES // max(len(shards), 1) if sum(finished.count for finished in shards) > _SAMPLES else _SAMPLES
    number = Filter(field=field).number
    for finished in shards:
        for key, row in chain.reader(finished, [field]).rows(range(min(each, finished.count))):
            value = row[field]
            with contextlib.suppress(BadSample):
                is_one = isinstance(value, np.ndarray) and value.size == 1
                values[finished.shard.number, key] = number(value.item() if is_one else value)
    return dict(sorted((item for item in values.items() if math.isfinite(item[1])), key=lambda item: item[1]))


def _cuts(each: Filter, base: Chain) -> Iterator[tuple[str, float]]:
    for key, bound in (("min", each.min), ("max", each.max)):
        if bound is not None:
            yield f"{each.where}.{key} = {bound:g}", bound
    if each.top and (values := list(_values(base, each.field).values())):
        yield f"{each.where}.top = {each.top:g}", _cut(values, each.top)


def _cut(rising: list[float], share: float) -> float:
    return rising[-max(round(share * len(rising)), 1)]


def _score(survey: Survey, field: str, values: dict[SamplePlace, float], cuts: dict[str, float]) -> Score:
    places, numbers, half = list(values), list(values.values()), _IN_A_ROW // 2
    count = min(_IN_A_ROW, -(-len(places) // 2))
    around = {f"Around {title}": cut for title, cut in cuts.items()}
    if not around and len(places) > 2 * _IN_A_ROW:
        around["Around the median"] = _cut(numbers, 0.5)
    rows = {"Lowest": places[:count]}
    for title, cut in around.items():
        at = int(np.searchsorted(numbers, cut))
        rows[title] = places[max(at - half, 0) : at + half]
    rows["Highest"] = places[-count:]
    cards = cards_at(survey, itertools.chain(*rows.values()))
    counts, edges = np.histogram(numbers, min(60, 4 * math.isqrt(len(numbers)) + 4))
    total = sum(name.written for _, name in survey.done)
    top = count_text(len(numbers), "sample") + (f" of {total:,}" if len(numbers) < total else "")
    return Score(
        field,
        charts.histogram(counts, edges[0], edges[-1], top, cuts),
        ", ".join(f"{share:.0%} have {_cut(numbers, share):.3g} or more" for share in _SHARES),
        tuple((title, [(cards[place], f"{values[place]:.3g}") for place in own]) for title, own in rows.items()),
    )
