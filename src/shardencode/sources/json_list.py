"""A list of images and their captions, as JSON or JSON Lines."""

import itertools
import json
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from shardencode.errors import UsageError
from shardencode.options import RunOptions, option
from shardencode.sample import Decoding
from shardencode.sources.base import NoInput, Sieve
from shardencode.sources.documents import parse_json, read_lines
from shardencode.sources.files import finder
from shardencode.sources.loose import LooseSource, Row
from shardencode.storage import Store, split
from shardencode.wording import some

PATH_NAMES = ("file_path", "file_name", "filename", "image_path", "image", "img", "path", "file", "filepath")
KEY_NAMES = ("id", "cocoid", "key")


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
        return replace(super().decoding(run, draft), image="image")

    def rows(self, without_outputs: Sieve) -> Iterator[Row]:
        find = finder(self.files)
        repeats: Counter[str] = Counter()
        first_path, found, count = None, 0, 0
        for count, (fields, problem) in enumerate(self.entries(), 1):
            by_name = {name.strip().lower(): value for name, value in fields.items() if value not in (None, "")}
            path = self._path(by_name)
            key = self._key(by_name, count)
            if key is None:
                # One image on several rows is several samples. An id on several rows is a mistake.
                key = path or f"row-{count}"
                repeats[key] += 1
                key += f"#{repeats[key]}" if repeats[key] > 1 else ""
            row = Row(key, fields, problem=problem)
            if path:
                first_path = first_path or path
                entry = find(path) or find(unicodedata.normalize("NFC" if _decomposed(path) else "NFD", path))
                row.lacks_image = entry is None or entry.is_broken_link
                if entry:
                    row.files["image"] = entry
                    found += 1
                else:
                    row.problem = problem or f"missing image: {path} does not exist"
            yield row
        if not count:
            raise UsageError(f"{self.path} lists no sample. Correct --input.")
        if first_path and not found:
            raise NoInput(
                f"none of the images in {self.path} exists; the first would be {self.files.url(first_path)}.\n"
                "Set input.root to the folder that its paths start from."
            )

    def entries(self) -> Iterator[tuple[dict[str, Any], str | None]]:
        """Each row's fields, and what is wrong with it."""
        lines = enumerate(self.lines(), 1)
        filled = ((number, line) for number, line in lines if line.strip())
        start = list(itertools.islice(filled, 2))
        if len(start) == 2 and _is_object(start[0][1]):
            items: Any = (parse_json(line, self.path, number) for number, line in itertools.chain(start, filled))
        else:
            items = self._items(parse_json("".join(self.lines()), self.path))
        for item in items:
            if not isinstance(item, dict | str):
                raise UsageError(f'{self.path} lists {str(item)[:40]}, and not objects like {{"file_name": "a.jpg"}}.')
            yield {"file_name": item} if isinstance(item, str) else item, None

    def lines(self) -> Iterator[str]:
        return read_lines(self.store, split(self.path)[1], self.encoding, "--input")

    def _items(self, document: Any) -> list[Any]:
        if isinstance(document, list):
            return document
        if not isinstance(document, dict) or not isinstance(document.get("images"), list):
            if isinstance(document, dict) and self._path({name.lower(): value for name, value in document.items()}):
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

    def _path(self, row: dict[str, Any]) -> str | None:
        names = (self.image.lower(),) if self.image else PATH_NAMES
        name = next((name for name in names if isinstance(row.get(name), str)), None)
        if name is None:
            return None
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
