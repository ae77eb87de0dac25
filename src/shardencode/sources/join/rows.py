"""The rows of a joined table, each with its key."""

from collections.abc import Callable, Iterator
from typing import Any

from shardencode.errors import UsageError, first_line
from shardencode.sources.any_table import table_rows
from shardencode.sources.base import Source
from shardencode.sources.csv import NoHeader
from shardencode.storage import Entry
from shardencode.wording import some

_USUAL_KEYS = ("key", "__key__")

Cells = dict[str, Any]


def keyed_rows(
    tables: Source, entry: Entry, key: str | None, wants: Callable[[str], bool]
) -> Iterator[tuple[Any, Cells]]:
    """Each row's key, and its other columns, of which some are not wanted. A row without a key is left out."""
    url, names = tables.store.url(entry.name), [key.lower()] if key else list(_USUAL_KEYS)
    column = None
    try:
        for row, problem in table_rows(tables, entry, names, lambda n, _: n.strip().lower() in names or wants(n)):
            if column is None:
                by_name = {name.strip().lower(): name for name in row}
                column = next((by_name[name] for name in names if name in by_name), None)
            if column is None:
                raise UsageError(f"{url} has no column {names[0]}: its columns are {some(row, 20)}.")
            if problem:
                raise UsageError(f"{url} has {problem}.")
            value = row.pop(column, None)
            if value is not None and value != "" and value == value:
                yield value, row
    except NoHeader as error:
        raise UsageError(
            f"{url} has no column {names[0]}: it starts with {error.first_line[:120]!r}.\n"
            "Set input.join_key to the column of the keys."
        ) from None
    except UsageError as error:  # Its ways out may be keys of another source.
        raise UsageError(f"{first_line(error)}\nCorrect the table, or input.join_key.") from None
