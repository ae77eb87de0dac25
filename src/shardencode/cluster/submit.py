"""Submitting a job to Slurm through submitit."""

import os
import pickle
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardencode.cluster.claims import job_states
from shardencode.errors import Error, UsageError
from shardencode.job import Job

LOG_FOLDER = "shardencode-logs"
_OWN = {"array": "the ranks split the shards themselves", "wrap": "launch writes the script"}


def sbatch_options(job: Job) -> dict[str, Any]:
    """The job's [slurm] table over the defaults. False removes an option."""
    given = _given(job)
    for key, value in given.items():
        is_plain = isinstance(value, str | int | float) and str(value).isprintable() and not {*str(value)} & {*"'\"\\"}
        if not re.fullmatch(r"[a-z][a-z0-9-]*", key) or not is_plain:
            raise UsageError(f"slurm.{key!r} = {value!r} must be an sbatch option with a one-line value and no quotes.")
        if key in _OWN:
            raise UsageError(f"slurm.{key} cannot be set, because {_OWN[key]}. Remove it.")
        is_count = type(value) is int and value > 0
        if key in ("nodes", "ntasks", "ntasks-per-node") and value is not False and not is_count:
            raise UsageError(f"slurm.{key} must be a whole number above 0, not {value!r}.")
    asks_for_gpus = given.keys() & {"gres", "gpus", "gpus-per-node"}
    options = {
        "job-name": "shardencode-" + re.sub(r"[^\w.-]", "_", job.name),
        "nodes": 1,
        "ntasks-per-node": "ntasks" not in given and 8,
        "cpus-per-task": 12,
        "gpus-per-task": job.needs_gpu and not asks_for_gpus and 1,
        "requeue": "no-requeue" not in given,
        "signal": "B:USR1@60",
    }
    return {key: value for key, value in (options | given).items() if value is not False}


def _given(job: Job) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in job.file.section("slurm").items()}


def site_variables() -> dict[str, str]:
    """sbatch takes these over a script's lines, and its own flags over these. submitit cannot have an array."""
    return {k: v for k, v in os.environ.items() if k.startswith("SBATCH_") and k != "SBATCH_ARRAY_INX"}


def rank_count(options: dict[str, Any]) -> int:
    return int(options.get("ntasks") or options["nodes"] * options.get("ntasks-per-node", 1))


def script(job: Job) -> str:
    with tempfile.TemporaryDirectory() as scratch:  # An executor makes its folder.
        executor = _executor(job, Path(scratch))
        text = executor._make_submission_file_text(executor._submitit_command_str, "")
        return str(text).replace(str(executor.folder), str(Path(LOG_FOLDER).absolute()))


def submit(job: Job, task: Callable[..., None], *arguments: Any) -> str:
    """The job's id. The arguments are stored now, so later edits to files do not reach the ranks."""
    import submitit

    folder = Path(LOG_FOLDER).absolute()
    if not str(folder).isprintable():
        raise UsageError(f"{str(folder)!r} cannot stand in an sbatch script. Launch from another folder.")
    # The variables of a surrounding job must go, but not those that say where the cluster is.
    kept = {name: os.environ[name] for name in ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT") if name in os.environ}
    kept |= site_variables()
    try:
        folder.mkdir(exist_ok=True)
        # A job's keys may hold a secret. Only its owner can read this file, where anyone can read submitit's.
        with tempfile.NamedTemporaryFile(dir=folder, prefix="job-", suffix=".pkl", delete=False) as private:
            pickle.dump((task, arguments), private)
        with submitit.helpers.clean_env():
            os.environ.update(kept)
            return str(_executor(job, folder).submit(_call_stored, private.name).job_id)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError, OSError) as error:
        raise Error(f"Slurm did not take the job: {str(error).strip()}\nSee the submission with --dry-run.") from None


def _call_stored(path: str) -> None:
    task, arguments = pickle.loads(Path(path).read_bytes())
    task(*arguments)


def wait_for(job_id: str, on_state: Callable[[str], None]) -> None:
    pause, unanswered = 1.0, 0
    while (states := job_states([job_id])) != {}:
        unanswered = 0 if states else unanswered + 1
        if unanswered > 30:
            raise Error(f"Slurm no longer says how job {job_id} is doing. Follow it with `shardencode status`.")
        if states:
            on_state(states.get(job_id, "unknown"))
        time.sleep(pause := min(pause * 1.05, 30))


def _executor(job: Job, folder: Path) -> Any:
    from submitit.slurm.slurm import SlurmExecutor

    options, given = sbatch_options(job), _given(job)
    flags = [f"--{key}" + ("" if value is True else f"={value}") for key, value in options.items() if key in given]

    class Executor(SlurmExecutor):
        """submitit's, which also works where there is no Slurm."""

        @classmethod
        def affinity(cls) -> int:
            return 1  # For --dry-run.

        def _make_submission_command(self, script: Path) -> list[str]:
            return ["sbatch", *flags, str(script)]

    executor = Executor(folder)
    executor.update_parameters(
        time=None,  # submitit would set five minutes.
        wckey=None,
        job_name=None,
        nodes=options["nodes"],
        stderr_to_stdout=True,
        setup=[f'srun() {{ exec {shlex.quote(sys.executable)} -m shardencode.cluster.srun "$@"; }}'],
        additional_parameters={key: value for key, value in options.items() if key != "nodes"},
    )
    return executor
