"""The report's charts, as HTML and SVG without scripts."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from html import escape

_MOST_CELLS = 2400
_WORST_FIRST = ("failed", "stale", "missing", "pending", "done")


def shard_map(states: dict[int, str]) -> str:
    """A cell is a run of shards in its worst state, so that one failure among 75,000 still shows."""
    numbers = list(states)
    step = -(-len(numbers) // _MOST_CELLS) or 1
    cells = []
    for at in range(0, len(numbers), step):
        run = numbers[at : at + step]
        counts = Counter(states[number] for number in run)
        which = f"shards {run[0]} to {run[-1]}" if len(run) > 1 else f"shard {run[0]}"
        title = ", ".join(f"{count} {state}" for state, count in counts.items())
        cells.append(f'<i class="{min(counts, key=_WORST_FIRST.index)}" title="{which}: {title}"></i>')
    note = f"<small>A cell is {step} shards, in the colour of the worst. Point at one for its numbers.</small>"
    style = "map dense" if len(cells) > 200 else "map"
    return f'<div class="{style}">{"".join(cells)}</div>{note if step > 1 else ""}'


def bars(values: Mapping[str, float], label: Callable[[float], str]) -> str:
    top = max(values.values(), default=0) or 1
    rows = "".join(
        f'<span title="{escape(name)}">{escape(name)}</span>'
        f'<div><i style="width:{value / top:.1%}"></i></div><b>{label(value)}</b>'
        for name, value in list(values.items())[:20]
    )
    return f'<div class="bars">{rows}</div>' if rows else ""


def columns(values: Iterable[float], top: str, left: str, right: str, height: int = 110) -> str:
    heights = list(values)
    tallest = max(heights) or 1
    shapes = "".join(
        f'<rect x="{at}" width="0.85" y="{1 - value / tallest:.4f}" height="{value / tallest:.4f}"/>'
        for at, value in enumerate(heights)
    )
    return (
        f'<small>{escape(top)}</small><svg role="img" aria-label="{escape(top)}" height="{height}" '
        f'viewBox="0 0 {len(heights)} 1" preserveAspectRatio="none">{shapes}</svg>'
        f'<small class="axis"><span>{escape(left)}</span><span>{escape(right)}</span></small>'
    )
