"""A manifest as a CSV or TSV table."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from shardencode.errors import UsageError
from shardencode.media.kinds import KINDS
from shardencode.sources.json_list import JsonListSource, path_spellings
from shardencode.sources.rows import squashed

log = logging.getLogger(__name__)

SEPARATORS = (",", "\t", ";", "|")
_LINES_TO_SNIFF = 50


class NoHeader(UsageError):
    """No line at the table's start names an image or a caption."""

    first_line = ""  # The first that is not blank.


class CsvSource(JsonListSource):
    """`type = "csv"`."""

    columns: list[str] | None = None  # Their names, for a table without a header.
    separator: str | None = None  # Unset, it is found.
    quotes: bool | None = None  # Whether quotes enclose cells. Unset, that is checked.

    def check(self) -> None:
        super().check()
        if self.separator is not None and len(self.separator) != 1:
            raise UsageError(f'{self.where}.separator must be one character, such as ";" or "\\t".')

    def entries(self, known: Iterable[str] = ()) -> Iterator[tuple[dict[str, Any], str | None]]:
        lines = self.lines()
        start = list(itertools.islice(lines, _LINES_TO_SNIFF))
        separator, skipped, header = self._dialect(start, known)
        names = self.columns or header
        twice = [name for name, count in Counter(name.lower() for name in names if name).items() if count > 1]
        if twice:
            raise UsageError(f"{self.path} has two columns named {twice[0]}. Rename one.")
        reader = self._reader(itertools.chain(start[skipped:], lines), separator, strict=True)
        line = skipped + 1
        try:
            for cells in reader:
                trimmed = [cell.strip() for cell in cells]
                if self.quotes is None and any("\n" in cell and self._holds_rows(cell, separator) for cell in cells):
                    raise UsageError(
                        f"{self.path}, line {line}, opens a quote that takes in the rows below it.\n"
                        "Set input.quotes = false if quotes are part of the text, or true if that is one cell."
                    )
                if any(trimmed) and trimmed != header:
                    yield self._entry(names, trimmed, separator, line)
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{self.path}, line {line}, cannot be read: {error}.\n"
                "Correct its quotes, or set input.quotes = false if they are part of the text."
            ) from None

    def _entry(
        self, names: list[str], cells: list[str], separator: str, line: int
    ) -> tuple[dict[str, Any], str | None]:
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        named = max(at for at, name in enumerate(names, 1) if name)
        if any(cells[named:]):
            return fields, f"too many cells: line {line} has more than {named}; put text with {separator!r} in quotes"
        return fields, None

    def _dialect(self, start: list[str], further: Iterable[str]) -> tuple[str, int, list[str]]:
        """The separator, how many lines stand before the data, and the header's cells."""
        separators = (self.separator,) if self.separator else SEPARATORS
        names = (
            *path_spellings(None, self.kind),
            *KINDS["text"].usual_names,
            *(self.columns or ()),
            self.own_column,
            *self.file_fields,
            *self.named("text"),
            *further,
        )
        known = {_name_in(name) for name in names if name}
        candidates = []
        for number, line in enumerate(start):
            for separator in separators:
                cells = [cell.strip() for cell in next(self._reader([line], separator), [])]
                if score := len(known & set(map(_name_in, cells))):
                    is_doubtful = not self._heads_images(cells, start[number + 1 :], separator)
                    candidates.append((is_doubtful, number, -score, -len(cells), separator, cells))
        if candidates:  # The first that stands above image paths, or else the first: a caption may read "text, image".
            _, number, _, _, separator, cells = min(candidates)
            # Without a header, a caption that happens to read "image" must not be taken for one.
            if not self.columns or {_name_in(cell) for cell in cells if cell} <= known:
                if any(line.strip() for line in start[:number]):
                    log.info("%s: the header is on line %d, and the lines above it are left out", self.path, number + 1)
                return separator, number + 1, cells
        if not self.columns:
            first = next((line.strip() for line in start if line.strip()), "")
            error = NoHeader(
                f"{self.path} has no header that names an image or a caption; it starts with {first[:80]!r}.\n"
                'Set input.image and input.text to its columns, or input.columns = ["image", "caption"] if it has none.'
            )
            error.first_line = first
            raise error
        width = len(self.columns)
        return max(separators, key=lambda s: sum(len(cells) == width for cells in self._reader(start, s))), 0, []

    def _heads_images(self, header: list[str], below: list[str], separator: str) -> bool:
        names = {name for chosen in (self.own_column, *self.file_fields) for name in path_spellings(chosen, self.kind)}
        row: list[str] = next((cells for cells in self._reader(below, separator) if any(cells)), [])
        return any(
            _name_in(name) in names and self.kind_of(cell.strip()) for name, cell in zip(header, row, strict=False)
        )

    def _holds_rows(self, cell: str, separator: str) -> bool:
        """Whether a cell of several lines looks like rows between two stray quotes."""
        parts = [part.strip() for line in cell.splitlines() if separator in line for part in line.split(separator)]
        return bool(parts) and (separator == "\t" or any(map(self.kind_of, parts)))

    def _reader(self, lines: Iterable[str], separator: str, strict: bool = False) -> Any:
        csv.field_size_limit(1 << 24)
        quoting: Any = csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=separator != " ", strict=strict)


def _name_in(cell: str) -> str:
    """A cell that holds a separator, or ends as a sentence does, is no other spelling of a column's name."""
    return squashed(cell) if re.fullmatch(r"\w+([ -]\w+)*", cell) else cell.lower()
