"""What `launch` does around a Slurm job: the checks before it, and waiting for its end."""

import logging
import shutil
import time
from collections.abc import Callable

from shardencode.cluster import claims, submit
from shardencode.cluster.conclusion import conclude, undone
from shardencode.errors import Error, Interrupted, UsageError
from shardencode.job import Job
from shardencode.ledger.plan import Range, read_plan
from shardencode.ledger.state import Ledger
from shardencode.planning.changes import compare
from shardencode.planning.input import Input
from shardencode.planning.open_keys import with_keys_settled
from shardencode.planning.refiltering import with_filters_of
from shardencode.planning.selection import select
from shardencode.planning.setup import Setup, set_up

log = logging.getLogger(__name__)


def submit_pending(job: Job, asked: Range, task: Callable[..., None]) -> tuple[Setup, str | None]:
    """The id of the Slurm job, whose tasks call `task(job file, asked)`. There is none if nothing is pending."""
    if not shutil.which("sbatch"):
        raise UsageError("--nodes needs Slurm, and there is no sbatch here. Leave it out to use this machine's GPUs.")
    if "dependency" not in submit.sbatch_options(job):
        claims.refuse_overlap(Ledger(job.sink.store), asked)
    setup = set_up(job, asked)
    if not setup.pending:
        return setup, None
    job_id = submit.submit(job, task, job.file, asked)
    claims.claim(setup.ledger, job_id, asked)
    return setup, job_id


def follow(setup: Setup, job_id: str) -> None:
    """Wait for the job, and raise unless all its shards are done."""
    numbers, shown = [shard.number for shard in setup.selected], time.monotonic()

    def show(state: str) -> None:
        nonlocal shown
        if time.monotonic() - shown > setup.job.run.log_seconds:
            shown, done = time.monotonic(), len(numbers) - len(undone(setup.ledger, numbers))
            log.info("job %s is %s: %s of %s shards done", job_id, state.lower(), done, len(numbers))

    try:
        submit.wait_for(job_id, show)
    except Interrupted:
        raise Error(f"no longer waiting. Job {job_id} goes on; `scancel {job_id}` ends it.") from None
    where = f"`shardencode status {setup.ledger.store.root}` and {submit.LOG_FOLDER}/{job_id}_*"
    conclude(setup.ledger, "", numbers, f"See {where}; launching again resumes.")  # The job has looked into its ranks.


def foreseen(job: Job, asked: Range) -> tuple[int, list[int]]:
    """How many shards a launch would cover, and the numbers of those that are pending. It writes nothing."""
    ledger = Ledger(job.sink.store)
    try:
        receipts, stored = ledger.receipts(), ledger.manifest()
        planned, job = read_plan(ledger, stored and with_filters_of(job, stored)), with_keys_settled(job, None)
        comparison = compare(planned, Input.of(job).plan(planned, ledger.store.root), receipts)
        resized = {number: shard for number, shard in comparison.touched.items() if comparison.is_resized(shard)}
        plan = [resized.get(shard.number, shard) for shard in comparison.plan]
        selected = select(plan, asked, job.source, receipts)
    except Error as error:
        if isinstance(error, UsageError) or not job.source.named_count():
            raise
        log.warning("%s\nThe split below takes the shards to be numbered from 0, and all to be pending.", error)
        pending = [number for number in range(job.source.named_count()) if number in asked]
        return len(pending), pending
    return len(selected), [shard.number for shard in selected if not receipts.current(shard)]
