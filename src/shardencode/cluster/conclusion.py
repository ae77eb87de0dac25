"""What came of an attempt, once all of its ranks have ended."""

import logging
from collections import defaultdict
from collections.abc import Collection

from shardencode.errors import Error
from shardencode.ledger.commit import record_failure
from shardencode.ledger.heartbeats import heartbeats_of
from shardencode.ledger.marks import finish_commits, read_marks
from shardencode.ledger.plan import read_plan
from shardencode.ledger.records import Start
from shardencode.ledger.state import Ledger, start_path
from shardencode.shard import Shard

log = logging.getLogger(__name__)


def undone(ledger: Ledger, numbers: Collection[int]) -> list[Shard]:
    receipts, wanted, plan = ledger.receipts(), set(numbers), read_plan(ledger, ledger.manifest())
    return [shard for shard in plan if shard.number in wanted and not receipts.current(shard)]


def conclude(ledger: Ledger, attempt: str, numbers: Collection[int], way_out: str) -> None:
    """Raise unless these shards are done. One that ended both ranks that tried it is recorded as failed."""
    finish_commits(ledger)
    left = undone(ledger, numbers)
    holders: dict[int, dict[int, int]] = defaultdict(dict)
    for mark in read_marks(ledger) if left else ():
        if mark.attempt == attempt:
            holders[mark.number][mark.turn] = mark.rank
    for shard in left:
        if len(ranks := holders[shard.number]) > 1:
            cause = (
                f"shard {shard.number} ({shard.name}) failed: rank {ranks[1]} and then rank {ranks[2]} ended while "
                "they had it.\nSee their logs for the cause. The next run tries it again."
            )
            log.error("%s", cause)
            record_failure(ledger, shard, cause)
    if left:
        raise Error(f"only {len(numbers) - len(left):,} of {len(numbers):,} shards are done. {way_out}")
    refuse_all_bad(ledger)


def conclude_step(ledger: Ledger, attempt: str) -> None:
    start = ledger.read(start_path(attempt), Start) or {}
    if "pending" not in start:
        raise Error("no rank could start. See the errors above.")
    ranks = range(min(start["ranks"], len(start["pending"])))  # The others had nothing to do.
    beats = heartbeats_of(ledger, attempt, ranks)
    for rank in ranks:
        beat = beats.get(rank)
        if beat is None:
            log.warning("rank %d began no shard", rank)
        elif beat["state"] != "done":
            log.warning("rank %d on %s %s", rank, beat["host"], "died" if beat["state"] == "running" else beat["state"])
    conclude(ledger, attempt, start["pending"], "See the errors above; running again resumes.")


def refuse_all_bad(ledger: Ledger) -> None:
    if ledger.receipts().all_bad():
        raise all_bad(ledger)


def all_bad(ledger: Ledger) -> Error:
    return Error(
        f"no sample was written, because all were bad. See `shardencode status {ledger.store.root} --skipped`."
    )
