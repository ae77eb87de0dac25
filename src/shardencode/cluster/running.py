"""The one way to run a rank, whatever has started it."""

import logging
from collections.abc import Callable

from shardencode.cluster.attempt import take_part
from shardencode.cluster.conclusion import all_bad, conclude_step, refuse_all_bad
from shardencode.cluster.roles import Role
from shardencode.errors import Error
from shardencode.job import Job
from shardencode.ledger.plan import Range
from shardencode.ledger.state import Ledger, start_path
from shardencode.pipeline.outcome import Outcome
from shardencode.pipeline.progress import Display
from shardencode.pipeline.rank import run_rank
from shardencode.pipeline.work import Work
from shardencode.wording import count_text

log = logging.getLogger(__name__)

Summary = Callable[[Work, Outcome | None], None]  # There is no outcome if nothing was pending.


def run(job: Job, asked: Range, role: Role, summarise: Summary, display: Display | None = None) -> None:
    """Raise unless all of this rank's shards are done."""
    ledger = Ledger(job.sink.store)
    if role.concludes:
        own = role if ledger.exists(start_path(role.place.attempt)) else role.within_element or role
        conclude_step(ledger, own.place.attempt)
        log.info("all shards of this job are done in %s", ledger.store.root)
        return
    work = take_part(job, asked, role)
    if work is None:
        log.info("no shard is left for this rank")
        return
    # No other element of an array need ever come for its part.
    has_work = work.shards or (role.within_element and work.setup.pending)
    outcome = run_rank(work, display) if has_work else None
    summarise(work, outcome)
    if outcome and outcome.failed:
        raise Error(f"{count_text(len(outcome.failed), 'shard')} failed. Correct the causes above, and run again.")
    if not outcome or (outcome.skipped and not (outcome.written or outcome.filtered)):
        refuse_all_bad(ledger)
        if outcome and role.place.ranks == 1 and not work.done_before:
            raise all_bad(ledger)
