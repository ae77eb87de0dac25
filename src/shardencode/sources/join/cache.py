"""The index of a table that all shards share, in a file that the ranks of a node share."""

import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardencode.errors import Error
from shardencode.storage.cache import node_cache


class Database:
    """An index that is built when it is first asked. Without a name it is temporary, and this process's own.

    A named one stays open, so that deleting its file does no harm. If it is damaged, it is built again.
    """

    def __init__(self, url: str, write: Callable[[sqlite3.Connection], None], name: tuple[str, ...] = ()) -> None:
        """`name` is the table, its version, and which columns are held."""
        self.url, self._write, self._name = url, write, name
        self._connection: sqlite3.Connection | None = None
        self._lock, self._inode = threading.Lock(), 0

    def ask(self, query: str, *values: Any) -> list[Any]:
        with self._lock, self._explained():
            try:
                return (self._connection or self._open()).execute(query, values).fetchall()
            except (sqlite3.DatabaseError, FileNotFoundError):
                return self._open(is_damaged=True).execute(query, values).fetchall()

    def check(self) -> None:
        """SQLite reads a file that is cut inside its last page as if that ended in zeros."""
        [(size,)] = self.ask("SELECT page_size FROM pragma_page_size")
        with self._lock, self._explained(), suppress(FileNotFoundError):
            if self._name and self._path().stat().st_size % size:
                self._open(is_damaged=True)

    def _path(self) -> Path:
        return node_cache("joins") / f"{'.'.join(self._name)}.sqlite"

    def _open(self, *, is_damaged: bool = False) -> sqlite3.Connection:
        if not self._name:
            self._write(connection := _connect(""))
        else:
            path = self._path()
            with FileLock(path.with_name(f"{self._name[0]}.lock")):
                # Another rank may have built it again already.
                if not path.exists() or (is_damaged and path.stat().st_ino == self._inode):
                    self._build(path)
                self._inode, connection = path.stat().st_ino, _connect(f"{path.as_uri()}?immutable=1")
        weakref.finalize(self, connection.close)
        self._connection = connection
        return connection

    def _build(self, path: Path) -> None:
        """It takes the place of those for the table's other versions."""
        for old in set(path.parent.glob(f"{self._name[0]}.*.*")) - set(path.parent.glob(f"*.{self._name[1]}.*.sqlite")):
            old.unlink(missing_ok=True)
        partial = path.with_suffix(".partial")
        try:
            with closing(_connect(partial.as_uri())) as connection:
                self._write(connection)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise Error(
                f"cannot keep the index of {self.url} in {tempfile.gettempdir()}: {error}.\n"
                "Set TMPDIR to a local disk with room for it, and run again."
            ) from None


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, check_same_thread=False)
