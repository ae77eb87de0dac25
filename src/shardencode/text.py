"""Bytes to text and JSON, in the encodings that people's tools save."""

import codecs
import io
import json
import re
import signal
from collections.abc import Iterator
from typing import Any

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]
# Western text has accents here and there. Cyrillic, Greek and East Asian encodings have runs of high bytes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|(?:[\x81-\x84][\x40-\xfc]){2}")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def sniff(start: bytes) -> tuple[str, int]:
    """The Unicode encoding that these first bytes show, and the length of its byte-order mark."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding, len(mark)
    head = start[:64]
    if len(head) > 1 and b"\0" in head:
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 > min(even, odd):
            return ("utf-16-be" if even > odd else "utf-16-le"), 0
    return "utf-8", 0


def decode(data: bytes, fallback: str | None = None) -> tuple[str, bool]:
    """The text, and whether it needed an encoding that the bytes do not show. Raises ValueError."""
    encoding, mark = sniff(data)
    try:
        return data[mark:].decode(encoding), False
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise ValueError(f"it starts as {encoding} and does not go on so") from None
    if fallback is None and _NOT_WESTERN.search(data):
        raise ValueError('it is neither Unicode nor Windows-1252; name its encoding, as in input.encoding = "gbk"')
    return data[mark:].decode(fallback or "cp1252"), True


def lines(file: io.BufferedReader, fallback: str | None) -> Iterator[tuple[str, bool]]:
    """`decode`, a line at a time, with the line ends kept."""
    encoding, mark = sniff(file.peek(64))
    file.read(mark)
    if encoding != "utf-8":
        for line in io.TextIOWrapper(file, encoding, newline=""):
            yield line, False
    else:
        for line in io.TextIOWrapper(file, "latin-1", newline=""):
            yield (line, False) if line.isascii() else decode(line.encode("latin-1"), fallback)


def parse_json(text: str, max_depth: int, **hooks: Any) -> Any:
    if text.count("[") + text.count("{") > max_depth:
        depth = 0
        for token in _JSON_TOKEN.finditer(text):
            first = text[token.start()]
            depth += (first in "[{") - (first in "]}")
            if depth > max_depth:
                raise ValueError(f"it is nested deeper than run.max_json_depth = {max_depth}")
    return json.loads(text, **hooks)


def printable(text: str) -> str:
    """One line that a terminal shows as it is."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def time_text(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:,}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ending_text(exit_code: int) -> str:
    """How a process ended, from the code that Python gives for it."""
    return f"exit code {exit_code}" if exit_code >= 0 else signal.Signals(-exit_code).name
