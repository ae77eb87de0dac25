"""What a kind of media provides. media/kinds/ has a subclass for each."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from shardencode.media.containers import without_compression
from shardencode.media.fields import ABSENT, Fields, Names
from shardencode.options import Options


class Placement(NamedTuple):
    """Where a view lies in what was decoded."""

    shape: tuple[int, ...]  # Of the view, without its colours.
    size: tuple[int, int]  # The upright width and height of the original.
    left: int  # Of the crop, in resized pixels.
    top: int  # Likewise.
    cropped: float  # The share that is cut away.


class Decoder:
    """One field of one sample, as one kind. It does nothing until it is asked, and then does it once."""

    keys: ClassVar[type[Options]]  # Those that it adds to [input]. One has the name of the kind.
    usual_names: ClassVar[Names]  # The fields and extensions that hold this kind, best first.
    extensions: ClassVar[Names] = ()  # Of its files, if such a file makes a sample. Filters then judge it last.
    seekable_extensions: ClassVar[Names] = ()  # A large file of these comes as a `LargeFile`, and not as bytes.
    asked_by: ClassVar[str] = ""  # The key that makes a job read such files in place of pictures.
    stored: ClassVar[Mapping[str, str]] = {}  # The attribute that a stored `input.NAME` gives, by NAME.
    measures: ClassVar[Mapping[str, str]] = {}  # The attribute that a filter's `field` gives. It should be cheap.
    has_views: ClassVar[bool] = False  # It is made of pixels.
    has_frames: ClassVar[bool] = False  # Its views have a first axis of time, whose length varies.
    at_full_size: ClassVar[Names] = ()  # Those of `stored` that a smaller decoding would change.

    def __init__(self, fields: Fields, names: Names) -> None:
        # `fields` keeps this, and a circle would keep the pixels until the next garbage collection.
        self.fields: Fields = fields if isinstance(fields, weakref.ProxyType) else weakref.proxy(fields)
        self.names, self.input, self.run = names, fields.decoding.input, fields.decoding.run

    @classmethod
    def of(cls, fields: Fields, names: Names) -> Self:
        """The one that all readers of these fields share. Without names it takes a usual field."""
        found: Self | None = fields.decoders.get((cls, names))
        if found is None:
            found = fields.decoders[cls, names] = cls(fields, names)
        return found

    @property
    def value(self) -> Any:
        """What an encoder gets as `sample.KIND`. Raises BadSample."""
        raise NotImplementedError

    def view(self, view: Any) -> Any:
        """The array for a view, such as a `Pixels`. Equal views get the same one."""
        array = self.fields.views.get(view)
        if array is None:
            array = self.fields.views[view] = self.render(view)
        return array

    def render(self, view: Any) -> Any:
        raise NotImplementedError

    def value_in(self, view: Any) -> Any:
        """As `value`, of that view alone."""
        raise NotImplementedError

    def placement(self, view: Any) -> Placement:
        raise NotImplementedError

    @classmethod
    def is_asked_for(cls, input: Any) -> bool:
        """Whether this [input] makes it the kind of a sample's own file, in place of pictures."""
        return False

    @classmethod
    def check(cls, input: Any) -> None:
        """Raise UsageError if its keys are wrong."""

    @classmethod
    def require_library(cls) -> None:
        """Raise UsageError unless what decodes it is installed."""

    @classmethod
    def splits(cls, input: Any) -> bool:
        """Whether, with this [input], one record may be several samples."""
        return False

    def count_parts(self) -> int:
        """If so, how many, from a header alone. Each is then decoded by itself, with its `fields.part`."""
        return 1

    def found(self) -> Any:
        """The field as it was read, or ABSENT."""
        for name in self.names:
            if (value := self.named(name)) is not ABSENT:
                return value
        usual = () if self.names else _usual_among(self.usual_names, tuple(self.fields.values))
        return self.fields.values[usual[0]] if usual else ABSENT

    def named(self, name: str) -> Any:
        """`source` also names `source.png`."""
        value = self.fields.get(name, is_left_packed=True)
        if value is not ABSENT:
            return value
        by_name = {other.lower(): value for other, value in self.fields.values.items()}
        return next((by_name[full] for end in self.usual_names if (full := f"{name.lower()}.{end}") in by_name), ABSENT)

    def candidates(self) -> dict[str, Any]:
        """The sample's fields that have a usual name, best first."""
        values = self.fields.values
        return {name: values[name] for name in _usual_among(self.usual_names, tuple(values))}


@functools.lru_cache(maxsize=256)  # Nearly all samples of an input have the same names.
def _usual_among(usual: Names, names: Names) -> list[str]:
    if found := [name for name in names if without_compression(name).lower() in usual]:
        return sorted(
            found, key=lambda name: (name.lower() not in usual, usual.index(without_compression(name).lower()))
        )
    found = [name for name in names if name.lower().rpartition(".")[2] in usual]
    return found if len(found) == 1 else []  # A lone `photo.jpg` or `en.txt` will do.
