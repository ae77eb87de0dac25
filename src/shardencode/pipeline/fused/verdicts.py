"""Running the self-check in a child process, once for all the ranks of a node."""

import contextlib
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

import shardencode
from shardencode.pipeline.fused import self_check
from shardencode.pipeline.fused.self_check import Candidate, Verdict
from shardencode.pipeline.runtime.device import name_of
from shardencode.pipeline.runtime.queues import POLL_SECONDS
from shardencode.shard import digest
from shardencode.storage.cache import node_cache

log = logging.getLogger(__name__)


def verdict_on(trial: Candidate, beat: Callable[[], None]) -> Verdict:
    asked = time.time()
    with contextlib.suppress(OSError):  # A cache that cannot be used costs only time.
        path = node_cache("kernels") / f"{key_of(trial)}.json"
        with _locked(path, beat):
            verdict = _read(path)
            # What made a check fail, such as a missing compiler, may be fixed. Only ranks that waited for it share it.
            if verdict is None or (verdict.failure and path.stat().st_mtime < asked):
                verdict = _check_in_child(trial, beat)
                with contextlib.suppress(OSError):
                    path.write_text(json.dumps(asdict(verdict)))
            return verdict
    return _check_in_child(trial, beat)


def key_of(trial: Candidate) -> str:
    import triton

    facts, package = trial.facts, Path(shardencode.__file__).parent
    code = [path.read_bytes() for path in [*sorted(package.glob("networks/**/*.py")), Path(self_check.__file__)]]
    versions = [shardencode.__version__, code, torch.__version__, torch.version.cuda, triton.__version__]
    card = [name_of(trial.device), torch.backends.cudnn.version(), os.environ.get("TRITON_INTERPRET")]
    network = [[files.sha256 for files in facts.files.values()], facts.settings.recipe(), trial.size]
    return digest([card, versions, network, facts.precision_on(trial.device.type)], 16)


@contextlib.contextmanager
def _locked(path: Path, beat: Callable[[], None]) -> Iterator[None]:
    lock = FileLock(path.with_suffix(".lock"))
    while not lock.is_locked:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=POLL_SECONDS)
        beat()
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _check_in_child(trial: Candidate, beat: Callable[[], None]) -> Verdict:
    log.info("checking the fused path of encoders.%s on %s", trial.facts.name, name_of(trial.device))
    try:
        with tempfile.TemporaryDirectory() as folder:
            request, answer, said = (Path(folder, name) for name in ("trial", "verdict", "stderr"))
            request.write_bytes(pickle.dumps(trial))
            code = _run([sys.executable, "-P", "-m", self_check.__name__, str(answer)], request, said, beat)
            verdict = _read(answer) or Verdict(failure=_ending(code))
            return replace(verdict, failure=verdict.failure and verdict.failure + _complaint(said))
    except OSError as error:
        return Verdict(failure=f"its self-check could not start ({error})")


def _run(command: list[str], request: Path, said: Path, beat: Callable[[], None]) -> int:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with request.open("rb") as stdin, said.open("wb") as stderr:
        child = subprocess.Popen(command, stdin=stdin, stdout=subprocess.DEVNULL, stderr=stderr, env=environment)
    try:
        while child.poll() is None:
            beat()
            time.sleep(POLL_SECONDS)
    finally:
        child.kill()
    return child.returncode


def _complaint(said: Path) -> str:
    """The C compiler writes to the standard error, and Triton's exception has only its exit status."""
    lines = said.read_text(errors="replace").splitlines()
    line = next((line.strip() for line in lines if "error" in line.lower() or "cannot find" in line), None)
    hint = ". Install Python's headers, such as Debian's python3-dev" if line and "Python.h" in line else ""
    return f", and said: {line}{hint}" if line else ""


def _ending(code: int) -> str:
    if code == -signal.SIGALRM:
        return f"its self-check did not end within {self_check.MAX_SECONDS} s"
    return f"its self-check crashed with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"
