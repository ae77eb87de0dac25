"""Numbers, lists and other people's text, as a message shows them."""

import difflib
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def suggest(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The choices are: {', '.join(choices) or 'none'}."


def some(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def spread(items: Sequence[T], most: int) -> list[T]:
    """All of them, or that many at even steps."""
    return list(items) if len(items) <= most else [items[at * len(items) // most] for at in range(most)]


def printable(text: str) -> str:
    """One line that a terminal shows as it is."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def time_text(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:,}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def amounts_text(amounts: Mapping[str, float], scale: float = 1) -> str:
    return ", ".join(f"{amount * scale:,.1f} {words}" for words, amount in sorted(amounts.items()))


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ending_text(exit_code: int) -> str:
    """How a process ended, from the code that Python gives for it."""
    return f"exit code {exit_code}" if exit_code >= 0 else signal.Signals(-exit_code).name
