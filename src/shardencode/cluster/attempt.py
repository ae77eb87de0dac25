"""How the ranks of one attempt agree on their shards.

One of them sets the job up and publishes a list. Ranks that listed for themselves would see different ones.
If it falls silent before that, the next rank stands in.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from shardencode.cluster import claims
from shardencode.cluster.roles import Role
from shardencode.cluster.sharing import SharedWork
from shardencode.cluster.split import Split, even_part, working_order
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


def take_part(job: Job, asked: Range, role: Role) -> Work | None:
    """None if the other ranks of its attempt have all the shards."""
    ledger = Ledger(job.sink.store)
    if not role.shares:
        return Work(setup := _set_up_part(job, asked, role), setup.pending, role.place)
    if role.within_element and (_has_run(ledger, role.place) or not ledger.is_exclusive()):
        role = role.within_element
    place, led = role.place, None
    published = None if role.leads else _wait_for_list(ledger, role, job.run.start_seconds)
    if published is None:
        led, published = lead(job, asked, role)
    if "error" in published:
        raise (UsageError if published["exit_code"] == 2 else Error)(f"rank 0 could not start: {published['error']}")
    numbers = published["pending"]
    own = even_part(numbers, place.rank, place.ranks)
    if not own and not led and not (role.within_element and numbers):
        return None
    unlisted = sorted({shard.number for shard in led.pending}.difference(numbers)) if led else []
    if unlisted and role.within_element:  # The input has grown since the first element listed it.
        return take_part(job, asked, role.within_element)
    is_shared = published.get("may_take_over", False) and not unlisted and not _has_run(ledger, place)
    wanted = numbers if is_shared else [*own, *unlisted]
    setup = led.with_shards(wanted) if led else join(job, wanted)
    if is_shared:
        return SharedWork(setup, place, Split(setup.selected, place.ranks))
    return Work(setup, setup.pending, place)


def _has_run(ledger: Ledger, place: Place) -> bool:
    """A script that runs the command twice finds its own list, and all turns at its shards used up."""
    return bool(heartbeats_of(ledger, place.attempt, [place.rank]))


def _set_up_part(job: Job, asked: Range, role: Role) -> Setup:
    is_whole = role.part == (0, 1)
    if is_whole:
        claims.refuse_overlap(Ledger(job.sink.store), asked, only_running=True, shares=bool(role.within_element))
    setup = set_up(job, asked, may_grow=is_whole, is_rank=True)
    return replace(setup, selected=even_part(setup.selected, *role.part))


def lead(job: Job, asked: Range, role: Role) -> tuple[Setup, Start]:
    """Set the job up, and publish its pending shards unless another rank has."""
    ledger, place = Ledger(job.sink.store), role.place
    path = start_path(place.attempt)
    try:
        with _signs_of_life(ledger, place):
            setup = _set_up_part(job, asked, role)
            pending = working_order(setup.pending, place.ranks)
            if role.is_slurm_task:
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


def _wait_for_list(ledger: Ledger, role: Role, seconds: float) -> Start | None:
    """None if this rank is to make it."""
    place, behind = role.place, (role.within_element or role).place.rank
    path, began, pause = start_path(place.attempt), time.monotonic(), 0.1
    sign, heard = None, began
    while (published := ledger.read(path, Start)) is None:
        if (latest := ledger.raw(setting_up_path(place.attempt))) != sign:
            sign, heard = latest, time.monotonic()
        if time.monotonic() - heard > SILENT_SECONDS * (2 + behind) / 3:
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
