"""One sample's fields as they were read: finding one by its name, and opening what it is wrapped in."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardencode.errors import BadSample, MissingField
from shardencode.media import containers
from shardencode.media.captions import lines_of, written_list
from shardencode.media.containers import without_compression
from shardencode.media.large_file import LargeFile
from shardencode.media.text import TooDeep, decode, not_text, parse_json
from shardencode.options import RunOptions
from shardencode.reasons import Obstacle, Reason, over_limit
from shardencode.wording import some

ABSENT: Any = object()
ADDRESSES = ("http://", "https://")
DOWNLOAD_FIRST = "first download the files, as img2dataset does, and give those as --input"
JSON_NAMES = ("json", "meta")
Names = tuple[str, ...]  # Of fields. The first that a sample has is taken.


def as_names(written: str | list[str] | None) -> Names:
    return tuple(written) if isinstance(written, list) else (written,) if written else ()


@dataclass(frozen=True)
class Decoding:
    """How a job decodes fields."""

    input: Any  # The [input] table, which has the keys of every kind.
    run: RunOptions  # For its limits.
    draft: int | None = None  # The largest short side of any view, if nothing needs the full size.
    renamed: Mapping[str, str] = field(default_factory=dict)  # By kind, where the source puts what [input] names.
    kind: str = "image"  # That of a sample's own file.
    views: tuple[Any, ...] = ()  # Those of the job's encoders, for a decoder that makes them in one pass.
    caption_hint: str | None = None  # Where captions come from, if not from the sample's fields.

    def names(self, kind: str, own: Names = ()) -> Names:
        """The fields to decode as that kind, for a reader that may name its `own`. Empty for the usual ones."""
        written = getattr(self.input, kind)
        of_input = as_names(written) if written else ()
        if own and own != of_input:
            return own
        return (self.renamed[kind],) if kind in self.renamed else of_input


class FolderName(str):
    """A label that is only the name of the sample's folder."""


class Fields:
    """All that read one sample share this, so that nothing is decoded twice."""

    def __init__(self, key: str, values: dict[str, Any], decoding: Decoding, part: int = 0) -> None:
        self.key, self.values, self.decoding, self.part = key, values, decoding, part
        self.notes: Counter[str] = Counter()
        self.amounts: dict[str, float] = {}  # What the summary adds up, by its words for it.
        self.decoders: dict[tuple[type, Names], Any] = {}
        self.views: dict[Any, Any] = {}
        self._parsed: dict[bytes | str, Any] = {}

    def get(self, name: str, *, is_left_packed: bool = False) -> Any:
        """A field by name, a value inside one as in `json.caption`, or ABSENT."""
        if name in self.values:
            value = self.values[name]
            return value.whole(self.decoding.run) if not is_left_packed and isinstance(value, LargeFile) else value
        for other, value in self.values.items():
            if other.lower() == name.lower():
                return value
        for other, value in self.values.items():  # `txt.gz` stands in for `txt`.
            if isinstance(value, bytes) and without_compression(other).lower() == name.lower():
                return value if is_left_packed else self.unpacked(value)
        outer, _, inner = name.rpartition(".")
        holder = self.get(outer, is_left_packed=True) if outer else None
        if inner.isdigit() and isinstance(holder, bytes | str) and not self._is_json(outer, holder):
            text = self.within_caption_limit(self.string(holder, "undecodable caption"))
            holder = written_list(text) or lines_of(text)
        holder = self._parsed_once(holder)
        if isinstance(holder, list) and inner.isdigit() and int(inner) < len(holder):
            return holder[int(inner)]
        return holder.get(inner, ABSENT) if isinstance(holder, dict) else ABSENT

    def names(self) -> Iterator[str]:
        """What `get` can find, one level deep."""
        for name, value in self.values.items():
            yield name
            if without_compression(name).lower() in JSON_NAMES:
                with contextlib.suppress(BadSample):
                    value = self._parsed_once(value)
            if isinstance(value, dict):
                yield from (f"{name}.{inner}" for inner in value)

    def lacks(self, reason: str, setting: str) -> MissingField:
        inner = (name for name in self.names() if not self.values.keys() & {name, name.partition(".")[2]})
        names = [*self.values, *inner]
        return MissingField(f"{reason}: the sample has the fields {some(names, 16)}; set {setting}")

    def unpacked(self, data: bytes, limit: str = "max_sample_mb") -> bytes:
        """`limit` is a key of [run]."""
        if opener := containers.decompressor(data):
            return containers.decompressed(data, opener, getattr(self.decoding.run, limit) << 20, limit)
        return data

    def string(self, value: bytes | str, reason: str) -> str:
        if isinstance(value, str):
            return value
        data = self._unpacked_text(value)
        if data.startswith(containers.LFS_POINTER):
            raise BadSample(f"Git LFS pointer: its caption or JSON is {containers.LFS_ADVICE}")
        try:
            return decode(data, self.decoding.input.encoding)
        except UnicodeDecodeError as error:
            name = next((name for name, other in self.values.items() if other is value), "text")
            raise BadSample(f"{reason}: {not_text(f'the {name} of {self.key}', error)}") from None

    def within_caption_limit(self, text: str) -> str:
        if len(text) > self.decoding.run.max_caption_chars:
            raise BadSample(over_limit("max_caption_chars", f"caption too long: its {len(text):,} characters are over"))
        return text

    def parsed(self, value: Any) -> Any:
        """JSON text as a value that the caller may change. Anything else stays as it is."""
        if not isinstance(value, bytes | str):
            return value
        run, value = self.decoding.run, self._unpacked_text(value) if isinstance(value, bytes) else value
        if len(value) > run.max_json_mb << 20:
            raise BadSample(over_limit("max_json_mb", f"JSON too large: its {len(value):,} bytes are over"))
        try:
            return parse_json(self.string(value, "invalid JSON"), run.max_json_depth)
        except TooDeep as error:
            raise BadSample(Reason(f"invalid JSON: {error}", Obstacle("limit", "max_json_depth"))) from None
        except (ValueError, RecursionError) as error:
            raise BadSample(f"invalid JSON: {error}") from None

    def _unpacked_text(self, data: bytes) -> bytes:
        run = self.decoding.run
        return self.unpacked(data, "max_json_mb" if run.max_json_mb < run.max_sample_mb else "max_sample_mb")

    def _parsed_once(self, value: Any) -> Any:
        if not isinstance(value, bytes | str):
            return value
        if value not in self._parsed:
            self._parsed[value] = self.parsed(value)
        return self._parsed[value]

    def _is_json(self, name: str, value: bytes | str) -> bool:
        """A caption may start with a bracket too, so what counts is that it parses."""
        try:
            return isinstance(self._parsed_once(value), list | dict)
        except BadSample:
            if name.lower().rpartition(".")[2] in JSON_NAMES:
                raise
            return False
