"""A sample's JSON object."""

from functools import cached_property
from typing import Any, ClassVar

from shardencode.errors import BadSample
from shardencode.media.decoder import Decoder
from shardencode.media.fields import ABSENT, JSON_NAMES
from shardencode.options import Options


class MetaKeys(Options):
    """In [input]."""

    meta: str | None = None  # The JSON object's field, if it is not a usual one.


class MetaDecoder(Decoder):
    """A sample without one has an empty one, unless the job names its field."""

    keys: ClassVar = MetaKeys
    usual_names: ClassVar = JSON_NAMES
    stored: ClassVar = {"meta": "value"}

    @cached_property
    def value(self) -> dict[str, Any]:
        value = self.found()
        if value is ABSENT and self.names:
            raise self.fields.lacks("missing metadata", "input.meta")
        value = self.fields.parsed(value)
        if value is ABSENT or value is None:
            return {}
        if not isinstance(value, dict):
            raise BadSample(f"invalid JSON: it holds a {type(value).__name__}, not an object")
        return value
