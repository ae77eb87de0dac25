"""The command `launch`, and what the ranks that it starts do."""

import argparse
import signal

from shardencode.cli import running
from shardencode.cli.arguments import job_of, range_of
from shardencode.cli.process import guarded, leave
from shardencode.cluster import srun, submit, submitting
from shardencode.cluster.local import local_devices, run_ranks
from shardencode.cluster.roles import Role, alone, find_role
from shardencode.cluster.split import even_part
from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.job.building import build_job
from shardencode.job.file import JobFile
from shardencode.ledger.plan import Range, number_ranges
from shardencode.pipeline.progress import Display
from shardencode.planning.setup import Setup
from shardencode.wording import count_text


def launch(parsed: argparse.Namespace) -> int:
    job = job_of(parsed)
    if parsed.skip_upload:
        return running.dry_run(job, range_of(parsed), alone().place)
    if parsed.nodes is not None:
        return _on_slurm(job, parsed)
    for flag in ("partition", "account", "time", "gpus_per_node"):
        if getattr(parsed, flag) is not None:
            raise UsageError(f"--{flag.replace('_', '-')} is for Slurm. Give --nodes too, or leave it out.")
    devices = local_devices(job)
    asked = range_of(parsed, len(devices))
    if parsed.dry_run:
        print(f"On this machine: {', '.join(devices)}")
        return _print_split(job, asked, len(devices))
    if len(devices) == 1:
        return running.as_rank(job, asked, alone())
    return _print_done(run_ranks(job, asked, devices, _new_rank))


def _on_slurm(job: Job, parsed: argparse.Namespace) -> int:
    ranks = submit.rank_count(submit.sbatch_options(job))
    asked = range_of(parsed, ranks)
    if parsed.dry_run:
        print(submit.script(job))
        for name, value in submit.site_variables().items():
            print(f"sbatch also gets {name}={value}")
        return _print_split(job, asked, ranks)
    setup, job_id = submitting.submit_pending(job, asked, _new_rank)
    if job_id is None:
        return running.as_rank(job, asked, alone())
    print(f"Submitted batch job {job_id}: {count_text(len(setup.pending), 'shard')} on {count_text(ranks, 'rank')}")
    print(f"Logs: {submit.LOG_FOLDER}/{job_id}_*    Progress: shardencode status {job.sink.store.root}", flush=True)
    if not parsed.wait:
        return 0
    submitting.follow(setup, job_id)
    return _print_done(setup)


def _print_done(setup: Setup) -> int:
    print(f"All {count_text(len(setup.selected), 'shard')} done in {setup.job.sink.store.root}")
    running.print_summary(setup)
    return 0


def _print_split(job: Job, asked: Range, ranks: int) -> int:
    total, pending = submitting.foreseen(job, asked)
    print(f"{len(pending):,} of {count_text(total, 'shard')} pending, on {count_text(ranks, 'rank')}:")
    for rank in range(min(ranks, len(pending))):
        own = even_part(pending, rank, ranks)
        print(f"  rank {rank}: {count_text(len(own), 'shard')}: {number_ranges(own)}")
    if len(pending) < ranks:
        print(f"  ranks {number_ranges(range(len(pending), ranks))}: none")
    return 0


def _new_rank(file: JobFile, asked: Range, role: Role | None = None, display: Display | None = None) -> None:
    """What a process that `launch` has started runs. A Slurm task has no role yet."""
    if role is None:  # submitit's own handler needs sacct, and acts on rank 0 alone.
        signal.signal(signal.SIGUSR2, lambda *_: srun.requeue("signalled"))

    def task() -> int:
        return running.as_rank(build_job(file), asked, role or find_role(asked, needs_slurm=True), display)

    if code := guarded(task):
        leave(code)
