"""`python -m shardencode.cluster.srun ARGS` runs `srun ARGS` in a batch script, and requeues the job when it must.

Slurm requeues after a node failure by itself, but not at the time limit. The batch script does that, and not a
rank, because any rank may have finished by then.
"""

import os
import re
import signal
import subprocess
import sys


def requeue(why: str) -> None:
    print(f"{why}: requeuing job {os.environ['SLURM_JOB_ID']}", file=sys.stderr, flush=True)
    subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)


def _is_being_preempted() -> bool:
    """In a grace time the ranks get SIGTERM early, and a job that then ends by itself may not be requeued."""
    command = ["scontrol", "show", "job", os.environ["SLURM_JOB_ID"]]
    shown = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return bool(re.search(r"\bPreemptTime=\d", shown)) and "JobState=RUNNING" in shown


def main(arguments: list[str]) -> int:
    # One failed rank must not end the others, and some releases of srun do not inherit the CPU count.
    options = ["--kill-on-bad-exit=0", "--wait=0"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: requeue("the time limit is near"))
    signal.signal(signal.SIGTERM, lambda *_: None)  # The ranks get their own, and need a moment to abort uploads.
    code = subprocess.run(["srun", *options, *arguments], check=False).returncode
    if code and _is_being_preempted():
        requeue("preempted")
    return 1 if code < 0 else code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
