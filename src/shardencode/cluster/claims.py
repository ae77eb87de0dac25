"""Which Slurm jobs work on an output. A claim is no lock: it counts only while Slurm lists its job."""

import os
import shutil
import subprocess
from collections.abc import Collection

from shardencode.cluster.roles import restart_count
from shardencode.errors import Error, UsageError
from shardencode.ledger.plan import Range
from shardencode.ledger.records import Claim
from shardencode.ledger.state import Ledger, claim_path

_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", "BOOT_FAIL"}


def job_states(job_ids: Collection[str], but_array: str | None = None) -> dict[str, str] | None:
    """Those that are queued or running, or None if Slurm cannot tell. Many clusters have no sacct."""
    if not shutil.which("squeue"):
        return None
    command = ["squeue", "--noheader", "--array", "--format=%A %F %T", f"--jobs={','.join(job_ids)}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    except subprocess.TimeoutExpired:
        return None
    if result.returncode:
        return {} if "Invalid job id" in result.stderr else None
    rows = (line.split()[:3] for line in result.stdout.splitlines() if " " in line)
    return {job_id: state for job_id, array, state in rows if state not in _ENDED and array != but_array}


def claim(ledger: Ledger, job_id: str, asked: Range) -> None:
    if not ledger.exists(_path(job_id, asked)):
        ledger.write_new(_path(job_id, asked), Claim(pending=[]))


def refuse_overlap(ledger: Ledger, asked: Range, *, only_running: bool = False, shares: bool = False) -> None:
    """With `shares`, the other elements of this job's array are its partners."""
    partners = os.environ.get("SLURM_ARRAY_JOB_ID") if shares else None
    others: dict[str, Range] = {}
    for name in ledger.claims():
        job_id, start, end = name.split(".")
        covered = Range(*(int(number) if number.isdigit() else None for number in (start, end)))
        if job_id != os.environ.get("SLURM_JOB_ID") and covered.overlaps(asked):
            others[job_id] = covered
    for job_id, state in ((others and job_states(others, partners)) or {}).items():
        if job_id in others and (state == "RUNNING" or not only_running):
            raise UsageError(
                f"Slurm job {job_id} is {state.lower()}, and covers {others[job_id]} of {ledger.store.root}.\n"
                f"Wait for it, or end it with `scancel {job_id}`."
            )


def record_attempt(ledger: Ledger, asked: Range, pending: int, max_idle: int) -> None:
    """Claim the range for this job, and end a job that is requeued again and again without finishing a shard."""
    path = _path(os.environ.get("SLURM_JOB_ID", "0"), asked)
    before = (ledger.read_if_sound(path, Claim) or Claim(pending=[]))["pending"]
    history = [entry for entry in before if entry[0] < restart_count()] + [[restart_count(), pending]]
    ledger.write(path, {"pending": history[-max_idle - 1 :]})
    if pending and len(history) > max_idle and history[-max_idle - 1][1] <= pending:
        raise Error(
            f"this job was requeued {max_idle} times without finishing a shard, so it stops.\n"
            "Give it a longer --time, or raise run.max_idle_requeues."
        )


def _path(job_id: str, asked: Range) -> str:
    return claim_path(f"{job_id}.{asked.start or 0}.{'end' if asked.end is None else asked.end}")
