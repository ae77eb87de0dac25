"""A user's own encoder class: `my_file.py:MyEncoder` or `my.package:MyEncoder`."""

import ast
import importlib
import inspect
import os
import sys
import traceback
import types

from shardencode.encoders.base import Encoder
from shardencode.errors import Error, UsageError, suggest
from shardencode.shard import digest


def load_class(reference: str, code: dict[str, str], where: str) -> tuple[type[Encoder], str]:
    """The class, and a hash of its module that ignores comments and layout.

    `code` holds the text of each file. One that is not in it yet is read and added.
    """
    place, _, name = reference.rpartition(":")
    try:
        module = _run_file(place, code) if place.endswith(".py") else importlib.import_module(place)
        source = code[place] if place in code else inspect.getsource(module)
    except Error:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        line = f", line {frames[-1].lineno}" if frames else ""
        way_out = "Mend that line, or install what it needs" if frames else f"Check the file and {where}.type"
        raise UsageError(f"cannot import {place}{line}: {type(error).__name__}: {error}\n{way_out}.") from None
    found = getattr(module, name, None)
    if found is None:
        classes = [key for key, value in vars(module).items() if isinstance(value, type) and value is not Encoder]
        raise UsageError(f"{place} has no class {name}, which {where}.type names. {suggest(name, classes)}")
    if not (isinstance(found, type) and issubclass(found, Encoder)):
        raise UsageError(f"{reference} must be a subclass of shardencode.Encoder.")
    for method in ("prepare", "encode"):
        if getattr(found, method) is getattr(Encoder, method):
            raise UsageError(f"{reference} has no {method} method. Write one, as docs/encoders.md shows.")
    if isinstance(found.outputs, str) or "model" in found.outputs or not all(map(str.isidentifier, found.outputs)):
        raise UsageError(f'{reference}.outputs must be a tuple of names other than model, as in ("features",).')
    return found, "v" + digest(ast.unparse(ast.parse(source)))


def _run_file(path: str, code: dict[str, str]) -> types.ModuleType:
    if path not in code:
        with open(path, encoding="utf-8-sig") as file:
            code[path] = file.read()
    name = f"shardencode_user_{digest([path, code[path]])}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = path
        sys.path.append(os.path.dirname(path))
        try:
            exec(compile(code[path], path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
