"""Which rank this process is."""

import contextlib
import os
import re
import time
import uuid
from pathlib import Path

from shardencode.cluster import STEP_VARIABLE
from shardencode.errors import UsageError
from shardencode.ledger.plan import Range
from shardencode.pipeline.work import Place
from shardencode.shard import digest


def new_attempt() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def given_place(rank: str) -> Place:
    found = re.fullmatch(r"(\d+)/(\d+)", rank)
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(f"--rank {rank} is not I/N with I from 0 to N - 1, as in --rank 0/8.")
    index, count = int(found[1]), int(found[2])
    return Place(f"of-{count}", index, count, local_rank=index, was_given_gpu=slurm_gave_a_gpu())


def slurm_place(asked: Range, *, required: bool) -> Place | None:
    """This task's place in its Slurm step, or None outside one."""
    env = os.environ
    if _is_task_of_step():
        # Job ids are used again after a reset and on other clusters, and the port tells such steps apart.
        step = env.get(STEP_VARIABLE) or env.get("SLURM_STEP_ID", "0")
        port = None if STEP_VARIABLE in env else env.get("SLURM_STEP_LAUNCHER_PORT")
        which = digest([env.get("SLURM_CLUSTER_NAME"), port, asked.start, asked.end], 3)
        return Place(
            f"job{env.get('SLURM_JOB_ID')}-{restart_count()}-{step}-{which}",
            rank=int(env.get("SLURM_PROCID", 0)),
            ranks=int(env["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(env.get("SLURM_LOCALID", 0)),
            cpus=int(env.get("SLURM_CPUS_PER_TASK", 0)) or None,
            was_given_gpu=slurm_gave_a_gpu(),
        )
    tasks = int(env.get("SLURM_NTASKS", 1))
    if tasks > 1 and (required or _is_batch_script()):
        raise UsageError(
            f"this Slurm job has {tasks} tasks, and this process is not one of them: it was started without srun.\n"
            "Write `srun shardencode run ...`, or submit slurm/job.slurm."
        )
    if required and "SLURM_JOB_ID" not in env:
        raise UsageError("--slurm was given outside a Slurm job. Leave it out, or submit slurm/job.slurm with sbatch.")
    return None


def _is_task_of_step() -> bool:
    """Not so the shell of `srun --pty`, which only the first task runs, and which must do all the work.

    Every job and step that is started from that shell inherits its variables, so only the task itself can tell.
    """
    if "SLURM_STEP_NUM_TASKS" not in os.environ or "SLURM_PTY_PORT" not in os.environ:
        return "SLURM_STEP_NUM_TASKS" in os.environ
    with contextlib.suppress(OSError):
        reads_terminal = os.readlink(_task_folder() / "fd/0").startswith(("/dev/pts/", "/dev/tty"))
        is_in_shell = reads_terminal and os.environ["SLURM_TASK_PID"] != str(os.getpid())
        return not is_in_shell and not _is_batch_script()
    return False


def _is_batch_script() -> bool:
    if "SLURM_STEP_ID" not in os.environ:
        return "SLURM_PROCID" in os.environ
    with contextlib.suppress(OSError):  # The step's id may be inherited too. The daemon's title has the true one.
        parent = (_task_folder() / "stat").read_text().rpartition(")")[2].split()[1]
        return b".batch]" in Path(f"/proc/{parent}/cmdline").read_bytes()
    return False


def _task_folder() -> Path:
    return Path(f"/proc/{os.environ.get('SLURM_TASK_PID')}")


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def slurm_gave_a_gpu() -> bool:
    env = os.environ
    listed = any(env.get(name) for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"))
    counted = any(env.get(name, "0") != "0" for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK"))
    visible = env.get("CUDA_VISIBLE_DEVICES", "") not in ("", "NoDevFiles", "-1")
    return "SLURM_JOB_ID" in env and (listed or counted or visible)
