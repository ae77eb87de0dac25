"""A table's rows by key, in SQLite, so that neither a lookup nor the memory grows with the table."""

import pickle
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from shardencode.errors import UsageError
from shardencode.sources.join.rows import Columns

_WHOLE_NUMBER = re.compile(r"0*([0-9]+?)(?:\.0+)?")
_LARGEST_EXACT_FLOAT = 2**53


def write_index(database: sqlite3.Connection, rows: Iterable[tuple[Any, Columns]], url: str) -> None:
    names: set[str] = set()

    def packed() -> Iterator[tuple[str, str, bytes]]:
        for key, row in rows:
            names.update(row)
            text = _key_text(key, url)
            yield _loosely(text), text, pickle.dumps(row)

    database.executescript(
        "PRAGMA journal_mode = OFF; CREATE TABLE rows (loose, key, row); CREATE TABLE columns (name);"
    )
    database.executemany("INSERT INTO rows VALUES (?, ?, ?)", packed())
    database.executemany("INSERT INTO columns VALUES (?)", zip(names))
    database.commit()
    try:
        database.execute("CREATE UNIQUE INDEX by_key ON rows (loose, key)")  # Last, since one sort is much faster.
    except sqlite3.IntegrityError:
        key, count = database.execute("SELECT key, count(*) FROM rows GROUP BY key HAVING count(*) > 1").fetchone()
        raise UsageError(
            f"{url} has {count:,} rows with the key {key!r}, and a sample can have only one.\n"
            "Remove the repeated rows or, if shards share keys, give input.join one table for each shard."
        ) from None
    database.commit()


class Index:
    """For one reading of one shard."""

    def __init__(self, database: sqlite3.Connection, url: str) -> None:
        self._database, self.url = database, url
        self._takers: dict[str, str] = {}
        self.columns = [name for (name,) in database.execute("SELECT name FROM columns")]

    def row(self, key: str) -> Columns | None:
        """The row with exactly this key or, failing that, the only one with the same number."""
        found = dict(self._database.execute("SELECT key, row FROM rows WHERE loose = ?", (_loosely(key),)))
        written = key if key in found or len(found) != 1 else next(iter(found))
        if written not in found:
            return None
        if (other := self._takers.setdefault(written, key)) != key:
            raise UsageError(
                f"the row {written!r} of {self.url} fits both the samples {other!r} and {key!r}.\n"
                "Store the table's keys as text, exactly as the samples have them, with a row for each."
            )
        return dict(pickle.loads(found[written]))

    def some_keys(self) -> list[str]:
        with closing(self._database.execute("SELECT key FROM rows LIMIT 3")) as keys:
            return [key for (key,) in keys]

    def close(self) -> None:
        self._database.close()


def _key_text(key: Any, url: str) -> str:
    if isinstance(key, str):
        return key.strip() if key.isascii() else key.strip().encode("utf-8", "backslashreplace").decode()
    if isinstance(key, float) and abs(key) >= _LARGEST_EXACT_FLOAT:
        raise UsageError(f"{url} holds the key {key} as a float, which has lost digits. Store the keys as text.")
    if isinstance(key, bytes):
        return key.decode("utf-8", "backslashreplace")
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


def _loosely(key: str) -> str:
    """Spreadsheets and pandas turn 000012 into 12 or 12.0."""
    found = _WHOLE_NUMBER.fullmatch(key)
    return found[1] if found else key
