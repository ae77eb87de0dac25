"""Tables of a job file, as validated dataclasses."""

import dataclasses
import json
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar, dataclass_transform

from shardencode.errors import UsageError, suggest

_SECRETS = {"token", "hf_token", "password", "secret", "api_key", "secret_key", "access_key", "aws_access_key_id"}
_SECRETS |= {"aws_secret_access_key", "aws_session_token"}
_LARGEST = 1e9  # As seconds this is for ever, and timers overflow on much more.
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a table"}


def option(*, default: Any = dataclasses.MISSING, recipe: bool = True, minimum: float | None = None) -> Any:
    """A key with rules. `recipe=False` says that it does not change values, and so may change between runs."""
    return dataclasses.field(default=default, metadata={"recipe": recipe, "minimum": minimum})


@dataclass_transform(kw_only_default=True, field_specifiers=(option, dataclasses.field))
class Options:
    """The annotated attributes of a subclass are the keys of its table."""

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            raise UsageError(
                f"{cls.__name__} defines __init__. Declare its settings as annotated attributes "
                "(`size: int = 224`), and build its model in load()."
            )
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    def check(self, where: str) -> None:
        """Raise UsageError if the keys do not fit together."""


T = TypeVar("T", bound=Options)


def keys_of(options: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(options) if field.init}


def build(cls: type[T], table: Any, where: str, droppable: Collection[str] = ()) -> T:
    """Validate `table`. Keys in `droppable` were written for another type, and are ignored where unknown."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{where} must be a table of keys, not {show(table)}.")
    known, hints = keys_of(cls), typing.get_type_hints(cls)
    values = {}
    for key, value in table.items():
        if key.lower() in _SECRETS:
            raise UsageError(f"{where}.{key}: credentials do not belong in a job. Put them in the environment.")
        if key not in known:
            if key in droppable:
                continue
            if not key.startswith("_") and key not in hints and key in vars(cls) and type(vars(cls)[key]) in _NOUNS:
                kind = type(vars(cls)[key]).__name__
                raise UsageError(f"{where}.{key} is no key until {cls.__name__} annotates it: `{key}: {kind} = ...`.")
            raise UsageError(f"unknown key {where}.{key}. {suggest(key, known)}")
        try:
            values[key] = _convert(value, hints[key])
        except TypeError:
            raise UsageError(f"{where}.{key} must be {_describe(hints[key])}, not {show(value)}.") from None
        minimum = known[key].metadata.get("minimum")
        if minimum is not None and not values[key] >= minimum:
            raise UsageError(f"{where}.{key} must be at least {minimum}, not {value}.")
        if isinstance(values[key], float) and minimum is not None and values[key] > _LARGEST:
            values[key] = _LARGEST
    for key, field in known.items():
        if key not in values and field.default is field.default_factory is dataclasses.MISSING:
            flag = f"--{where}" if key == "path" else f"--set {where}.{key}=..."
            raise UsageError(f"{where}.{key} is not set. Give {flag}, or set it in the job file.")
    built = cls(**values)
    built.check(where)
    return built


def recipe_of(options: Options, where: str, *, defaults: bool = False) -> dict[str, Any]:
    """The keys that change values, as JSON holds them; with `defaults`, their defaults in place of their values."""
    recipe = {}
    for key, field in keys_of(options).items():
        value = field.default if defaults else getattr(options, key)
        if field.metadata.get("recipe", True) and value is not dataclasses.MISSING:
            recipe[f"{where}.{key}"] = json.loads(json.dumps(value, default=str))
    return recipe


def show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for choice in arguments:
            try:
                return _convert(value, choice)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin in (list, tuple):
        if isinstance(value, list):
            return origin(_convert(item, arguments[0]) if arguments else item for item in value)
    elif origin is dict:
        if isinstance(value, dict):
            return {key: _convert(item, arguments[1]) if arguments else item for key, item in value.items()}
    elif origin in (float, str) and type(value) is int:
        return origin(value)
    elif type(value) is origin or origin not in (*_NOUNS, types.NoneType):
        return value
    raise TypeError


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_describe(choice) for choice in arguments if choice is not types.NoneType)
    if origin is Literal:
        return "one of " + ", ".join(map(show, arguments))
    if origin in (list, tuple, dict) and arguments:
        return f"{_NOUNS.get(origin, 'a list')} (each item {_describe(arguments[origin is dict])})"
    return _NOUNS.get(origin, "a list")
