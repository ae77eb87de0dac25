"""`python -m shardencode.cluster.srun ARGS` runs `srun ARGS` in a batch script, and requeues the job when it must.

Slurm requeues after a node failure by itself, but not at the time limit. The batch script does that, and not a
rank, because any rank may have finished by then. And srun fails if any rank did, although the others may have taken
over its shards, so one more task then looks at what is done.
"""

import itertools
import os
import re
import signal
import subprocess
import sys
import uuid

from shardencode.cluster import CONCLUDE_VARIABLE, STEP_VARIABLE


def requeue(why: str) -> None:
    print(f"{why}: requeuing job {_own_job()}", file=sys.stderr, flush=True)
    subprocess.run(["scontrol", "requeue", _own_job()], check=False)


def _own_job() -> str:
    """One element of an array has the array's own id, which to scontrol means every element."""
    job = os.environ["SLURM_JOB_ID"]
    return f"{job}_{os.environ['SLURM_ARRAY_TASK_ID']}" if os.environ.get("SLURM_ARRAY_JOB_ID") == job else job


def _is_being_preempted() -> bool:
    """In a grace time the ranks get SIGTERM early, and a job that then ends by itself may not be requeued."""
    shown = subprocess.run(["scontrol", "show", "job", _own_job()], capture_output=True, text=True, check=False).stdout
    return bool(re.search(r"\bPreemptTime=\d", shown)) and "JobState=RUNNING" in shown


def _starts_ranks(arguments: list[str]) -> bool:
    """Any other command, such as a script of the user's, must not be run a second time."""
    words = [os.path.basename(argument) for argument in arguments]
    is_run = ("shardencode", "run") in itertools.pairwise(words) and not re.search(
        r" --(skip.upload|rank)", " ".join(words)
    )
    return is_run or "submitit.core._submit" in words


def _exporting_ours(argument: str) -> str:
    if not argument.startswith("--export="):
        return argument
    listed = [name for name in argument.removeprefix("--export=").split(",") if name.upper() != "NONE"]
    return "--export=" + ",".join([*listed, STEP_VARIABLE, CONCLUDE_VARIABLE])


def main(arguments: list[str]) -> int:
    # One failed rank must not end the others, and some releases of srun do not inherit the CPU count.
    srun = ["srun", "--kill-on-bad-exit=0", "--wait=0"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        srun.append(f"--cpus-per-task={cpus}")
    signals: list[int] = []

    def on_signal(number: int, _: object) -> None:
        signals.append(number)
        if number != signal.SIGTERM:  # The ranks get their own, and need a moment to abort uploads.
            requeue("the time limit is near")

    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, on_signal)
    env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_PTY_")}
    if is_ours := _starts_ranks(arguments):
        srun.append("--export=ALL")  # Or it would pass on only what `sbatch --export` listed.
        arguments = list(map(_exporting_ours, arguments))
        env[STEP_VARIABLE] = uuid.uuid4().hex[:8]
    code = subprocess.run([*srun, *arguments], env=env, check=False).returncode
    if code and _is_being_preempted():
        requeue("preempted")
    elif code and is_ours and not signals:
        one_task = [*srun, "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", *arguments]
        if not subprocess.run(one_task, env=env | {CONCLUDE_VARIABLE: "1"}, check=False).returncode:
            return 0
    return 1 if code < 0 else code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
