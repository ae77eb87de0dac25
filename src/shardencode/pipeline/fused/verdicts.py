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
from dataclasses import asdict
from pathlib import Path

import torch
from filelock import FileLock, Timeout

import shardencode
from shardencode.pipeline.fused import self_check
from shardencode.pipeline.fused.self_check import Trial, Verdict
from shardencode.pipeline.runtime.device import name_of
from shardencode.pipeline.runtime.queues import POLL_SECONDS
from shardencode.shard import digest
from shardencode.storage.cache import node_cache

log = logging.getLogger(__name__)


def verdict_on(trial: Trial, triton_version: str, beat: Callable[[], None]) -> Verdict:
    asked = time.time()
    with contextlib.suppress(OSError):  # A cache that cannot be used costs only time.
        path = node_cache("kernels") / f"{_key(trial, triton_version)}.json"
        with _locked(path, beat):
            verdict = _read(path)
            # What made a check fail, such as a missing compiler, may be fixed. Only ranks that waited for it share it.
            if verdict is None or (verdict.failure and path.stat().st_mtime < asked):
                verdict = _check_in_child(trial, beat)
                with contextlib.suppress(OSError):
                    path.write_text(json.dumps(asdict(verdict)))
            return verdict
    return _check_in_child(trial, beat)


def _key(trial: Trial, triton_version: str) -> str:
    facts, package = trial.facts, Path(shardencode.__file__).parent
    kernels = [path.read_bytes() for path in sorted(package.glob("networks/**/*.py"))]
    versions = [shardencode.__version__, kernels, torch.__version__, torch.version.cuda, triton_version]
    network = [[files.sha256 for files in facts.files.values()], facts.settings.recipe(), trial.size]
    return digest([name_of(trial.device), torch.backends.cudnn.version(), versions, network], 16)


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


def _check_in_child(trial: Trial, beat: Callable[[], None]) -> Verdict:
    log.info("checking the fused path of encoders.%s on %s", trial.facts.name, name_of(trial.device))
    try:
        with tempfile.TemporaryDirectory() as folder:
            request, answer = Path(folder, "trial"), Path(folder, "verdict")
            request.write_bytes(pickle.dumps(trial))
            code = _run([sys.executable, "-P", "-m", self_check.__name__, str(answer)], request, beat)
            return _read(answer) or Verdict(failure=_ending(code))
    except OSError as error:
        return Verdict(failure=f"its self-check could not start ({error})")


def _run(command: list[str], request: Path, beat: Callable[[], None]) -> int:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with request.open("rb") as stdin:
        child = subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
        )
    try:
        while child.poll() is None:
            beat()
            time.sleep(POLL_SECONDS)
    finally:
        child.kill()
    return child.returncode


def _ending(code: int) -> str:
    if code == -signal.SIGALRM:
        return f"its self-check did not end within {self_check.MAX_SECONDS} s"
    return f"its self-check crashed with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"
