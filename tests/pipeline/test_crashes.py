"""Workers that crash, lack memory, or cannot be started."""

import ctypes
import functools
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.commands import cli, finish, start, status
from support.data import colour, data_files, probe

import shardencode


def test_a_sample_that_crashes_a_worker_is_skipped_and_named(source, out, monkeypatch):
    crash = {"PROBE_CRASH_AT": "000006", "PROBE_CRASH_WITH": "SIGSEGV"}
    assert finish(start("run", *probe(source, out, run__workers=2), log="log", env=crash)) == 0
    assert "the sample 000006 ends a worker with SIGSEGV" in Path("log").read_text()
    assert [s["probe.colour"].tolist() for s in shardencode.Dataset(out)] == [colour(n) for n in range(15) if n != 6]
    assert cli("status", out, "--skipped").out.startswith("00001\t000006\tcrashed a worker")
    os.utime(source / "00001.tar", (5, 5))
    for name, value in crash.items():  # Or it would be tried again, and pass.
        monkeypatch.setenv(name, value)
    assert "Nothing to encode" in cli("run", *probe(source, out)).out


@pytest.mark.parametrize(("variable", "workers"), [("NO_MEMORY_AT", 0), ("NO_MEMORY_AT", 1), ("CRASH_AT", 1)])
def test_a_lack_of_memory_fails_the_shard_and_loses_no_sample(source, out, monkeypatch, variable, workers):
    """SIGKILL is how the kernel ends a process for that."""
    monkeypatch.setenv(f"PROBE_{variable}", "000006")
    log = cli("run", *probe(source, out, run__workers=workers), code=1).err
    assert "the sample 000006" in log and "more memory" in log and list(data_files(out)) == ["00000.tar", "00002.tar"]
    monkeypatch.delenv(f"PROBE_{variable}")
    cli("run", *probe(source, out))
    assert (status(out)["samples"]["written"], status(out)["samples"]["skipped"]) == (15, 0)


_DECODE_IN_LITTLE_MEMORY = """
import os, pathlib, resource, sys
import psutil
from PIL import Image
from shardencode.media.images import decode_image

Image.init()
for name in sys.argv[1:]:
    data, outcomes = pathlib.Path(name).read_bytes(), set()
    for megabytes in (8, 20, 30, 45, 400):
        if not os.fork():
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (megabytes << 20), -1))
            try:
                decode_image(data, orient=True, on_white=True, max_pixels=10**8, draft=None)
            except Exception as error:
                os._exit(1 if isinstance(error, MemoryError) else 2)
            os._exit(0)
        outcomes.add(["decoded", "no memory", "bad"][os.waitstatus_to_exitcode(os.wait()[1])])
    print(*sorted(outcomes), sep=", ")
"""


def test_decoders_that_report_a_lack_of_memory_as_damage_are_not_believed():
    options = {
        "progressive.jpg": {"progressive": True, "subsampling": 0},
        "lossy.webp": {"method": 0},
        "lossless.webp": {"lossless": True, "method": 0},
        "extended.webp": {"method": 0, "xmp": b"<x/>"},
        "one-strip.tif": {"compression": "tiff_lzw", "strip_size": 1 << 30},
        "plain.jp2": {},
    }
    for name, settings in options.items():
        Image.new("RGB", (2000, 2000), "red").save(name, **settings)
    printed = subprocess.check_output([sys.executable, "-c", _DECODE_IN_LITTLE_MEMORY, *options], text=True)
    assert printed.splitlines() == ["decoded, no memory"] * len(options)


def limit_processes(user, count):
    """Root has no such limit, so this becomes a user without other processes, who keeps root's access to files."""
    os.setresuid(user, user, 0)
    ctypes.CDLL(None).setfsuid(0)
    resource.setrlimit(resource.RLIMIT_NPROC, (count, count))


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
def test_under_any_limit_on_processes_a_run_ends_with_the_cause(source):
    for count in range(1, 60, 2):
        before = functools.partial(limit_processes, 61_000 + count, count)
        log, arguments = Path(f"log{count}"), probe(source, f"out{count}", run__workers=3)
        if finish(start("run", *arguments, log=log, before=before), 30) == 0:
            break
        assert "ulimit -u" in log.read_text() and "Traceback" not in log.read_text(), log.read_text()
    assert count > 7 and len(data_files(Path(f"out{count}"))) == 3
