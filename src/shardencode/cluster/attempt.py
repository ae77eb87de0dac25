"""How the tasks of a Slurm step agree on their shards.

Rank 0 prepares and publishes one list. Ranks that each listed for themselves would see different lists, and leave gaps.
"""

import contextlib
import time
from dataclasses import replace

from shardencode.cluster import claims
from shardencode.cluster.ranks import even_part
from shardencode.errors import Error, UsageError
from shardencode.job import Job
from shardencode.ledger.plan import Range
from shardencode.ledger.state import Ledger, State
from shardencode.pipeline.rank import Place
from shardencode.preparation import Prepared, join, prepare


def take_part(job: Job, asked: Range, place: Place) -> Prepared | None:
    """The job with this rank's shards selected, or None if it has none."""
    ledger, path = Ledger(job.sink.store), f"attempts/{place.attempt}"
    if place.rank == 0:
        return _lead(job, asked, place, ledger, path)
    published = _wait_for(ledger, path, job.run.start_seconds)
    if "error" in published:
        raise (UsageError if published["exit_code"] == 2 else Error)(f"rank 0 could not start: {published['error']}")
    numbers = even_part(published["pending"], place.rank, place.ranks)
    return join(job, numbers) if numbers else None


def _lead(job: Job, asked: Range, place: Place, ledger: Ledger, path: str) -> Prepared:
    try:
        claims.refuse_overlap(ledger, asked, only_running=True)
        prepared = prepare(job, asked)
        pending = [shard.number for shard in prepared.pending]
        claims.record_attempt(ledger, asked, len(pending), job.run.max_idle_requeues)
    except Exception as error:
        with contextlib.suppress(Error):
            ledger.write(path, {"error": str(error), "exit_code": getattr(error, "exit_code", 1)})
        raise
    # A step that runs the command twice finds its own list, which the other ranks may have read already.
    listed = (ledger.read(path) or {}).get("pending")
    if listed is None:
        ledger.write(path, {"pending": (listed := pending)})
    own = {*even_part(listed, 0, place.ranks), *set(pending).difference(listed)}
    return replace(prepared, selected=[shard for shard in prepared.selected if shard.number in own])


def _wait_for(ledger: Ledger, path: str, seconds: float) -> State:
    deadline, pause = time.monotonic() + seconds, 0.1
    while (published := ledger.read(path)) is None:
        if time.monotonic() > deadline:
            raise Error(
                f"rank 0 did not publish the pending shards at {ledger.url(path)} within run.start_seconds = "
                f"{seconds:g}.\nSee rank 0's log. All nodes must share the output, and `prepare` shortens the start."
            )
        time.sleep(pause := min(pause * 1.3, 5))
    return published
