"""Tables of a job file, as validated dataclasses. [run] is here too, because every layer reads it."""

import contextlib
import dataclasses
import json
import re
import types
import typing
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any, Literal, TypeVar, dataclass_transform

import msgspec

from shardencode.errors import UsageError
from shardencode.secrecy import texts_in
from shardencode.wording import suggest

_SECRETS = {"hf_token", "password", "secret", "api_key", "secret_key", "access_key", "aws_access_key_id"}
_SECRETS |= {"aws_secret_access_key", "aws_session_token"}
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20,}")
_LARGEST = 1e9  # As seconds this is for ever, and timers overflow on much more.
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a table"}


def option(
    *,
    default: Any = dataclasses.MISSING,
    recipe: bool = True,
    minimum: float | None = None,
    synonyms: Mapping[str, str] | None = None,
) -> Any:
    """A key with rules. `recipe=False` says that it does not change values, and so may change between runs."""
    return dataclasses.field(default=default, metadata={"recipe": recipe, "minimum": minimum, "synonyms": synonyms})


def attached(*, default: Any = None) -> Any:
    """An attribute that the program gives, and that is no key."""
    return dataclasses.field(default=default, metadata={"is_key": False})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(option, attached, dataclasses.field))
@dataclasses.dataclass(kw_only=True, eq=False, frozen=True)
class Options:
    """A table of a job file. The annotated attributes of a subclass are its keys, and cannot be changed."""

    where: str = attached(default="")  # The table's name, such as `encoders.f16`.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(kw_only=True, eq=False, frozen=True)(cls)

    def check(self) -> None:
        """Raise UsageError if the keys do not fit together."""


T = TypeVar("T", bound=Options)


def keys_of(options: Any) -> dict[str, dataclasses.Field[Any]]:
    return {
        field.name: field for field in dataclasses.fields(options) if field.init and field.metadata.get("is_key", True)
    }


def build(cls: type[T], table: Any, where: str, droppable: Collection[str] = ()) -> T:
    built = cls(**validated(cls, table, where, droppable), where=where)
    built.check()
    return built


def validated(cls: type, table: Any, where: str, droppable: Collection[str] = ()) -> dict[str, Any]:
    """The arguments for a dataclass. Keys in `droppable` were written for another type, and may be unknown."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{where} must be a table of keys, not {show(table)}.")
    known, hints, values = keys_of(cls), typing.get_type_hints(cls), {}
    for key, value in table.items():
        is_token = key.lower() == "token" and (key not in known or _HUB_TOKEN.fullmatch(str(value)))
        if is_token or key.lower() in _SECRETS:
            raise UsageError(f"{where}.{key}: credentials do not belong in a job. Put them in the environment.")
        if key in known:
            values[key] = _checked(value, hints[key], known[key].metadata, f"{where}.{key}", issubclass(cls, Options))
        elif key not in droppable:
            if not key.startswith("_") and key not in hints and key in vars(cls) and type(vars(cls)[key]) in _NOUNS:
                kind = type(vars(cls)[key]).__name__
                raise UsageError(f"{where}.{key} is no key until {cls.__name__} annotates it: `{key}: {kind} = ...`.")
            raise UnknownKey(f"unknown key {where}.{key}. {suggest(key, known)}")
    for key, field in known.items():
        if key not in values and field.default is field.default_factory is dataclasses.MISSING:
            flag = f"--{where}" if key == "path" else f"--set {where}.{key}=..."
            raise UsageError(f"{where}.{key} is not set. Give {flag}, or set it in the job file.")
    return values


class UnknownKey(UsageError):
    """The table has a key that its class lacks."""


def recipe_of(options: Any, where: str, *, defaults: bool = False) -> dict[str, Any]:
    """The keys that change values, as JSON holds them; with `defaults`, their defaults in place of their values."""
    recipe = {}
    for key, field in keys_of(options).items():
        value = field.default if defaults else getattr(options, key)
        if field.metadata.get("recipe", True) and value is not dataclasses.MISSING:
            recipe[f"{where}.{key}"] = as_json(value)
    return recipe


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)


def _checked(value: Any, hint: Any, rules: Mapping[str, Any], name: str, shows_text: bool) -> Any:
    if isinstance(value, str):
        value = (rules.get("synonyms") or {}).get(value, value)
    try:
        converted = _convert(value, hint)
    except msgspec.ValidationError:
        given = show(value) if shows_text or not texts_in(value) else "the text that it has"
        raise UsageError(f"{name} must be {_describe(hint)}, not {given}.") from None
    if (minimum := rules.get("minimum")) is None or converted is None:
        return converted
    if not converted >= minimum:
        raise UsageError(f"{name} must be at least {minimum}, not {value}.")
    return min(converted, _LARGEST) if isinstance(converted, float) else converted


def _convert(value: Any, hint: Any) -> Any:
    # msgspec takes only unions whose members differ in JSON, which `str | Path` does not.
    for choice in _choices(hint):
        if typing.get_origin(choice) is tuple and len(typing.get_args(choice)) == 1:
            choice = tuple[typing.get_args(choice)[0], ...]  # type: ignore[misc]  # What `tuple[int]` is meant as.
        for reading in (value, _numbers_as_text(value)):  # `--output 2026` is a path.
            with contextlib.suppress(msgspec.ValidationError):
                try:
                    return msgspec.convert(reading, choice, str_keys=True, dec_hook=_path)
                except (TypeError, NotImplementedError):  # A user's own type, which gets the value as it was written.
                    return value
    raise msgspec.ValidationError


def _path(kind: type, value: Any) -> PurePath:
    if not issubclass(kind, PurePath):
        raise NotImplementedError
    return kind(value)


def _numbers_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_numbers_as_text(item) for item in value]
    return str(value) if type(value) is int else value


def _choices(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if _choices(hint) != (hint,):
        return " or ".join(_describe(choice) for choice in arguments if choice is not types.NoneType)
    if origin is Literal:
        return "one of " + ", ".join(map(show, arguments))
    if origin is tuple and len(arguments) > 1 and ... not in arguments:
        return f"a list of {len(arguments)} items ({', '.join(map(_describe, arguments))})"
    if arguments:
        return f"{_NOUNS.get(origin, 'a list')} (each item {_describe(arguments[origin is dict])})"
    return _NOUNS.get(origin, "a list" if origin is tuple else f"a {getattr(origin, '__name__', origin)}")


class RunOptions(Options):
    """The [run] table. None of its keys changes values, so all may change between runs."""

    batch_size: int = option(default=64, minimum=1)  # Samples.
    device: str = "auto"  # `auto`, or one of torch's.
    workers: int | None = option(default=None, minimum=0)  # Processes that prepare samples.
    threads: int | None = option(default=None, minimum=1)  # torch's, on a CPU.
    writing_threads: int = option(default=8, minimum=1)  # They send parts.
    open_writers: int = option(default=4, minimum=1)  # Shards being written at once.
    queue_mb: int = option(default=32, minimum=1)  # The bound of each queue.
    compile: bool = False  # Use torch.compile on the plain path.
    kernels: Literal["auto", "fused", "plain"] = "auto"  # Which path to take.
    copy_stream: bool | None = None  # Copy to and from a GPU on streams of their own.
    resize_on_device: bool = False  # Leave float resizes to the GPU.
    sample_limit: int | None = option(default=None, minimum=1)  # Ends a dry run early.
    log_seconds: float = option(default=30.0, minimum=0.1)  # Between progress lines.
    allow_erasing: bool = False  # Changed filters may remove most of an output's samples.

    max_bad_fraction: float = option(default=0.1, minimum=0)  # A shard fails past both this and the next.
    max_bad_samples: int = option(default=5, minimum=0)  # In one shard.
    max_failed_in_row: int = option(default=5, minimum=1)  # So many failed shards stop a rank.
    max_idle_requeues: int = option(default=3, minimum=1)  # Requeues without a finished shard.
    stall_seconds: float = option(default=1800.0, minimum=1)  # Without progress, until a rank exits.
    start_seconds: float = option(default=1800.0, minimum=1)  # To wait for the list of shards.

    max_pixels: int = option(default=250_000_000, minimum=1)  # Of one image or clip.
    max_frames: int = option(default=500_000, minimum=1)  # That are taken of one video.
    max_decode_seconds: float = option(default=300.0, minimum=0)  # Of a CPU, for one clip.
    max_sample_mb: int = option(default=256, minimum=1)  # Of one sample's fields.
    max_caption_chars: int = option(default=100_000, minimum=1)  # Of one caption.
    max_json_mb: int = option(default=16, minimum=1)  # Of one JSON field.
    max_json_depth: int = option(default=100, minimum=1)  # Of its nesting.
    max_expansion: int = option(default=200, minimum=1)  # How many times a compressed tar may grow.
