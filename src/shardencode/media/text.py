"""Bytes to text and JSON, in the encodings that people's tools save."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any

GUESSED = "text that is not Unicode, guessed to be Windows-1252; if that is wrong, set input.encoding"
# Western text has accents here and there. Cyrillic, Greek and East Asian encodings have runs of high bytes.
# A statistical detector cannot stand in for this: captions are too short, and it refuses or misreads "£5" and "Über".
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|(?:[\x81-\x84][\x40-\xfc]){2}")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def decode(data: bytes, fallback: str | None = None) -> tuple[str, bool]:
    """The text, and whether its encoding was a guess. `fallback` is for what is not Unicode. Raises ValueError."""
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a mark.
    try:
        return data.decode(encoding), False
    except UnicodeDecodeError:
        if not encoding.startswith("utf-8"):
            raise ValueError(f"it starts as {encoding} and does not go on so") from None
    data = data.removeprefix(codecs.BOM_UTF8)
    if fallback is None and _NOT_WESTERN.search(data):
        raise ValueError('it is neither Unicode nor Windows-1252; name its encoding, as in input.encoding = "gbk"')
    return data.decode(fallback or "cp1252"), fallback is None


def lines(file: io.BufferedReader, fallback: str | None) -> Iterator[tuple[str, bool]]:
    """`decode`, a line at a time, with the line ends kept."""
    encoding = json.detect_encoding(file.peek(4))
    if not encoding.startswith("utf-8"):
        return ((line, False) for line in io.TextIOWrapper(file, encoding, newline=""))
    as_bytes = io.TextIOWrapper(file, "latin-1", newline="")
    return ((line, False) if line.isascii() else decode(line.encode("latin-1"), fallback) for line in as_bytes)


def parse_json(text: str, max_depth: int, **hooks: Any) -> Any:
    if text.count("[") + text.count("{") > max_depth:
        depth = 0
        for token in _JSON_TOKEN.finditer(text):
            first = text[token.start()]
            depth += (first in "[{") - (first in "]}")
            if depth > max_depth:
                raise ValueError(f"it is nested deeper than run.max_json_depth = {max_depth}")
    return json.loads(text, **hooks)
