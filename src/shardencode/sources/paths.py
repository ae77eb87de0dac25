"""Finding the files that the cells of a table name."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from shardencode.media.containers import is_base64_image
from shardencode.media.fields import ADDRESSES, DOWNLOAD_FIRST
from shardencode.secrecy import without_credentials
from shardencode.sources.files import extension
from shardencode.storage import Entry, Store

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def cell_of(row: Mapping[str, Any], name: str) -> Any:
    """That of a column in any letter case, or a part of one, as in `images.0`. A list of one item is that item."""
    spelled = (cell for column, cell in row.items() if column.strip().lower() == name.lower())
    cell = row[name] if name in row else next(spelled, None)
    outer, _, inner = name.rpartition(".")
    if cell is None and outer:
        holder = cell_of(row, outer)
        items = holder if isinstance(holder, list) else [holder]
        if inner.isdigit():
            cell = items[int(inner)] if int(inner) < len(items) else None
        elif isinstance(holder, dict):
            cell = holder.get(inner)
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


class Paths:
    """Those that start at one store. With `lists`, a remote folder is listed once, to spare a request a file."""

    def __init__(self, store: Store, extensions: Collection[str], *, lists: bool) -> None:
        self.store, self._extensions, self._lists = store, extensions, lists and store.remote and store.can_list
        self._listed: dict[str, dict[str, Entry]] = {}
        self._by_stem: dict[str, dict[str, list[Entry]]] = {}

    def path_in(self, cell: Any) -> str | None:
        """None for a cell that is empty, or holds the file itself."""
        path = cell.get("path") if isinstance(cell, dict) and not cell.get("bytes") else cell
        if type(path) not in (str, int) or not (path := str(path).strip()) or is_base64_image(path):
            return None
        return tidy(without_credentials(path.removeprefix(f"{self.store.root}/")) if "://" in path else path)

    def find(self, path: str) -> Entry | None:
        """Also if its accents are spelled as macOS does, its folder has moved, or it lacks its extension."""
        if "://" in path or "\0" in path:
            return None
        if entry := self.stat(path):
            return entry
        spellings = [unicodedata.normalize(form, path) for form in ("NFC", "NFD")]
        if _ABSOLUTE.match(path) and (root := f"/{posixpath.basename(self.store.root)}/") in path:
            spellings.append(path.rpartition(root)[2])
        found = (self.stat(spelling) for spelling in spellings if spelling != path)
        return next(filter(None, found), None) or self._with_extension(path)

    def why_missing(self, path: str) -> str:
        if path.startswith(ADDRESSES):
            return f"{path[:200]} is an address, so {DOWNLOAD_FIRST}"
        if _ABSOLUTE.match(path):
            return (
                f"{path[:200]} does not exist. The path is absolute, so set input.root to a folder with the name "
                "of one on it, or make it relative"
            )
        lacking = "" if extension(path) else ", with or without an extension"
        return f"{path[:200]} is not in {self.store.root}{lacking}. Set input.root to the folder where paths start"

    def stat(self, path: str) -> Entry | None:
        return self._listing(posixpath.dirname(path)).get(path) if self._lists else self.store.stat(path)

    def _listing(self, folder: str) -> dict[str, Entry]:
        if folder not in self._listed:
            self._listed[folder] = {entry.name: entry for entry in self.store.list(folder, recursive=False)}
        return self._listed[folder]

    def _with_extension(self, path: str) -> Entry | None:
        """If just one file fits. An id that is a number has lost the zeros that it has in a file's name."""
        folder, name = posixpath.split(path)
        if extension(name) in self._extensions or not self.store.can_list or _ABSOLUTE.match(path) or ".." in folder:
            return None
        if folder not in self._by_stem:
            by_stem = defaultdict(list)
            for entry in self._listing(folder).values():
                if extension(entry.name) in self._extensions:
                    by_stem[_unpadded(posixpath.basename(entry.name).rpartition(".")[0])].append(entry)
            self._by_stem[folder] = by_stem
        found = self._by_stem[folder].get(_unpadded(name), [])
        return found[0] if len(found) == 1 else None


def _unpadded(stem: str) -> str:
    return stem.lstrip("0") if stem.isdigit() else stem


def tidy(path: str) -> str:
    return path if "://" in path else posixpath.normpath(path.replace("\\", "/"))


def composed(name: str) -> str:
    """macOS spells accents in file names as two characters, and editors as one."""
    return unicodedata.normalize("NFC", name)
