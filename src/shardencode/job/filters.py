"""The [filters.NAME] tables: which samples to leave out on purpose."""

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shardencode.errors import BadSample, MissingField, UsageError
from shardencode.media.fields import ABSENT
from shardencode.media.reads import MEASURES, Read
from shardencode.options import Options, build, option
from shardencode.sample import Sample

Value = bool | int | float | str

# 1,234 may be a thousand and more, so that is left out.
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+(?:[eE][-+]?\d+)?")


class Filter(Options):
    """A sample is kept if its field meets every condition."""

    field: str  # A field of the sample, a value inside one, or a built-in name.
    min: float | None = None  # The least value that is kept.
    max: float | None = None  # The greatest.
    top: float | None = None  # Only this share of the extended output is kept, by value.
    include: list[Value] | Value | None = None  # Only these values or globs are kept.
    exclude: list[Value] | Value | None = None  # These are not.
    missing: Literal["drop", "keep"] = option(default="drop", synonyms={"skip": "drop"})  # A sample without the value.

    def check(self) -> None:
        if all(condition is None for condition in (self.min, self.max, self.top, self.include, self.exclude)):
            raise UsageError(f"{self.where} has no condition. Give it min, max, top, include or exclude.")
        if self.top is not None and not 0 < self.top <= 1:
            raise UsageError(f"{self.where}.top is a share, over 0 and at most 1. For the best 30%, write 0.3.")
        if not self._bounds[0] <= self._bounds[1] or self.include == []:
            raise UsageError(f"{self.where} can keep no sample. Correct its min, max or include.")

    @property
    def name(self) -> str:
        return self.where.partition(".")[2]

    @cached_property
    def subject(self) -> str:
        return self.field.removeprefix("input.")

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        if self.subject == "key":
            return ()
        return (Read(MEASURES[self.subject][0]) if self.subject in MEASURES else Read(None, (self.subject,)),)

    @cached_property
    def opens_media(self) -> bool:
        return any(read.may_be_media for read in self.reads)

    @cached_property
    def may_be_absent(self) -> bool:
        return bool(self.reads) and not self.opens_media

    def value_in(self, sample: Sample) -> Any:
        """Or ABSENT."""
        if self.subject == "key":
            return sample.key
        if self.subject not in MEASURES:
            fields, value = sample.shared, sample.shared.get(self.subject)
            if not isinstance(value, bytes):
                return value
            return fields.within_caption_limit(fields.string(value, "undecodable caption").strip())
        kind, attribute = MEASURES[self.subject]
        try:
            return getattr(sample.decoder(kind), attribute)
        except MissingField:
            if self.opens_media:
                raise
            return ABSENT

    def keeps(self, value: Any) -> bool:
        has_bounds = self.min is not None or self.max is not None
        if has_bounds or self.top:
            number = self.number(value)
            if math.isnan(number):
                value = None
            elif not (self._bounds[0] <= number <= self._bounds[1] or number in self._bounds_in_float32):
                return False
        if value is ABSENT or value is None or value != value:
            return self.missing == "keep"
        items = value if isinstance(value, list) else [value]
        is_included = self.include is None or any(item in self._included for item in items)
        return is_included and not any(item in self._excluded for item in items)

    def number(self, value: Any) -> float:
        """NaN for a value that is missing, or an empty cell."""
        if value is ABSENT or value is None:
            return math.nan
        try:
            return float(_with_point(value.strip()) or "nan") if isinstance(value, str) else float(value)
        except (ValueError, TypeError, OverflowError):
            cause = ", whose comma may mark thousands; write a point" if re.fullmatch(r"-?\d+,\d+", str(value)) else ""
            raise BadSample(f"{self.subject} is not a number: {self.where} found {str(value)[:40]!r}{cause}") from None

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max

    @cached_property
    def _bounds_in_float32(self) -> list[float]:
        """A column of float32 holds 0.7 as a little less, and that is still on the bound. Whole numbers are exact."""
        return [float(np.float32(bound)) for bound in self._bounds if abs(bound) < 2**23]

    @cached_property
    def _included(self) -> "_Values":
        return _Values(self.include)

    @cached_property
    def _excluded(self) -> "_Values":
        return _Values(self.exclude)


class _Values:
    """Values and globs. A CSV cell is always text, so 3 and true also match text that reads so."""

    def __init__(self, given: list[Value] | Value | None) -> None:
        values = given if isinstance(given, list) else [] if given is None else [given]
        self._texts = {value for value in values if isinstance(value, str)}
        self._numbers = {value for value in values if not isinstance(value, str)}
        globs = [fnmatch.translate(text) for text in self._texts if re.search(r"[*?\[]", text)]
        self._globs = re.compile("|".join(globs) or "(?!)")

    def __contains__(self, value: Any) -> bool:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if text in self._texts or self._globs.match(text):
            return True
        if not self._numbers or isinstance(value, int | float):
            return bool(self._numbers) and value in self._numbers
        try:
            return float({"true": "1", "false": "0"}.get(text.lower(), _with_point(text))) in self._numbers
        except ValueError:
            return False


def _with_point(text: str) -> str:
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def filters_in(recipe: Mapping[str, Any]) -> list[Filter]:
    tables: dict[str, dict[str, Any]] = {}
    for path, value in recipe.items():
        section, *rest = path.split(".")
        if section == "filters":
            tables.setdefault(rest[0], {})[rest[1]] = value
    return parse_filters(tables)


def parse_filters(tables: Mapping[str, Any]) -> list[Filter]:
    """In the order in which they judge: by the key, then by fields and the caption, then by media's headers."""
    tables = {name: table for name, table in tables.items() if table is not False}  # That removes one.
    for name, table in tables.items():
        if not isinstance(table, Mapping):
            raise UsageError(f"filters.{name} is no filter. Give each a name, as in [filters.good], above its keys.")
        if not re.fullmatch(r"\w+(-\w+)*", name):
            raise UsageError(f"a filter cannot be named {name!r}. Use letters, digits, _ and -.")
    filters: Iterable[Filter] = (build(Filter, table, f"filters.{name}") for name, table in tables.items())
    return sorted(filters, key=lambda each: (bool(each.reads), each.opens_media, each.name))
