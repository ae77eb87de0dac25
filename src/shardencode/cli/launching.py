"""The command `launch`, and what the ranks that it starts do."""

import argparse
import logging
import shutil
import signal
import time

from shardencode.cli import running
from shardencode.cli.arguments import job_of, range_of
from shardencode.cli.process import guarded, label_lines, leave
from shardencode.cluster import claims, srun, submit
from shardencode.cluster.conclusion import conclude, undone
from shardencode.cluster.local import local_devices, run_ranks
from shardencode.cluster.ranks import new_attempt, slurm_place
from shardencode.cluster.sharing import work_of
from shardencode.cluster.split import even_part
from shardencode.errors import Error, Interrupted, UsageError
from shardencode.job import Job
from shardencode.job.building import build_job
from shardencode.job.file import JobFile
from shardencode.ledger.plan import Range, number_ranges, read_plan
from shardencode.ledger.state import Ledger
from shardencode.pipeline.progress import Display
from shardencode.pipeline.work import Place
from shardencode.planning.changes import compare
from shardencode.planning.input import Input
from shardencode.planning.selection import select
from shardencode.planning.setup import Setup, join, set_up
from shardencode.wording import count_text

log = logging.getLogger(__name__)


def launch(parsed: argparse.Namespace) -> int:
    job = job_of(parsed)
    if parsed.skip_upload:
        return running.dry_run(job, range_of(parsed))
    if parsed.nodes is not None:
        return _on_slurm(job, parsed)
    for flag in ("partition", "account", "time", "gpus_per_node"):
        if getattr(parsed, flag) is not None:
            raise UsageError(f"--{flag.replace('_', '-')} is for Slurm. Give --nodes too, or leave it out.")
    devices = local_devices(job.run.device) if job.needs_gpu or "," in job.run.device else ["cpu"]
    asked = range_of(parsed, len(devices))
    if parsed.dry_run:
        print(f"On this machine: {', '.join(devices)}")
        return _print_split(job, asked, len(devices))
    if len(devices) == 1:
        return running.run_alone(job, asked)
    claims.refuse_overlap(Ledger(job.sink.store), asked)
    setup = set_up(job, asked)
    run_ranks(setup, attempt := new_attempt(), devices, _local_rank)
    return _conclude(setup, attempt, "See the errors above")


def _on_slurm(job: Job, parsed: argparse.Namespace) -> int:
    options = submit.sbatch_options(job)
    ranks, ledger = submit.rank_count(options), Ledger(job.sink.store)
    asked = range_of(parsed, ranks)
    if parsed.dry_run:
        print(submit.script(options))
        return _print_split(job, asked, ranks)
    if not shutil.which("sbatch"):
        raise UsageError("--nodes needs Slurm, and there is no sbatch here. Leave it out to use this machine's GPUs.")
    if "dependency" not in options:
        claims.refuse_overlap(ledger, asked)
    setup = set_up(job, asked)
    if not setup.pending:
        return running.encode(work_of(setup, running.alone()))
    job_id = submit.submit(options, _slurm_rank, job.file, asked)
    claims.claim(ledger, job_id, asked)
    print(f"Submitted batch job {job_id}: {count_text(len(setup.pending), 'shard')} on {count_text(ranks, 'rank')}")
    print(f"Logs: {submit.LOG_FOLDER}/{job_id}_*    Progress: shardencode status {ledger.store.root}", flush=True)
    if not parsed.wait:
        return 0
    shown = time.monotonic()

    def show(state: str) -> None:
        nonlocal shown
        if time.monotonic() - shown > job.run.log_seconds:
            shown = time.monotonic()
            left = undone(ledger, numbers := [shard.number for shard in setup.selected])
            log.info(
                "job %s is %s: %s of %s shards done", job_id, state.lower(), len(numbers) - len(left), len(numbers)
            )

    try:
        submit.wait_for(job_id, show)
    except Interrupted:
        raise Error(f"no longer waiting. Job {job_id} goes on; `scancel {job_id}` ends it.") from None
    return _conclude(setup, "", f"See `shardencode status {ledger.store.root}` and {submit.LOG_FOLDER}/{job_id}_*")


def _conclude(setup: Setup, attempt: str, way_out: str) -> int:
    """`attempt` is empty for a Slurm job, which has looked into its own ranks."""
    numbers = [shard.number for shard in setup.selected]
    conclude(setup.ledger, attempt, numbers, f"{way_out}; launching again resumes.")
    print(f"All {count_text(len(numbers), 'shard')} done in {setup.job.sink.store.root}")
    return 0


def _print_split(job: Job, asked: Range, ranks: int) -> int:
    ledger = Ledger(job.sink.store)
    try:
        receipts = ledger.receipts()
        plan = compare(read_plan(ledger), Input.of(job), receipts, ledger.store.root).plan
        selected = select(plan, asked, job.source, receipts)
        total, pending = len(selected), [shard.number for shard in selected if not receipts.current(shard)]
    except Error as error:
        if isinstance(error, UsageError) or not job.source.named_count():
            raise
        log.warning("%s\nThe split below takes the shards to be numbered from 0, and all to be pending.", error)
        pending = [number for number in range(job.source.named_count()) if number in asked]
        total = len(pending)
    print(f"{len(pending):,} of {count_text(total, 'shard')} pending, on {count_text(ranks, 'rank')}:")
    for rank in range(min(ranks, len(pending))):
        own = even_part(pending, rank, ranks)
        print(f"  rank {rank}: {count_text(len(own), 'shard')}: {number_ranges(own)}")
    if len(pending) < ranks:
        print(f"  ranks {number_ranges(range(len(pending), ranks))}: none")
    return 0


def _slurm_rank(file: JobFile, asked: Range) -> None:
    def task() -> int:
        place = slurm_place(asked, required=True)
        assert place
        return running.run_task(build_job(file), asked, place)

    # submitit's own handler needs sacct, and acts on rank 0 alone.
    signal.signal(signal.SIGUSR2, lambda *_: srun.requeue("signalled"))
    if code := guarded(task):
        leave(code)


def _local_rank(file: JobFile, numbers: list[int], is_shared: bool, place: Place, display: Display) -> None:
    def task() -> int:
        label_lines(place.rank)
        return running.encode(work_of(join(build_job(file), numbers), place, is_shared=is_shared), display)

    leave(guarded(task))
