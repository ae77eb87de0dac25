"""Faults for the fused path, in a test's own process and in the self-check's."""

import os
import signal
import tempfile
import time
from pathlib import Path

import torch

from shardencode.networks.kernels import launching

REAL_LAUNCH = launching.launch


def wrong(kernel, arguments):
    if kernel.__name__ == "mix_depthwise":
        arguments[5].mul_(1.05)


def wrong_search(kernel, arguments):
    if kernel.__name__ == "nearest_code":
        arguments[3][::3] = 7


def not_finite(kernel, arguments):
    if kernel.__name__ == "mix_depthwise":
        arguments[5].fill_(float("nan"))


def crashes(kernel, arguments):
    if arguments[0].is_cuda:  # A real illegal address.
        REAL_LAUNCH(kernel, 1 << 24, *arguments[:3], 1 << 30, **arguments[-1])
        torch.cuda.synchronize()
    os.kill(os.getpid(), signal.SIGSEGV)


def raises(kernel, arguments):
    raise RuntimeError("Failed to find C compiler.\nmore lines")


def lacks_a_header(kernel, arguments):
    from triton.runtime.build import _build

    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "main.c")).write_text("#include <absent/Python.h>\n")
        _build("launcher", str(source), folder, [], [], [], [])


def slow(kernel, arguments):
    time.sleep(0.05)


def sound(kernel, arguments):
    pass


def faulty_launch(fault, in_batches=range(100)):
    batches = 0

    def launch(kernel, programs, *arguments, **constants):
        nonlocal batches
        REAL_LAUNCH(kernel, programs, *arguments, **constants)
        if batches in in_batches:
            globals()[fault](kernel, [*arguments, constants])
        batches += kernel.__name__ == "nearest_code"

    return launch
