"""Arguments and printing. Each command imports what it needs, so that `--help` answers at once."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from shardencode.cli.parser import parse
from shardencode.cli.process import guarded, leave, share_cores


def main(arguments: Sequence[str] | None = None) -> int:
    share_cores()
    parsed = parse(sys.argv[1:] if arguments is None else arguments)
    module, _, function = parsed.handler.partition(":")
    return guarded(lambda: getattr(import_module(f"shardencode.cli.{module}"), function)(parsed))


def console(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A key must not end the run in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    leave(main(arguments))
