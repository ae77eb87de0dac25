"""A table's rows by key, in SQLite, so that neither a lookup nor the memory grows with the table."""

import pickle
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardencode.errors import UsageError
from shardencode.sources.join.cache import Database
from shardencode.sources.join.rows import Cells
from shardencode.sources.pieces import whole_name

_WHOLE_NUMBER = re.compile(r"(?<![^/])([0-9]++)(?:\.0++)?(?![^/])")
_BEFORE_FORMULA = re.compile(r"(?<![^/])'+(?=\s*[-=+@\uff0d\uff1d\uff0b\uff20])")
_LARGEST_EXACT_FLOAT = 2**53


def write_index(
    database: sqlite3.Connection,
    rows: Iterable[tuple[Any, Cells]],
    url: str,
    wants: Callable[[str], bool],
    by_shard: bool,
) -> None:
    """With `by_shard`, a column `shard` is part of the key, which is then SHARD/KEY as `export` writes it."""
    is_wanted: dict[str, bool] = {}

    def packed() -> Iterator[tuple[str, str, bytes]]:
        for key, row in rows:
            if not row.keys() <= is_wanted.keys():
                is_wanted.update({name: wants(name) for name in row})
            text = _key_text(key, url)
            if by_shard and row.get("shard") not in (None, ""):
                text = f"{_key_text(row['shard'], url)}/{text}"
            text = whole_name(text)
            yield _loosely(text), text, pickle.dumps({name: cell for name, cell in row.items() if is_wanted[name]})

    database.executescript(
        "PRAGMA journal_mode = OFF; CREATE TABLE rows (loose, key, row); CREATE TABLE columns (name, is_held);"
    )
    database.executemany("INSERT INTO rows VALUES (?, ?, ?)", packed())
    database.executemany("INSERT INTO columns VALUES (?, ?)", is_wanted.items())
    database.commit()
    try:
        database.execute("CREATE UNIQUE INDEX by_key ON rows (loose, key)")  # Last, since one sort is much faster.
    except sqlite3.IntegrityError:
        key, count = database.execute("SELECT key, count(*) FROM rows GROUP BY key HAVING count(*) > 1").fetchone()
        raise UsageError(
            f"{url} has {count:,} rows with the key {key!r}, and a sample can have only one.\n"
            "Remove the repeated rows or, if shards share keys, add a column `shard` with their names."
        ) from None
    database.commit()


class RowIndex:
    """For one reading of one shard."""

    def __init__(self, database: Database, prefixes: list[str]) -> None:
        """`prefixes` are what `export` may have put before the shard's keys."""
        database.check()
        self._database, self.url = database, database.url
        self._takers: dict[str, str] = {}
        self.columns: dict[str, bool] = dict(database.ask("SELECT name, is_held FROM columns"))
        # `pics/a.jpg` may be a key itself, so a prefix comes first only if all the table's keys have it.
        ends = [database.ask(f"SELECT {end}(loose) FROM rows")[0][0] or "" for end in ("min", "max")]
        shared = [prefix for prefix in prefixes if all(end.startswith(_loosely(prefix)) for end in ends)]
        query = "SELECT 1 FROM rows WHERE loose > ?1 AND loose < ?1 || char(1114111) LIMIT 1"
        self._prefixes = [*shared, "", *(p for p in prefixes if p not in shared and database.ask(query, _loosely(p)))]

    def row(self, key: str) -> Cells | None:
        """The row with exactly this key or, failing that, the only one with the same number."""
        for whole in (prefix + key for prefix in self._prefixes):
            found = dict(self._database.ask("SELECT key, row FROM rows WHERE loose = ?", _loosely(whole)))
            if (written := whole if whole in found or len(found) != 1 else next(iter(found))) in found:
                break
        else:
            return None
        if (other := self._takers.setdefault(written, key)) != key:
            raise UsageError(
                f"the row {written!r} of {self.url} fits both the samples {other!r} and {key!r}.\n"
                "Store the table's keys as text, exactly as the samples have them, with a row for each."
            )
        return dict(pickle.loads(found[written]))

    def some_keys(self) -> list[str]:
        return [key for (key,) in self._database.ask("SELECT key FROM rows LIMIT 3")]


def _key_text(key: Any, url: str) -> str:
    if isinstance(key, str):
        return key.strip() if key.isascii() else key.strip().encode("utf-8", "backslashreplace").decode()
    if isinstance(key, float) and abs(key) >= _LARGEST_EXACT_FLOAT:
        raise UsageError(f"{url} holds the key {key} as a float, which has lost digits. Store the keys as text.")
    if isinstance(key, bytes):
        return key.decode("utf-8", "backslashreplace")
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


def _loosely(key: str) -> str:
    """Spreadsheets and pandas turn 000012 into 12 or 12.0, and text that is no formula gets an apostrophe."""
    key = _BEFORE_FORMULA.sub("", key) if "'" in key else key
    return _WHOLE_NUMBER.sub(lambda found: found[1].lstrip("0") or "0", key.strip())
