"""A user's own encoder class: `my_file.py:MyEncoder` or `my.package:MyEncoder`."""

import copy
import importlib
import inspect
import os
import re
import sys
import traceback
import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.code_hash import code_hash
from shardencode.encoders.contract import EncoderSettings, Facts, LoadedEncoder
from shardencode.encoders.pixel_input import with_view
from shardencode.encoders.public import Encoder
from shardencode.encoders.user_files import cached_weights, hash_of
from shardencode.errors import BadSample, Error, Filtered, UsageError
from shardencode.media.fields import as_names
from shardencode.media.kinds import KINDS, MediaKeys
from shardencode.media.reads import ANYTHING, Read
from shardencode.options import as_json, attached, build, keys_of, validated
from shardencode.sample import Access
from shardencode.secrecy import NAMING_KEYS, hashed, leaves, texts_in, without_credentials
from shardencode.shard import digest
from shardencode.wording import suggest

if TYPE_CHECKING:
    import torch


class UserSettings(EncoderSettings):
    """A user's `Encoder`, behind the contract."""

    is_opaque: ClassVar = True
    encoder: Encoder = attached()  # Never loaded. `load` works on a copy.
    written: Mapping[str, Any] = attached()  # Its table, as the job has it.
    code_hash: str = attached()  # Of its module, or the one that the job vouches for.
    # Our keys that its class does not have itself: `same_view_as`, and its own field for a kind, as in `image`.
    input_keys: Mapping[str, Any] = attached()
    leaders_reads: tuple[Read, ...] = attached(default=())  # Its picture decides the view.

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.encoder.outputs

    @property
    def table(self) -> Encoder:
        return self.encoder

    def reads(self) -> tuple[Read, ...]:
        declared: Any = self.encoder.reads
        is_declared = isinstance(declared, tuple | list)  # A class may have a `reads` of its own.
        names = dict.fromkeys([*(declared if is_declared else ()), *(key for key in self.input_keys if key in KINDS)])
        reads = (
            Read(name, as_names(self.input_keys.get(name))) if name in KINDS else Read(None, (name,)) for name in names
        )
        return (*reads, *self.leaders_reads, *(() if is_declared else (ANYTHING,)))

    @property
    def leader(self) -> str | None:
        return self.input_keys.get("same_view_as")

    def led_by(self, leader: EncoderSettings) -> EncoderSettings:
        kind, fields = with_view(leader, self.where).read
        keys = {str(kind): fields[0], **self.input_keys} if fields else self.input_keys
        return replace(self, input_keys=keys, leaders_reads=leader.reads())

    def recipe(self, *, defaults: bool = False) -> dict[str, Any]:
        recipe = super().recipe(defaults=defaults)
        if defaults:
            return recipe
        for key in keys_of(self.encoder):
            if (dotted := f"{self.where}.{key}") in recipe:
                is_converted = key in self.written and recipe[dotted] != getattr(self.encoder, key)
                value = as_json(self.written[key]) if is_converted else recipe[dotted]
                recipe[dotted] = hashed(dotted, value) if self._secrets_in(key) else value
        recipe |= {f"{self.where}.{key}": value for key, value in self.input_keys.items()}
        return recipe | {f"{self.where}.code_hash": self.code_hash}

    def usual_outputs(self) -> tuple[str, ...]:
        return self.outputs

    def examine(self, facts: Facts) -> Facts:
        keys = (key for key, field in keys_of(self.encoder).items() if field.metadata.get("recipe", True))
        hashes = {f"{key}.sha256": hash_of(self._paths_in(key)) for key in keys}
        view = facts.leader.pixels if facts.leader else None
        if view:
            view = replace(view, fields=as_names(self.input_keys.get(view.kind)) or view.fields).following(view)
        decided = {key: value for key, value in hashes.items() if value}
        published = {"reads_only_text": True} if {read.kind for read in self.reads()} == {"text"} else {}
        return replace(facts, decided=decided, pixels=view, published=published)

    def load(self, facts: Facts, device: "torch.device") -> LoadedEncoder:
        loaded: Any = copy.copy(self.encoder)
        self._discreet(loaded.load)(device)
        loaded.prepare, loaded.encode = self._discreet(loaded.prepare), self._discreet(loaded.encode)
        access, prepare = Access(self.where, self.reads(), facts.pixels), loaded.prepare
        if access.reads != (ANYTHING,):
            loaded.prepare = lambda sample: prepare(sample.limited_to(access))
        return loaded

    def downloaded(self) -> dict[str, str]:
        model, subfolder, revision = (getattr(self.encoder, key, None) for key in NAMING_KEYS)
        if not isinstance(model, str) or os.path.exists(os.path.expanduser(model)):
            return {}
        return cached_weights(model, subfolder and str(subfolder), revision and str(revision))

    def check(self) -> None:
        self._discreet(self.encoder.check)(self.where)

    def _paths_in(self, key: str) -> list[Any]:
        """Text counts where it may be a path, as in `model` and in `str | Path`."""
        may_be_path = key == "model" or Path in self._declared(key)
        return [
            x for x in leaves(getattr(self.encoder, key)) if isinstance(x, (PurePath, str) if may_be_path else PurePath)
        ]

    def _secrets_in(self, key: str) -> list[str]:
        """No list of names could be complete, so any text may be one, unless it is a path, a choice or the model."""
        value, declared = getattr(self.encoder, key), self._declared(key)

        def is_public(leaf: Any) -> bool:
            if isinstance(leaf, str):
                return leaf in declared or (Path in declared and os.path.exists(leaf))
            return isinstance(leaf, PurePath | Enum | int | float | None)

        are_public = key in NAMING_KEYS or all(map(is_public, leaves(value)))
        texts = texts_in(as_json(self.written.get(key, value)))
        return [text for text in texts if not are_public or without_credentials(text) != text]

    def _declared(self, key: str) -> list[Any]:
        """The types and the literals in a key's annotation."""
        parts = [typing.get_type_hints(type(self.encoder))[key]]
        for part in parts:
            parts += typing.get_args(part)
        return parts

    def _discreet(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        secrets = {text: key for key in keys_of(self.encoder) for text in self._secrets_in(key) if len(text) > 3}
        return partial(_without_secrets, secrets, function) if secrets else function


def _without_secrets(secrets: dict[str, str], function: Callable[[Any], Any], argument: Any) -> Any:
    """A library's error often quotes its arguments, and we print and store it."""
    try:
        return function(argument)
    except Exception as error:
        message = str(error)
        for text in sorted(secrets, key=len, reverse=True):
            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", f"<{secrets[text]}>", message)
        if message == str(error):
            raise
        if isinstance(error, Error | BadSample | Filtered):
            raise type(error)(message) from None
        raise RuntimeError(f"{type(error).__name__}: {message}").with_traceback(error.__traceback__) from None


def user_settings(
    table: Mapping[str, Any], code: dict[str, str], where: str, droppable: Collection[str]
) -> EncoderSettings:
    found, source = _load_class(table["type"], code, where)
    keys = {key: value for key, value in table.items() if key not in ("type", "code_hash")}
    if issubclass(found, EncoderSettings):  # Not public: for trying out a new built-in type, and for benchmarks.
        return build(found, keys, where, droppable)
    input_keys = {key: keys.pop(key) for key in ("same_view_as", *KINDS) if key in keys and key not in keys_of(found)}
    validated(MediaKeys, {key: value for key, value in input_keys.items() if key in KINDS}, where)
    encoder = found(**validated(found, keys, where, droppable))
    common = {key: getattr(encoder, key) for key in keys_of(UserSettings)}
    vouched = str(table.get("code_hash") or code_hash(source))
    settings = UserSettings(
        **common, where=where, encoder=encoder, written=keys, code_hash=vouched, input_keys=input_keys
    )
    settings.check()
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
    if isinstance(found.reads, str) and "reads" not in keys_of(found):
        raise UsageError(f'{reference}.reads must be a tuple of names, as in ("{found.reads}",).')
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
