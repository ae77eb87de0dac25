"""A list of images and their captions, as JSON or JSON Lines."""

import itertools
import json
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import Any, ClassVar

from shardencode.errors import UsageError
from shardencode.media.containers import is_base64_image
from shardencode.options import option
from shardencode.shard import Shard
from shardencode.sources.base import NoInput, Sieve
from shardencode.sources.caption_map import list_type
from shardencode.sources.documents import parse_json, read_lines
from shardencode.sources.loose import LooseSource
from shardencode.sources.loose_rows import FURTHER, LooseRow
from shardencode.sources.paths import Paths, cell_of
from shardencode.sources.rows import FAILED_DOWNLOAD, RepeatedKeys, is_failed_download, numbered, squashed
from shardencode.storage import Store, split
from shardencode.wording import some

PATH_NAMES = ("file_path", "file_name", "filename", "image_path", "image", "img", "path", "file", "filepath")
KEY_NAMES = ("id", "cocoid", "key")
_RARER_NAMES = ["image_name", "image_file", "image_file_name", "img_path", "img_name", "image_base64"]
_RARER_NAMES += ("images",)
_ENDINGS = ("", "_path", "_file", "_file_name", "_name")  # After the name of a kind.
_MOST_INLINE_MB = 256


class NoRows(UsageError):
    """The JSON is valid, and no list of rows."""


class JsonListSource(LooseSource):
    """`type = "manifest"`."""

    root: str | None = option(default=None, recipe=False)  # Where the images' paths start.
    key: str | None = None  # The column of keys.

    location_keys: ClassVar = ("path", "root")

    @cached_property
    def store(self) -> Store:
        return self.open_store(split(self.path)[0])

    @cached_property
    def files(self) -> Store:
        return self.open_store(self.root) if self.root else self.store

    def is_row_number(self, shard: Shard, key: str) -> bool:
        return key.startswith("row-") and key[4:].isdigit()

    def rows(self, without_outputs: Sieve) -> Iterator[LooseRow]:
        paths, repeats, repeated_ids = Paths(self.files, self.extensions, lists=True), Counter[str](), RepeatedKeys()
        first_problem, found, count, clashes, inline_bytes = None, 0, 0, 0, 0
        for count, (fields, problem) in enumerate(self.entries(), 1):
            by_name = {name.strip().lower(): value for name, value in fields.items() if value not in (None, "")}
            row, cells = LooseRow("", fields, problem=problem), self._file_cells(by_name)
            named = [path for role, cell in cells.items() if (path := self._add_file(row, role, cell, paths))]
            if (key := self._key(by_name, count)) is None:
                key = named[0] if named else f"row-{count}"  # One image on several rows is several samples.
                repeats[key] += 1
                row.key = numbered(key, repeats[key])
            else:
                clashes += repeated_ids.clashes(key, image := hash(repr(named or cells)))
                row.key = repeated_ids.key_for(key, image, hash(repr(fields)))
            inline = sum(len(cell) for cell in cells.values() if isinstance(cell, str) and is_base64_image(cell))
            if (inline_bytes := inline_bytes + inline) > _MOST_INLINE_MB << 20:
                raise UsageError(
                    f"{self.path} holds over {_MOST_INLINE_MB} MB of base64 images, and every rank would keep them "
                    'in memory.\nSave the table as Parquet, as it is, and set input.type = "parquet".'
                )
            found += bool(row.files)
            first_problem = first_problem or (paths.why_missing(named[0]) if named else None)
            if not (row.files or inline) and is_failed_download(by_name):
                row.problem, row.filtered = None, FAILED_DOWNLOAD
            yield row
        if not count:
            raise UsageError(f"{self.path} lists no sample. Correct --input.")
        if first_problem and not found:
            raise NoInput(
                f"none of the {self.kind}s in {self.path} exists: {first_problem}.\n"
                "If they are in a zip file, unpack it first."
            )
        if 2 * clashes >= count and not self.key:
            raise UsageError(
                f"{clashes:,} of the {count:,} rows of {self.path} repeat an id, such as {key}, with another image.\n"
                f"Set input.key to a column that tells them apart. It has {some(fields)}."
            )

    def _file_cells(self, row: dict[str, Any]) -> dict[str, Any]:
        """By their roles in `LooseRow.files`. Until its path is known, the sample's own file has its column's name."""
        column = self._image_column(row)
        cell = cell_of(row, column) if column else None
        if column == "filename" and isinstance(row.get("filepath"), str):
            cell = posixpath.join(row["filepath"].strip(), str(cell).strip())
        further = {FURTHER + name: cell_of(row, path_column(row, name) or name) for name in self.file_fields}
        return ({column: cell} if column else {}) | further

    def _add_file(self, row: LooseRow, role: str, cell: Any, paths: Paths) -> str | None:
        """Returns the path that the cell holds."""
        name, path = role.removeprefix(FURTHER), paths.path_in(cell)
        entry = paths.find(path) if path else None
        if path and "://" in path:  # The plan keeps the row, and a URL may have held a password.
            row.fields = {n: path if value == cell else value for n, value in row.fields.items()}
        kind = self.file_fields[name] if role != name else self.kind
        if isinstance(cell, list) and cell:
            row.problem = row.problem or f'several {kind}s: {name} is a list; name one, as in {kind} = "{name}.0"'
        elif cell and not path and role == name:
            row.fields = {n: v for n, v in row.fields.items() if n.strip().lower() != name}
            row.fields[self.main_field(kind) or kind] = cell
        elif path and entry:
            row.files[role if role != name else kind] = entry
        elif path:
            what = kind if role == name else f"{kind} {name}"
            row.problem = row.problem or f"missing {what}: {paths.why_missing(path)}"
        row.lacks_image |= bool(path) and (entry is None or entry.is_broken_link)
        return path

    def entries(self, known: Iterable[str] = ()) -> Iterator[tuple[dict[str, Any], str | None]]:
        """Each row's fields, and what is wrong with it. `known` has further names of columns."""
        lines = enumerate(self.lines(), 1)
        filled = ((number, line) for number, line in lines if line.strip())
        start = list(itertools.islice(filled, 2))
        if len(start) >= (1 if list_type(self.path) == "manifest" else 2) and _is_object(start[0][1]):
            items: Any = (parse_json(line, self.path, number) for number, line in itertools.chain(start, filled))
        else:
            items = self._items(parse_json("".join(self.lines()), self.path))
        for item in items:
            if not isinstance(item, dict | str):
                raise UsageError(f'{self.path} lists {str(item)[:40]}, and not objects like {{"file_name": "a.jpg"}}.')
            yield {"file_name": item} if isinstance(item, str) else item, None

    def lines(self) -> Iterator[str]:
        return read_lines(self, self.path, "--input")

    def _items(self, document: Any) -> list[Any]:
        if isinstance(document, list):
            return document
        if not isinstance(document, dict) or not isinstance(document.get("images"), list):
            if isinstance(document, dict) and self._is_row({n.lower(): value for n, value in document.items()}):
                return [document]
            holds = f"an object with {some(document, 5)}" if isinstance(document, dict) else "a single value"
            raise NoRows(
                f'{self.path} holds {holds}; a manifest is a list, or an object with an "images" list.\n'
                'For a map of paths to captions, use input.type = "folder" and input.captions.'
            )
        captions = defaultdict(list)
        for note in document.get("annotations") or ():
            if isinstance(note, dict) and "caption" in note:
                captions[_id_text(note.get("image_id"))].append(note["caption"])
        for image in document["images"]:
            if isinstance(image, dict) and _id_text(image.get("id")) in captions:
                image.setdefault("captions", captions[_id_text(image.get("id"))])
            elif isinstance(image, dict) and isinstance(image.get("sentences"), list):  # Karpathy's splits
                image.setdefault("captions", [s.get("raw") if isinstance(s, dict) else s for s in image["sentences"]])
        return list(document["images"])

    def _is_row(self, row: dict[str, Any]) -> bool:
        return any(path_column(row, name, self.kind) for name in (self.own_column, *self.file_fields)) or any(
            name.endswith("_file_name") for name in row
        )

    def _image_column(self, row: dict[str, Any]) -> str | None:
        column = path_column(row, self.own_column, self.kind)
        if column is None or self.own_column or column in (*PATH_NAMES, self.kind):
            return column
        # A job that needs no image may have such a column for other ends.
        cell = str(cell_of(row, column)).strip()
        return column if self.kind_of(cell) or is_base64_image(cell) else None

    def _key(self, row: dict[str, Any], count: int) -> str | None:
        name = self.key.lower() if self.key else next((name for name in KEY_NAMES if name in row), None)
        if name and name not in row:
            raise UsageError(f"sample {count} of {self.path} has no {self.key}. Set input.key to one of {some(row)}.")
        return _id_text(row[name]) if name else None


def path_column(row: dict[str, Any], chosen: str | None, kind: str = "image") -> str | None:
    """The one that holds the row's image. The row's names are in lower case, and an exact spelling comes first."""
    if chosen and cell_of(row, chosen) is not None:
        return chosen.lower()
    if exact := next((name for name in (() if chosen else _usual_names(kind)) if isinstance(row.get(name), str)), None):
        return exact
    spelled = {squashed(name): name for name in row if isinstance(cell_of(row, name), str)}
    return next((spelled[name] for name in path_spellings(chosen, kind) if name in spelled), None)


@cache
def path_spellings(chosen: str | None, kind: str) -> tuple[str, ...]:
    """The names of a column of images, squashed."""
    return tuple(map(squashed, (chosen,) if chosen else (*_usual_names(kind), *_RARER_NAMES)))


@cache
def _usual_names(kind: str) -> tuple[str, ...]:
    """Beside a column of videos, one of pictures may hold their thumbnails."""
    return PATH_NAMES if kind == "image" else (*(kind + end for end in _ENDINGS), *PATH_NAMES)


def _id_text(value: Any) -> str:
    """pandas writes the id 7 as 7.0 when its column has a gap."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
