"""Which rank this process is, and the even split."""

import os
import re
import time
import uuid
from collections.abc import Sequence
from typing import TypeVar

from shardencode.errors import UsageError
from shardencode.ledger.plan import Range
from shardencode.pipeline.rank import Place
from shardencode.shard import digest

T = TypeVar("T")


def even_part(items: Sequence[T], rank: int, ranks: int) -> list[T]:
    """Contiguous parts whose lengths differ by at most one. The first ranks take the longer ones."""
    size, longer = divmod(len(items), ranks)
    start = rank * size + min(rank, longer)
    return list(items[start : start + size + (rank < longer)])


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
    # Under `srun --pty` only the first task runs the shell.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:
        # Job ids are used again after a reset and on other clusters, and the port tells such steps apart.
        which = digest([env.get("SLURM_CLUSTER_NAME"), env.get("SLURM_STEP_LAUNCHER_PORT"), asked.start, asked.end], 3)
        return Place(
            f"job{env.get('SLURM_JOB_ID')}-{restart_count()}-{env.get('SLURM_STEP_ID', 0)}-{which}",
            rank=int(env.get("SLURM_PROCID", 0)),
            ranks=int(env["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(env.get("SLURM_LOCALID", 0)),
            cpus=int(env.get("SLURM_CPUS_PER_TASK", 0)) or None,
            was_given_gpu=slurm_gave_a_gpu(),
        )
    tasks = int(env.get("SLURM_NTASKS", 1))
    is_batch_shell = "SLURM_PROCID" in env and "SLURM_STEP_ID" not in env
    if tasks > 1 and (required or is_batch_shell):
        raise UsageError(
            f"this Slurm job has {tasks} tasks, and this process is not one of them: it was started without srun.\n"
            "Write `srun shardencode run ...`, or submit slurm/job.slurm."
        )
    if required and "SLURM_JOB_ID" not in env:
        raise UsageError("--slurm was given outside a Slurm job. Leave it out, or submit slurm/job.slurm with sbatch.")
    return None


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def slurm_gave_a_gpu() -> bool:
    env = os.environ
    listed = any(env.get(name) for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"))
    counted = any(env.get(name, "0") != "0" for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK"))
    visible = env.get("CUDA_VISIBLE_DEVICES", "") not in ("", "NoDevFiles", "-1")
    return "SLURM_JOB_ID" in env and (listed or counted or visible)
