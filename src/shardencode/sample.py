"""A sample as a source reads it, and as an encoder sees it."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from PIL import Image

from shardencode.errors import BadSample, MissingField
from shardencode.media import containers, images
from shardencode.media.captions import lines_of, written_list
from shardencode.media.numbers import numbers
from shardencode.media.pixels import Pixels
from shardencode.media.text import TooDeep, decode, not_text, parse_json
from shardencode.options import RunOptions
from shardencode.reasons import Obstacle, Reason, over_limit
from shardencode.wording import some

IMAGE_NAMES = ("image", "img", *images.EXTENSIONS)
TEXT_NAMES = ("text", "txt", "caption", "captions", "prompt")
META_NAMES = ("json", "meta")
ABSENT: Any = object()
_DERIVED = {"key": "key", "text": "text", "meta": "meta", "image": "image_bytes", "image_sha256": "image_sha256"}


Dtype = Literal["float16", "float32", "float64", "uint8", "int8", "int16", "uint16", "int32", "int64"]


@dataclass(slots=True)
class Record:
    """One sample's fields, not yet decoded."""

    key: str  # Unique in the shard.
    fields: dict[str, Any]  # By extension or column.
    position: float = 0.0  # How much of the shard has been read with it, from 0 to 1.
    problem: Reason | str | None = None  # Why the source knows it to be bad. Plain text is a fault in the data.
    place: str | None = None  # Where to look in the input, if the key does not say.
    filtered: str | None = None  # The name under which a source or a filter leaves it out on purpose.
    _checksum: bytes | None = None  # Kept, once the fields are dropped.

    def checksum(self) -> bytes:
        """Of the key and the fields as they were read. Receipts hold these, so it must never change."""
        if self._checksum:
            return self._checksum
        checksum = new_checksum()
        _feed(checksum, [self.key.encode("utf-8", "backslashreplace"), self.fields])
        return checksum.digest()

    def drop_fields(self) -> None:
        self._checksum, self.fields = self.checksum(), {}

    @property
    def nbytes(self) -> int:
        return weigh(self.fields)


def new_checksum() -> "hashlib._Hash":
    """It guards against accidents only, and SHA-1 is the fastest that Python has."""
    return hashlib.sha1(usedforsecurity=False)


def _feed(checksum: "hashlib._Hash", value: Any) -> None:
    if isinstance(value, dict | list):
        checksum.update(b"[%d" % len(value))
        for item in (part for pair in value.items() for part in pair) if isinstance(value, dict) else value:
            _feed(checksum, item)
        return
    if not isinstance(value, bytes):
        value = value.tobytes() if hasattr(value, "tobytes") else ascii(value).encode()
    checksum.update(b" %d:" % len(value))
    checksum.update(value)


def weigh(value: Any) -> int:
    if isinstance(value, (bytes, str)):
        return len(value)
    if not isinstance(value, (dict, list)):
        return getattr(value, "nbytes", 8)
    total = 0
    for item in value.values() if isinstance(value, dict) else value:
        kind = type(item)  # This runs for every sample, and a call for each item would be most of its time.
        total += len(item) if kind is str or kind is bytes else 8 if kind is int or kind is float else weigh(item)
    return total


@dataclass(frozen=True)
class Decoding:
    """How a job reads the three usual fields."""

    image: str | None  # The image's field, if it is not a usual one.
    text: str | None  # The caption's, likewise.
    meta: str | None  # The JSON object's, likewise.
    encoding: str | None  # For text that is not Unicode.
    missing_text_is_empty: bool  # Or else the sample is bad.
    orient: bool  # Turn images upright.
    on_white: bool  # Lay transparency on white.
    fast: bool  # Resize in 8 bits.
    draft: int | None  # The short side down to which a JPEG may be decoded.
    run: RunOptions  # For its limits.
    caption_hint: str | None = None  # Where captions come from, if not from the sample's fields.
    apply_icc: bool = False  # Convert to sRGB.
    root_name: str | None = None  # That of the input's folder, if each image's folder is its label.


class Sample:
    """What `Encoder.prepare` is given. `key`, `fields`, `image`, `text` and `meta` are public."""

    def __init__(self, record: Record, decoding: Decoding) -> None:
        self.key = record.key
        self.fields = record.fields
        self.notes: Counter[str] = Counter()
        self.resized: dict[Pixels, Any] = {}
        self._decoding = decoding

    @property
    def image(self) -> Image.Image:
        """Upright 8-bit RGB, decoded once for all encoders: copy it before changing it in place."""
        return self.decoded.image

    @cached_property
    def text(self) -> str:
        return self.caption(None)

    def caption(self, field: str | None) -> str:
        """The one in that field, which is written as `input.text` is. Of a list it is the first."""
        value = self._caption_field(field)
        if isinstance(value, list) and value and isinstance(self._find(field or self._decoding.text, TEXT_NAMES), str):
            self.notes["list of captions in a cell, of which the first was taken"] = 1
        return self._as_caption((value[0] if value else None) if isinstance(value, list) else value, field)

    def captions(self, field: str | None) -> list[str]:
        """Every caption of a list, or every line of a text that is not blank. There is at least one."""
        value = self._caption_field(field)
        if not isinstance(value, list):
            value = lines_of(self._as_caption(value, field))
        return [self._as_caption(each, field) for each in [each for each in value if each is not None] or [None]]

    def _caption_field(self, field: str | None) -> Any:
        value = self._find(field or self._decoding.text, TEXT_NAMES)
        listed = written_list(value) if isinstance(value, str) else None
        return listed if listed is not None else value

    def _as_caption(self, value: Any, field: str | None) -> str:
        if value is ABSENT or value is None or value != value:  # pandas writes a missing value as NaN.
            if not self._decoding.missing_text_is_empty:
                raise self._lacks_caption(field)
            self.notes["missing caption taken as empty"] = 1
            return ""
        if isinstance(value, dict | list):
            raise BadSample("caption is not text: set input.text to the part that is, as in json.caption")
        text = (self._string(value, "undecodable caption") if isinstance(value, bytes) else str(value)).rstrip()
        if isinstance(value, bytes) and text[:1] == "[" and written_list(text):
            self.notes['caption file that looks like a list, taken whole; input.text = "txt.0" takes the first'] = 1
        if len(text) > self._decoding.run.max_caption_chars:
            raise BadSample(over_limit("max_caption_chars", f"caption too long: its {len(text):,} characters are over"))
        if not text.strip():
            self.notes["empty caption"] = 1
        # Half an emoji, cut by a scraper, is legal in JSON and fatal to a tokenizer.
        return text.replace("\r\n", "\n").encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    @cached_property
    def meta(self) -> dict[str, Any]:
        value = self._find(self._decoding.meta, META_NAMES)
        if value is ABSENT and self._decoding.meta:
            raise self.lacks("missing metadata", "input.meta")
        value = self._parsed(value)
        if value is ABSENT or value is None:
            return {}
        if not isinstance(value, dict):
            raise BadSample(f"invalid JSON: it holds a {type(value).__name__}, not an object")
        return value

    @cached_property
    def image_bytes(self) -> bytes:
        value = self._find(self._decoding.image, IMAGE_NAMES)
        if isinstance(value, dict):
            value = value.get("bytes")
        if isinstance(value, str):
            value = containers.base64_image(value)
        if not isinstance(value, bytes):
            raise self.lacks("missing image", "input.image")
        return self._unpacked(value)

    @property
    def image_sha256(self) -> str:
        return hashlib.sha256(self.image.tobytes()).hexdigest()

    @cached_property
    def image_size(self) -> tuple[int, int]:
        """The upright width and height, from the image's header alone."""
        return images.image_size(
            self.image_bytes, orient=self._decoding.orient, max_pixels=self._decoding.run.max_pixels
        )

    @cached_property
    def decoded(self) -> images.Decoded:
        how = self._decoding
        decoded = images.decode_image(
            self.image_bytes,
            orient=how.orient,
            on_white=how.on_white,
            max_pixels=how.run.max_pixels,
            draft=how.draft,
            apply_icc=how.apply_icc,
        )
        if decoded.note:
            self.notes[decoded.note] = 1
        return decoded

    def pixels(self, pixels: Pixels) -> Any:
        if pixels not in self.resized:
            method = pixels.in_8_bits() if self._decoding.fast else pixels
            deferred = self._decoding.run.resize_on_device and method.is_float
            self.resized[pixels] = method.defer(self.decoded) if deferred else method.apply(self.decoded)
        return self.resized[pixels]

    def field(self, name: str) -> Any:
        """A field by name, a value inside one as in `json.caption`, or ABSENT."""
        if name in self.fields:
            return self.fields[name]
        for field, value in self.fields.items():
            if field.lower() == name.lower():
                return value
        if (packed := self._compressed((name.lower(),))) is not ABSENT:
            return packed
        if name == "label" and self._decoding.root_name is not None:
            return FolderName(self.key.rpartition("/")[0].rpartition("/")[2] or self._decoding.root_name)
        outer, _, inner = name.rpartition(".")
        holder = self.field(outer) if outer else None
        if inner.isdigit() and isinstance(holder, bytes | str) and not self._is_json(outer, holder):
            text = self._string(holder, "undecodable caption") if isinstance(holder, bytes) else holder
            holder = written_list(text) or lines_of(text)
        holder = self._parsed(holder)
        if isinstance(holder, list) and inner.isdigit() and int(inner) < len(holder):
            return holder[int(inner)]
        return holder.get(inner, ABSENT) if isinstance(holder, dict) else ABSENT

    def lacks(self, reason: str, setting: str, other_way: str = "") -> BadSample:
        return MissingField(f"{reason}: the sample has the fields {some(self.fields, 20)}; set {setting}{other_way}")

    def _lacks_caption(self, field: str | None) -> BadSample:
        other_way = ', or input.missing_text = "empty"'
        if field:
            return self.lacks(f"missing caption {field}", "the encoder's caption", other_way)
        if self._decoding.caption_hint:
            return MissingField(f"missing caption: {self._decoding.caption_hint}{other_way} for a new output")
        return self.lacks("missing caption", "input.text", other_way)

    def _find(self, chosen: str | None, usual: Collection[str]) -> Any:
        if chosen:
            return self.field(chosen)
        by_name = {name.lower(): value for name, value in self.fields.items()}
        for name in usual:
            if name in by_name:
                return by_name[name]
        # A lone `photo.jpg` or `en.txt` is still the image or the caption.
        found = [value for name, value in by_name.items() if name.rpartition(".")[2] in usual]
        return found[0] if len(found) == 1 else self._compressed(usual)

    def _compressed(self, names: Collection[str]) -> Any:
        """A field such as `txt.gz` stands in for `txt`."""
        for field, value in self.fields.items():
            plain = containers.without_compression(field)
            if plain is not field and plain.lower() in names and isinstance(value, bytes):
                return self._unpacked(value)
        return ABSENT

    def _unpacked(self, data: bytes) -> bytes:
        if opener := containers.decompressor(data):
            return containers.decompressed(data, opener, self._decoding.run.max_sample_mb << 20)
        return data

    def _is_json(self, name: str, value: bytes | str) -> bool:
        """A caption may start with a bracket too, so what counts is that it parses."""
        try:
            return isinstance(self._parsed(value), list | dict)
        except BadSample:
            if name.lower().rpartition(".")[2] in META_NAMES:
                raise
            return False

    def _parsed(self, value: Any) -> Any:
        if not isinstance(value, bytes | str):
            return value
        run, value = self._decoding.run, self._unpacked(value) if isinstance(value, bytes) else value
        if len(value) > run.max_json_mb << 20:
            raise BadSample(over_limit("max_json_mb", f"JSON too large: its {len(value):,} bytes are over"))
        try:
            text = self._string(value, "invalid JSON") if isinstance(value, bytes) else value
            return parse_json(text, run.max_json_depth)
        except TooDeep as error:
            raise BadSample(Reason(f"invalid JSON: {error}", Obstacle("limit", "max_json_depth"))) from None
        except (ValueError, RecursionError) as error:
            raise BadSample(f"invalid JSON: {error}") from None

    def _string(self, data: bytes, reason: str) -> str:
        data = self._unpacked(data)
        if data.startswith(containers.LFS_POINTER):
            raise BadSample(f"Git LFS pointer: its caption or JSON is {containers.LFS_ADVICE}")
        try:
            return decode(data, self._decoding.encoding)
        except UnicodeDecodeError as error:
            name = next((name for name, value in self.fields.items() if value is data), "a field")
            raise BadSample(f"{reason}: {not_text(name, error)}") from None


class FolderName(str):
    """A label that is only the name of the image's folder."""


def passed_through(sample: Sample, reference: str, dtype: str | None = None, default: Any = None) -> Any:
    """The value of an `input.` reference."""
    name = reference.removeprefix("input.")
    value = getattr(sample, _DERIVED[name]) if name in _DERIVED else sample.field(name)
    if isinstance(value, FolderName):  # A job that stores class numbers has a default for samples without one.
        value = default if dtype and default is not None and not value.isdigit() else str(value)
    if default is not None and (value is ABSENT or value is None):
        value = default
    if value is ABSENT:
        raise sample.lacks(f"missing field {name}", "its value or default in output.fields")
    return value if dtype is None else numbers(value, dtype, name)


def reasons(skipped: Iterable[Sequence[str]]) -> Counter[str]:
    """Skipped samples, each a key and a reason, counted by the part of the reason before its colon."""
    return Counter(reason.partition(":")[0] for _, reason in skipped)
