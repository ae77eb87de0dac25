"""Which rank this process is. Each way to start ranks is one function here, which gives a `Role`."""

import contextlib
import os
import re
import socket
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from shardencode.cluster import CONCLUDE_VARIABLE, STEP_VARIABLE
from shardencode.errors import UsageError
from shardencode.ledger.plan import Range
from shardencode.pipeline.runtime.cpus import usable_cpus
from shardencode.pipeline.work import Place
from shardencode.shard import digest


@dataclass(frozen=True)
class Role:
    """How a rank comes by its shards."""

    place: Place
    part: tuple[int, int] = (0, 1)  # Its attempt has this fixed part of all shards: the index, and how many there are.
    shares: bool = False  # The ranks of its attempt work from one published list, and take over from each other.
    leads: bool = True  # It sets the job up and publishes that list, where the others wait for it.
    concludes: bool = False  # It only looks at what came of its attempt.
    is_slurm_task: bool = False
    # For a job array, whose other elements may start late or work on another output: its role without them.
    within_element: "Role | None" = None


def find_role(asked: Range, *, rank: str | None = None, needs_slurm: bool = False) -> Role:
    """The innermost starter counts: torchrun may run in a Slurm task or a pod, and --rank in any of them."""
    if rank:
        return _given(rank)
    return _of_torchrun(asked) or _of_slurm(asked, needs_slurm) or _of_kubernetes() or alone()


def alone() -> Role:
    return Role(Place(f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}", was_given_gpu=slurm_gave_a_gpu()))


def local_roles(count: int) -> list[Role]:
    """For the processes of `launch`, which leads them itself."""
    place = replace(alone().place, ranks=count, cpus=max(usable_cpus() // count, 1))
    return [Role(replace(place, rank=rank, local_rank=rank), shares=True, leads=False) for rank in range(count)]


def _given(rank: str) -> Role:
    found = re.fullmatch(r"(\d+)/(\d+)", rank)
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(f"--rank {rank} is not I/N with I from 0 to N - 1, as in --rank 0/8.")
    index, count = int(found[1]), int(found[2])
    return Role(Place(f"of-{count}", index, count, index, was_given_gpu=slurm_gave_a_gpu()), (index, count))


def _of_kubernetes() -> Role | None:
    if (index := os.environ.get("JOB_COMPLETION_INDEX")) is None:
        return None
    count = os.environ.get("JOB_COMPLETIONS") or os.environ.get("WORLD_SIZE", "")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise UsageError(
            f"this is pod {index} of an indexed Kubernetes job, and Kubernetes does not tell it how many there are.\n"
            "Set JOB_COMPLETIONS in the pods' environment to the job's `completions`."
        )
    return _given(f"{index}/{count}")


def _of_torchrun(asked: Range) -> Role | None:
    """One node's processes share their shards. Nodes have no name for a start in common, so each has a fixed part."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    rank, ranks = int(env["LOCAL_RANK"]), int(env["LOCAL_WORLD_SIZE"])
    part = int(env["GROUP_RANK"]), int(env["GROUP_WORLD_SIZE"])
    if part == (0, 1) and _is_task_of_step():  # Each task, or each pod, has a torchrun that knows of no other.
        part = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
    elif part == (0, 1) and (pod := _of_kubernetes() if "JOB_COMPLETIONS" in env else None):
        part = pod.part
    # torchrun makes a folder with a random name for each start, and one inside it for each process.
    start = os.path.dirname(os.path.dirname(env.get("TORCHELASTIC_ERROR_FILE", ""))) or os.getppid()
    which = digest([socket.gethostname(), start, env.get("TORCHELASTIC_RESTART_COUNT"), asked.start, asked.end])
    place = Place(f"torchrun-{which}", rank, ranks, rank, max(usable_cpus() // ranks, 1), slurm_gave_a_gpu())
    return Role(place, part, shares=True, leads=rank == 0)


def _of_slurm(asked: Range, required: bool) -> Role | None:
    env, is_task = os.environ, _is_task_of_step()
    if not is_task and (tasks := int(env.get("SLURM_NTASKS", 1))) > 1 and (required or _is_batch_script()):
        raise UsageError(
            f"this Slurm job has {tasks} tasks, and this process is not one of them: it was started without srun.\n"
            "Write `srun shardencode run ...`, or submit slurm/job.slurm."
        )
    if required and "SLURM_JOB_ID" not in env:
        raise UsageError("--slurm was given outside a Slurm job. Leave it out, or submit slurm/job.slurm with sbatch.")
    is_element = int(env.get("SLURM_ARRAY_TASK_COUNT", 1)) > 1
    if not is_task:
        return _in_array(replace(alone(), shares=True, is_slurm_task=True), asked) if is_element else None
    # Job ids are used again after a reset and on other clusters, and the port tells such steps apart.
    step = env.get(STEP_VARIABLE) or env.get("SLURM_STEP_ID", "0")
    port = None if STEP_VARIABLE in env else env.get("SLURM_STEP_LAUNCHER_PORT")
    place = Place(
        _attempt_name("SLURM_JOB_ID", step, asked, port),
        rank=int(env.get("SLURM_PROCID", 0)),
        ranks=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env.get("SLURM_LOCALID", 0)),
        cpus=int(env.get("SLURM_CPUS_PER_TASK", 0)) or None,
        was_given_gpu=slurm_gave_a_gpu(),
    )
    role = Role(place, shares=True, leads=place.rank == 0, concludes=CONCLUDE_VARIABLE in env, is_slurm_task=True)
    return _in_array(role, asked) if is_element else role


def _in_array(role: Role, asked: Range) -> Role:
    """The tasks of all elements are the ranks of one attempt. The parts of ids that are left out get taken over."""
    own, first, last, count = (int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT"))
    step = int(os.environ.get("SLURM_ARRAY_TASK_STEP", 1))
    step, tasks = step if last - first == step * (count - 1) else 1, role.place.ranks
    place = replace(
        role.place,
        attempt=_attempt_name("SLURM_ARRAY_JOB_ID", "array", asked),
        rank=(own - first) // step * tasks + role.place.rank,
        ranks=((last - first) // step + 1) * tasks,
    )
    return replace(role, place=place, within_element=role)


def _attempt_name(job_variable: str, step: str, asked: Range, port: str | None = None) -> str:
    which = digest([os.environ.get("SLURM_CLUSTER_NAME"), port, asked.start, asked.end], 3)
    return f"job{os.environ.get(job_variable)}-{restart_count()}-{step}-{which}"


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
