"""Bytes to text and JSON."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


class TooDeep(ValueError):
    """JSON that is nested past the limit."""


def decode(data: bytes, encoding: str | None = None) -> str:
    """As a byte-order mark says, or else `encoding`, or else as UTF-8. Raises UnicodeDecodeError."""
    return data.decode(_codec(data, encoding))


def lines(file: io.BufferedReader, encoding: str | None) -> Iterator[str]:
    """`decode`, a line at a time, with the line ends kept."""
    return io.TextIOWrapper(file, _codec(file.peek(4), encoding), newline="")


def not_text(name: str, error: UnicodeDecodeError) -> str:
    """What to tell the user of an input that `decode` refused."""
    codec = "in the encoding that is set" if error.encoding == "charmap" else error.encoding.upper()
    return f'{name} is not {codec}; name its encoding, as in input.encoding = "cp1252" or "gbk"'


def _codec(start: bytes, encoding: str | None) -> str:
    found = json.detect_encoding(start)
    return found if found in _MARKED else encoding or found


def parse_json(text: str, max_depth: int, **hooks: Any) -> Any:
    if text.count("[") + text.count("{") > max_depth:
        depth = 0
        for token in _JSON_TOKEN.finditer(text):
            first = text[token.start()]
            depth += (first in "[{") - (first in "]}")
            if depth > max_depth:
                raise TooDeep(f"it is nested deeper than run.max_json_depth = {max_depth}")
    return json.loads(text, **hooks)
