"""A list of images and their captions, as JSON or JSON Lines."""

import itertools
import json
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, ClassVar

from shardencode.errors import UsageError
from shardencode.media.containers import is_base64_image
from shardencode.media.fields import Decoding
from shardencode.media.images import EXTENSIONS
from shardencode.options import RunOptions, option
from shardencode.shard import Shard
from shardencode.sources.base import NoInput, Sieve
from shardencode.sources.caption_map import list_type
from shardencode.sources.documents import parse_json, read_lines
from shardencode.sources.files import extension, finder
from shardencode.sources.loose import LooseSource, Row
from shardencode.sources.rows import FAILED_DOWNLOAD, RepeatedKeys, is_failed_download, squashed
from shardencode.storage import Store, split
from shardencode.wording import some

PATH_NAMES = ("file_path", "file_name", "filename", "image_path", "image", "img", "path", "file", "filepath")
KEY_NAMES = ("id", "cocoid", "key")
_RARER_NAMES = ("image_name", "image_file", "image_file_name", "img_path", "img_name", "image_base64")
_MOST_INLINE_MB = 256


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

    def decoding(self, run: RunOptions, draft: int | None = None) -> Decoding:
        # Here `image` names the column of paths, and the bytes arrive under the usual name.
        return replace(super().decoding(run, draft), renamed={"image": "image"})

    def is_row_number(self, shard: Shard, key: str) -> bool:
        return key.startswith("row-") and key[4:].isdigit()

    def rows(self, without_outputs: Sieve) -> Iterator[Row]:
        find = finder(self.files)
        repeats, repeated_ids = Counter[str](), RepeatedKeys()
        first_path, found, count, inline_bytes = None, 0, 0, 0
        for count, (fields, problem) in enumerate(self.entries(), 1):
            by_name = {name.strip().lower(): value for name, value in fields.items() if value not in (None, "")}
            column = self._image_column(by_name)
            inline = by_name[column] if column and is_base64_image(by_name[column]) else None
            path = self._path(by_name, column) if column and not inline else None
            if (key := self._key(by_name, count)) is None:
                key = path or f"row-{count}"  # One image on several rows is several samples.
                repeats[key] += 1
                key += f"#{repeats[key]}" if repeats[key] > 1 else ""
            else:
                key = repeated_ids.key_for(key, hash(path or inline), hash(repr(fields)))
            row = Row(key, fields, problem=problem)
            if inline:
                row.fields = {n: v for n, v in fields.items() if n.strip().lower() != column} | {"image": inline}
                if (inline_bytes := inline_bytes + len(inline)) > _MOST_INLINE_MB << 20:
                    raise UsageError(
                        f"{self.path} holds over {_MOST_INLINE_MB} MB of base64 images, and every rank would keep them "
                        'in memory.\nSave the table as Parquet, as it is, and set input.type = "parquet".'
                    )
            if path:
                first_path = first_path or path
                entry = find(path) or find(unicodedata.normalize("NFC" if _decomposed(path) else "NFD", path))
                row.lacks_image = entry is None or entry.is_broken_link
                if entry:
                    row.files["image"] = entry
                    found += 1
                else:
                    row.problem = problem or f"missing image: {path} does not exist"
            if not (row.files or inline) and is_failed_download(by_name):
                row.problem, row.filtered = None, FAILED_DOWNLOAD
            yield row
        if not count:
            raise UsageError(f"{self.path} lists no sample. Correct --input.")
        if first_path and not found:
            raise NoInput(
                f"none of the images in {self.path} exists; the first would be {self.files.url(first_path)}.\n"
                "Set input.root to the folder that its paths start from. If they are in a zip file, unpack it first."
            )

    def entries(self, known: Iterable[str] = ()) -> Iterator[tuple[dict[str, Any], str | None]]:
        """Each row's fields, and what is wrong with it. `known` has further names of columns."""
        lines = enumerate(self.lines(), 1)
        filled = ((number, line) for number, line in lines if line.strip())
        start = list(itertools.islice(filled, 2))
        if len(start) >= (1 if list_type(self.path) else 2) and _is_object(start[0][1]):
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
            raise UsageError(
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
        return bool(path_column(row, self.image)) or any(name.endswith("_file_name") for name in row)

    def _image_column(self, row: dict[str, Any]) -> str | None:
        column = path_column(row, self.image)
        if column is None or column in ((self.image.lower(),) if self.image else PATH_NAMES):
            return column
        # A job that needs no image may have such a column for other ends.
        names_image = extension(row[column].strip()) in EXTENSIONS or is_base64_image(row[column])
        return column if names_image else None

    def _path(self, row: dict[str, Any], name: str) -> str:
        path = row[name].strip()
        if name == "filename" and isinstance(row.get("filepath"), str):
            path = posixpath.join(row["filepath"].strip(), path)
        path = path.removeprefix(f"{self.files.root}/") if "://" in path else path
        return path if "://" in path else posixpath.normpath(path.replace("\\", "/"))

    def _key(self, row: dict[str, Any], count: int) -> str | None:
        name = self.key.lower() if self.key else next((name for name in KEY_NAMES if name in row), None)
        if name and name not in row:
            raise UsageError(f"sample {count} of {self.path} has no {self.key}. Set input.key to one of {some(row)}.")
        return _id_text(row[name]) if name else None


def path_column(row: dict[str, Any], chosen: str | None) -> str | None:
    """The one that holds the row's image. The row's names are in lower case, and an exact spelling comes first."""
    exact = next((n for n in ((chosen.lower(),) if chosen else PATH_NAMES) if isinstance(row.get(n), str)), None)
    if exact:
        return exact
    spelled = {squashed(name): name for name, value in row.items() if isinstance(value, str)}
    return next((spelled[name] for name in path_spellings(chosen) if name in spelled), None)


@cache
def path_spellings(chosen: str | None) -> tuple[str, ...]:
    """The names of a column of images, squashed."""
    return tuple(map(squashed, (chosen,) if chosen else (*PATH_NAMES, *_RARER_NAMES)))


def _decomposed(path: str) -> bool:
    return not unicodedata.is_normalized("NFC", path)


def _id_text(value: Any) -> str:
    """pandas writes the id 7 as 7.0 when its column has a gap."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
