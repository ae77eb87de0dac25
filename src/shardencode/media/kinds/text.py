"""Captions."""

import contextlib
from functools import cached_property
from typing import Any, ClassVar, Literal

from shardencode.errors import BadSample, MissingField, UsageError
from shardencode.media.captions import lines_of, written_list
from shardencode.media.containers import without_compression
from shardencode.media.decoder import Decoder
from shardencode.media.fields import ABSENT
from shardencode.options import Options


class TextKeys(Options):
    """In [input]."""

    text: str | list[str] | None = None  # The caption's field or, of a list, the first that a sample has.
    encoding: str | None = None  # Of text that has no byte-order mark, in place of UTF-8.
    missing_text: Literal["skip", "empty"] = "skip"  # What to do with a sample without a caption.


class TextDecoder(Decoder):
    """A field may hold one caption, a list of them, or one on each line."""

    keys: ClassVar = TextKeys
    usual_names: ClassVar = ("text", "txt", "caption", "captions", "prompt")
    stored: ClassVar = {"text": "value"}
    measures: ClassVar = {"text": "value", "text.length": "length"}

    @cached_property
    def value(self) -> str:
        """Of a list it is the first."""
        value = _listed(chosen := self._chosen())
        if isinstance(value, list) and value and isinstance(chosen, str):
            self.fields.notes["list of captions in a cell, of which the first was taken"] = 1
        return self._caption((value[0] if value else None) if isinstance(value, list) else value)

    @property
    def length(self) -> int:
        return len(self.value.strip())

    @property
    def every(self) -> list[str]:
        """Every caption of a list, or every line of a text that is not blank. There is at least one."""
        value = _listed(self._chosen())
        if not isinstance(value, list):
            value = lines_of(self._caption(value))
        return [self._caption(each) for each in [each for each in value if each is not None] or [None]]

    def _chosen(self) -> Any:
        if len(self.names) == 1:
            return self.found()
        if not self.names:
            return self._undisputed()
        blank = ABSENT
        for name in self.names:
            if not _is_missing(value := self.named(name)):
                if any(self._words(value)):
                    self.fields.notes[f"caption taken from {name}"] = 1
                    return value
                blank = value  # A table's empty cell leaves the choice to the next.
        return blank

    def _undisputed(self) -> Any:
        found = [(name, value) for name, value in self.candidates().items() if not _is_missing(value)]
        for name, value in found[1:]:
            first, ours, theirs = without_compression(found[0][0]), self._words(found[0][1]), self._words(value)
            if ours != theirs:
                other = without_compression(name)
                dots = ["." * isinstance(each, bytes) for each in (found[0][1], value)]  # Those are files.
                raise UsageError(
                    f"the sample {self.fields.key} has two captions: {dots[0]}{first} is {' '.join(ours)[:60]!r}, "
                    f"and {dots[1]}{other} is {' '.join(theirs)[:60]!r}.\n"
                    f'Set input.text = "{first}" or "{other}". With ["{other}", "{first}"], a sample gives the first '
                    "that it has."
                )
        return found[0][1] if found else ABSENT

    def _words(self, value: Any) -> list[str]:
        """What two captions are compared by."""
        if isinstance(value := _listed(value), list):
            return [word for each in value if each is not None for word in self._words(each)]
        with contextlib.suppress(BadSample):
            value = self.fields.string(value, "") if isinstance(value, bytes) else value
        return str(value)[: self.run.max_caption_chars].split()

    def _caption(self, value: Any) -> str:
        notes = self.fields.notes
        if _is_missing(value):
            if self.input.missing_text != "empty":
                raise self._missing()
            notes["missing caption taken as empty"] = 1
            return ""
        if isinstance(value, dict | list):
            raise BadSample("caption is not text: set input.text to the part that is, as in json.caption")
        text = self.fields.string(value, "undecodable caption") if isinstance(value, bytes) else str(value)
        text = self.fields.within_caption_limit(text.rstrip())
        if isinstance(value, bytes) and text[:1] == "[" and written_list(text):
            notes['caption file that looks like a list, taken whole; input.text = "txt.0" takes the first'] = 1
        if not text:
            notes["empty caption"] = 1
        text = text.replace("\r\n", "\n")
        # Half an emoji, cut by a scraper, is legal in JSON and fatal to a tokenizer.
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _missing(self) -> MissingField:
        decoding, other_way = self.fields.decoding, ', or input.missing_text = "empty"'
        if self.names != decoding.names("text"):
            return self.fields.lacks(f"missing caption {' or '.join(self.names)}", f"the encoder's caption{other_way}")
        if decoding.caption_hint:
            other_way = f" to one of them, or {decoding.caption_hint}{other_way} for a new output"
        return self.fields.lacks("missing caption", f"input.text{other_way}")


def _is_missing(value: Any) -> bool:
    return value is ABSENT or value is None or value != value  # pandas writes a missing value as NaN.


def _listed(value: Any) -> Any:
    listed = written_list(value) if isinstance(value, str) else None
    return value if listed is None else listed
