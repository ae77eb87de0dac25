"""A user's own encoder class: `my_file.py:MyEncoder` or `my.package:MyEncoder`."""

import copy
import importlib
import inspect
import os
import sys
import traceback
import types
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.code_hash import code_hashes
from shardencode.encoders.contract import EncoderSettings, Facts, LoadedEncoder
from shardencode.encoders.public import Encoder
from shardencode.errors import Error, UsageError
from shardencode.options import as_json, build, keys_of, validated
from shardencode.shard import digest
from shardencode.wording import suggest

if TYPE_CHECKING:
    import torch


class UserSettings(EncoderSettings):
    """A user's `Encoder`, behind the contract."""

    is_opaque: ClassVar = True
    encoder: ClassVar[Encoder]  # Never loaded. `load` works on a copy.
    written: ClassVar[dict[str, Any]]  # The keys whose values are not JSON's, such as a Path, as they were written.
    hashes: ClassVar[list[str]]  # Of its code. The first is the one to store.

    @property
    def table(self) -> Encoder:
        return self.encoder

    def recipe(self, *, defaults: bool = False) -> dict[str, Any]:
        recipe = super().recipe(defaults=defaults)
        if defaults:
            return recipe
        written = {f"{self.where}.{key}": value for key, value in self.written.items()}
        return {key: written.get(key, value) for key, value in recipe.items()} | {self._hash_key: self.hashes[0]}

    def also_matches(self) -> dict[str, list[Any]]:
        return {self._hash_key: self.hashes}

    def usual_outputs(self) -> tuple[str, ...]:
        return self.outputs

    def load(self, facts: Facts, device: "torch.device") -> LoadedEncoder:
        loaded: Any = copy.copy(self.encoder)
        loaded.load(device)
        return loaded

    @property
    def _hash_key(self) -> str:
        return f"{self.where}.code_hash"


def user_settings(
    table: Mapping[str, Any], code: dict[str, str], where: str, droppable: Collection[str]
) -> EncoderSettings:
    found, source = _load_class(table["type"], code, where)
    keys = {key: value for key, value in table.items() if key not in ("type", "code_hash")}
    if issubclass(found, EncoderSettings):  # Not public: for trying out a new built-in type, and for benchmarks.
        return build(found, keys, where, droppable)
    values = validated(found, keys, where, droppable)
    encoder = found(**values)
    encoder.check(where)
    settings = UserSettings(**{key: getattr(encoder, key) for key in keys_of(UserSettings)})
    vars(settings).update(
        where=where,
        encoder=encoder,
        outputs=encoder.outputs,
        written={key: as_json(keys[key]) for key, value in values.items() if as_json(value) != value},
        hashes=[str(table["code_hash"])] if "code_hash" in table else code_hashes(source),
    )
    return settings


def _load_class(reference: str, code: dict[str, str], where: str) -> tuple[Any, str]:
    """The class, and the text of its module.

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
        way_out = "Correct that line, or install what it needs" if frames else f"Check the file and {where}.type"
        raise UsageError(f"cannot import {place}{line}: {type(error).__name__}: {error}\n{way_out}.") from None
    found = getattr(module, name, None)
    if found is None:
        classes = [key for key, value in vars(module).items() if isinstance(value, type) and value is not Encoder]
        raise UsageError(f"{place} has no class {name}, which {where}.type names. {suggest(name, classes)}")
    if isinstance(found, type) and issubclass(found, EncoderSettings):
        return found, source
    if not (isinstance(found, type) and issubclass(found, Encoder)):
        raise UsageError(f"{reference} must be a subclass of shardencode.Encoder.")
    for method in ("prepare", "encode"):
        if getattr(found, method) is getattr(Encoder, method):
            raise UsageError(f"{reference} has no {method} method. Write one, as docs/encoders.md shows.")
    if isinstance(found.outputs, str) or "model" in found.outputs or not all(map(str.isidentifier, found.outputs)):
        raise UsageError(f'{reference}.outputs must be a tuple of names other than model, as in ("features",).')
    return found, source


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
