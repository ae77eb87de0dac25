"""What the latest `dedup` found, with its groups side by side."""

import itertools
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from shardencode.audit.report import charts
from shardencode.audit.report.samples import Card, cards_at
from shardencode.audit.survey import Survey
from shardencode.ledger.duplicates import Duplicates
from shardencode.ledger.state import DUPLICATES

_TITLES = {
    "largest": "The largest groups",
    "over": "Just over the threshold, and so duplicates",
    "under": "Just under it, and so both kept",
}
_MOST_STREAMED = 4 << 30


class Groups(NamedTuple):
    """One section of the page."""

    found: Duplicates  # As it is stored.
    histogram: Markup  # Of each sample's cosine to its nearest.
    rows: dict[str, list[list[tuple[Card, str]]]]  # By title, groups of samples, each with a label.


def duplicates(survey: Survey) -> Groups | None:
    """Of the newest output of the chain that was searched."""
    for level in reversed(survey.chained()):
        if found := level.output.ledger.read_if_sound(DUPLICATES, Duplicates):
            return _groups(level, found)
    return None


def _groups(survey: Survey, found: Duplicates) -> Groups:
    # A picture in a tar is found by reading the tar, so only so many bytes of tars are read.
    source, threshold = survey.input.source, found["threshold"]
    sizes = {shard.number: 0 if source.sample_count(shard) else shard.size for shard in survey.plan}
    places: list[tuple[int, str]] = []
    for group in filter(None, itertools.chain(*itertools.zip_longest(*found["examples"].values()))):
        more = [*places, *((number, key) for number, key, _ in group)]
        if not places or sum(sizes.get(number, 0) for number in {number for number, _ in more}) <= _MOST_STREAMED:
            places = more
    cards = cards_at(survey, places)
    rows = {
        _TITLES[kind]: [
            [(cards[number, key], f"{cosine:.3f}" if at else "kept") for at, (number, key, cosine) in enumerate(group)]
            for group in groups
            if all((number, key) in cards for number, key, _ in group)
        ]
        for kind, groups in found["examples"].items()
    }
    top = "Each sample's cosine to the nearest one that is kept before it, on a logarithmic scale"
    chart = charts.histogram(np.log1p(found["histogram"]), 0, 1, top, {f"--threshold {threshold:g}": threshold})
    return Groups(found, chart, {title: groups for title, groups in rows.items() if groups})
