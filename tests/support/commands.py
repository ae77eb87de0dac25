"""Running the command line: in this process, or in one of its own that a test may signal."""

import contextlib
import gc
import io
import itertools
import json
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass

import psutil

from shardencode.cli import console, main
from shardencode.storage import local

# Forked from a server that has imported the heavy libraries, a process starts in a tenth of a second.
_context = multiprocessing.get_context("forkserver")
_OURS = ("cli.inspecting", "cli.running", "storage.s3", "pipeline.stages.empty_prompt", "pipeline.runtime.workers")
_THEIRS = ("torch", "torch._dynamo", "webdataset", "pyarrow.parquet", "pandas", "psutil", "pytest")
_context.set_forkserver_preload([*_THEIRS, *(f"shardencode.{name}" for name in _OURS)])


@dataclass
class Result:
    code: int
    out: str
    err: str


def cli(*arguments, code=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            ended = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            ended = exit.code
    assert code is None or ended == code, f"exit code {ended}\n{out.getvalue()}{err.getvalue()}"
    return Result(ended, out.getvalue(), err.getvalue())


def status(output, *more):
    return json.loads(cli("status", output, "--json", *more).out)


def sets(**settings):
    """--set flags, with `__` for the dots."""
    texts = {
        key: value if isinstance(value, str | os.PathLike) else json.dumps(value) for key, value in settings.items()
    }
    return [word for key, text in texts.items() for word in ("--set", f"{key.replace('__', '.')}={text}")]


def start(*arguments, log=None, before=None, env=()):
    """`before` is called in the new process."""
    log = log or os.environ.get("TEST_PROCESS_LOG", os.devnull)
    settings = ([str(word) for word in arguments], str(log), before, {**os.environ, **dict(env)}, os.getcwd())
    process = _context.Process(target=_run, args=settings)
    process.start()
    return process


def finish(process, seconds=90):
    process.join(seconds)
    if process.is_alive():
        process.kill()
        raise AssertionError(f"still running after {seconds} s")
    return process.exitcode


def until(condition, seconds=60, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def die_at_step(step):
    """Be killed just before or after one of the steps by which anything reaches the storage."""
    steps = itertools.count()

    def deadly(function):
        def call(*arguments, **settings):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            result = function(*arguments, **settings)
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    local._LocalParts.put = deadly(local._LocalParts.put)
    os.replace, os.link, os.unlink = map(deadly, (os.replace, os.link, os.unlink))
    from shardencode.storage.s3_client import Client  # The GPU tests use this module on nodes without boto3.

    reading, writing = Client.request, deadly(Client.request)
    Client.request = lambda client, operation, **more: (
        reading if operation.startswith(("get", "head", "list")) else writing
    )(client, operation, **more)


def task_of_step(rank, ranks, job=1, **more):
    """The variables that Slurm gives a task."""
    names = {"JOB_ID": job, "STEP_ID": 0, "PROCID": rank, "NTASKS": ranks, "STEP_NUM_TASKS": ranks, **more}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def _run(arguments, log, before, env, folder):
    gc.freeze()  # Or its first full collection would copy all the pages of those libraries.
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115  The old one remembers whether its file could seek.
    if before:
        before()
    console(arguments)
