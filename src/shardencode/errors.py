"""The faults that a user sees as a message, by how much they stop."""

import importlib.util
import traceback

from shardencode.reasons import Reason
from shardencode.secrecy import without_credentials


class _LeftOut(Exception):
    """It is raised with a message, or with a `Reason`."""

    @property
    def reason(self) -> Reason:
        return self.args[0] if self.args and isinstance(self.args[0], Reason) else Reason(str(self))

    def __str__(self) -> str:
        return without_credentials(super().__str__())


class BadSample(_LeftOut):
    """Raise this in `Encoder.prepare` to skip the sample for all encoders.

    The message is recorded with the key. Skips are counted by the part before its first colon.
    """


class MissingField(BadSample):
    """The sample lacks a caption, or a field that the job names."""


class Filtered(_LeftOut):
    """Raise this in `Encoder.prepare` to leave the sample out on purpose. It is not bad, and fails no shard.

    The message is recorded with the key. Such samples are counted by the part before its first colon.
    """


class Unused(Filtered):
    """A decoder can make no sample of it, as of a video that is too short. Its `amounts` still go into the summary."""

    def __init__(self, reason: str, amounts: dict[str, float]) -> None:
        super().__init__(reason)
        self.amounts = amounts


class Error(Exception):
    """A fault whose message names the thing, the cause and the way out. It stops the rank."""

    exit_code = 1

    def __str__(self) -> str:
        return without_credentials(super().__str__())


class UsageError(Error):
    """Wrong arguments, job file or recipe."""

    exit_code = 2


class ShardFailed(Error):
    """This shard cannot be finished now; the others can."""


class Interrupted(BaseException):
    """SIGTERM or Ctrl-C. Not an Exception, so that no library swallows it."""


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


def encoder_bug(who: str, doing: str, error: BaseException, way_out: str) -> Error:
    """The one message that has a traceback, because the reader has code to look at."""
    stack = traceback.extract_tb(error.__traceback__)[1:]
    frames = "".join(traceback.format_list([frame for frame in stack if "/torch/" not in frame.filename][-6:]))
    return Error(
        f"{who} failed on {doing}: {type(error).__name__}: {error}\n{frames}{way_out}. Finished shards are kept."
    )
