"""Why a sample is not stored."""

from typing import Literal, NamedTuple


class Obstacle(NamedTuple):
    """A cause that lies outside the data. Once it is gone, the same sample can be encoded."""

    kind: Literal["limit", "module", "crash"]
    name: str = ""  # Of a limit, its key in [run]. Of a module that is not installed, what `import` takes.


class Reason(NamedTuple):
    """What `BadSample` and `Filtered` carry. Code decides by `obstacle` or the exception's class, never by `text`."""

    text: str  # For people. Samples are counted by the part before its colon.
    obstacle: Obstacle | None = None  # None if the fault is in the data.

    def __str__(self) -> str:
        return self.text


def over_limit(key: str, text: str) -> Reason:
    """`text` ends where the limit's name follows, as in "caption too long: it is over"."""
    return Reason(f"{text} run.{key}", Obstacle("limit", key))
