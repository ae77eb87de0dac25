"""How the tasks of a Slurm step agree on their shards.

Rank 0 sets the job up and publishes one list. Ranks that listed for themselves would see different ones.
If it falls silent before that, the next rank stands in.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from shardencode.cluster import claims
from shardencode.cluster.sharing import work_of
from shardencode.cluster.split import even_part, working_order
from shardencode.errors import Error, UsageError
from shardencode.job import Job
from shardencode.ledger.heartbeats import heartbeats_of
from shardencode.ledger.plan import Range
from shardencode.ledger.records import Start
from shardencode.ledger.state import Ledger, setting_up_path, start_path
from shardencode.pipeline.runtime.queues import start
from shardencode.pipeline.work import Place, Work
from shardencode.planning.setup import Setup, join, set_up

log = logging.getLogger(__name__)

_SIGN_SECONDS = 3.0
SILENT_SECONDS = 15.0  # Before rank 1 stands in. Each later rank waits a third of that longer.


def take_part(job: Job, asked: Range, place: Place) -> Work | None:
    """None if this rank has no shard to start on."""
    ledger, setup = Ledger(job.sink.store), None
    published = _wait_for_list(ledger, place, job.run.start_seconds) if place.rank else None
    if published is None:
        setup, published = _lead(job, asked, place, ledger)
    if "error" in published:
        raise (UsageError if published["exit_code"] == 2 else Error)(f"rank 0 could not start: {published['error']}")
    numbers = published["pending"]
    own = even_part(numbers, place.rank, place.ranks)
    if not own and not setup:
        return None
    # A step that runs the command twice finds its own list, and all turns at its shards used up.
    is_shared = published.get("may_take_over", False) and not heartbeats_of(ledger, place.attempt, [place.rank])
    if setup and (unlisted := {shard.number for shard in setup.pending}.difference(numbers)):
        own, is_shared = [*own, *sorted(unlisted)], False
    wanted = numbers if is_shared else own
    return work_of(setup.with_shards(wanted) if setup else join(job, wanted), place, is_shared=is_shared)


def _lead(job: Job, asked: Range, place: Place, ledger: Ledger) -> tuple[Setup, Start]:
    path = start_path(place.attempt)
    try:
        with _signs_of_life(ledger, place):
            claims.refuse_overlap(ledger, asked, only_running=True)
            setup = set_up(job, asked)
            pending = working_order(setup.pending, place.ranks)
            claims.record_attempt(ledger, asked, len(pending), job.run.max_idle_requeues)
    except Exception as error:
        with contextlib.suppress(Error):
            ledger.write(path, Start(error=str(error), exit_code=getattr(error, "exit_code", 1)))
        raise
    ours = Start(pending=pending, ranks=place.ranks, may_take_over=setup.is_exclusive and place.ranks > 1)
    if not ledger.exists(path):
        ledger.write_new(path, ours)
    published = ledger.read(path, Start) or {}
    if "pending" not in published:  # An error from earlier in this step.
        ledger.write(path, published := ours)
    if pending and place.ranks > 1 and not setup.is_exclusive:
        log.info("%s has no conditional writes, so the ranks keep to the even split", ledger.store.root)
    return setup, published


@contextlib.contextmanager
def _signs_of_life(ledger: Ledger, place: Place) -> Iterator[None]:
    has_ended = threading.Event()

    def sign() -> None:
        while not has_ended.wait(_SIGN_SECONDS):
            with contextlib.suppress(Error):
                ledger.write(setting_up_path(place.attempt), {"rank": place.rank, "time": time.time()})

    start("preparing", sign)
    try:
        yield
    finally:
        has_ended.set()


def _wait_for_list(ledger: Ledger, place: Place, seconds: float) -> Start | None:
    """None if this rank is to make it."""
    path, began, pause = start_path(place.attempt), time.monotonic(), 0.1
    sign, heard = None, began
    while (published := ledger.read(path, Start)) is None:
        if (latest := ledger.raw(setting_up_path(place.attempt))) != sign:
            sign, heard = latest, time.monotonic()
        if time.monotonic() - heard > SILENT_SECONDS * (2 + place.rank) / 3:
            log.warning(
                "rank 0 has not published the pending shards and is silent, so this rank lists them. "
                "If rank 0 is alive, check that all nodes share the output"
            )
            return None
        if time.monotonic() - began > seconds:
            raise Error(
                f"rank 0 did not publish the pending shards at {ledger.url(path)} within run.start_seconds = "
                f"{seconds:g}.\nSee rank 0's log. All nodes must share the output, and `prepare` shortens the start."
            )
        time.sleep(pause := min(pause * 1.3, 3))
    return published
