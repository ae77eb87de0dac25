"""The faults that a user sees as a message, by how much they stop."""

import difflib
import importlib.util
from collections.abc import Iterable


class BadSample(Exception):
    """Raise this in `Encoder.prepare` to skip the sample for all encoders.

    The message is recorded with the key. Skips are counted by the part before its first colon.
    """


class Error(Exception):
    """A fault whose message names the thing, the cause and the way out. It stops the rank."""

    exit_code = 1


class UsageError(Error):
    """Wrong arguments, job file or recipe."""

    exit_code = 2


class ShardFailed(Error):
    """This shard cannot be finished now; the others can."""


class Interrupted(BaseException):
    """SIGTERM or Ctrl-C. Not an Exception, so that no library swallows it."""


def suggest(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The choices are: {', '.join(choices) or 'none'}."


def some(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def hub_status(error: BaseException | None) -> int | None:
    """The Hub client wraps a refused download in the error that it raises for no connection."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or hub_status(error.__cause__)


def need_extra(module: str, extra: str, user: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"{user} needs {module}, which is not installed.\n"
            f"Run `pip install '.[{extra}]'` in the shardencode checkout."
        )
