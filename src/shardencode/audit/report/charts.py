"""The report's charts, as HTML and SVG without scripts. `templates/charts.html` has their markup."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

# Every value is escaped, so a caption or a file's name stays text.
TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
TEMPLATES.filters["number"] = "{:,}".format

_MOST_CELLS = 2400
_WORST_FIRST = ("failed", "stale", "missing", "pending", "done")


def shard_map(states: dict[int, str]) -> Markup:
    """A cell is a run of shards in its worst state, so that one failure among 75,000 still shows."""
    numbers = list(states)
    step = -(-len(numbers) // _MOST_CELLS) or 1
    cells = []
    for at in range(0, len(numbers), step):
        run = numbers[at : at + step]
        counts = Counter(states[number] for number in run)
        which = f"shards {run[0]} to {run[-1]}" if len(run) > 1 else f"shard {run[0]}"
        title = ", ".join(f"{count} {state}" for state, count in counts.items())
        cells.append({"state": min(counts, key=_WORST_FIRST.index), "title": f"{which}: {title}"})
    return _draw("shard_map", cells, step)


def bars(
    values: Mapping[str, float], label: Callable[[float], str], top: float | None = None, most: int = 20
) -> Markup:
    top = top or max(values.values(), default=0) or 1
    rows = [(name, value / top, label(value)) for name, value in list(values.items())[:most]]
    return _draw("bars", rows) if rows else Markup()


def columns(values: Iterable[float], top: str, left: str, right: str, height: int = 110) -> Markup:
    heights = list(values)
    tallest = max(heights) or 1
    return _draw("columns", [value / tallest for value in heights], top, left, right, height)


def histogram(counts: Iterable[float], low: float, high: float, top: str, marks: Mapping[str, float]) -> Markup:
    """Each mark is a line at a value, with its name."""
    places = {name: min(max((value - low) / (high - low), 0), 1) for name, value in marks.items()}
    return _draw("marked", columns(counts, top, f"{low:.3g}", f"{high:.3g}", 90), places)


def _draw(macro: str, *arguments: Any) -> Markup:
    return Markup(getattr(TEMPLATES.get_template("charts.html").module, macro)(*arguments))
