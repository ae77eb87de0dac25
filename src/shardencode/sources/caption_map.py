"""A JSON file that maps the paths of a folder's images to their captions, or to objects, as kohya's scripts write."""

import os
import posixpath
from collections import Counter
from functools import cached_property
from typing import Any

from shardencode.errors import UsageError
from shardencode.media.containers import without_compression
from shardencode.sources.base import Source
from shardencode.sources.documents import parse_json, read_lines
from shardencode.sources.files import extension
from shardencode.sources.paths import composed, tidy
from shardencode.storage import split

_LIST_TYPES = {"jsonl": "manifest", "ndjson": "manifest", "csv": "csv", "tsv": "csv", "parquet": "parquet"}


class CaptionMap:
    """That of `input.captions`."""

    def __init__(self, source: Source, path: str) -> None:
        self._source, self._path = source, path
        if list_type(path):
            raise UsageError(f"input.captions takes a JSON map of paths to captions.\nInstead, {as_list(path)}.")
        document = parse_json("".join(read_lines(source, path, "input.captions")), path)
        if not isinstance(document, dict) or isinstance(document.get("images"), list):
            raise UsageError(
                f'{path} is not a map of paths to captions, as in {{"a.jpg": "a cat"}}.\n'
                'For a list of records, set input.type = "manifest".'
            )
        self._map = {composed(tidy(image)): caption for image, caption in document.items()}
        if len(self._map) < len(document):
            twice = Counter(composed(tidy(image)) for image in document).most_common(1)[0][0]
            raise UsageError(f"{path} names {twice} twice, in different spellings. Remove one.")

    def fields_of(self, images: list[str]) -> dict[str, dict[str, Any]]:
        """For those of the images that the map has."""
        found = {name: value for name in images if (value := self._by_path(name)) is not None} or self._by_stem(images)
        if self._map and not found:
            raise UsageError(
                f"no path in {self._path} names an image in {self._source.path}: it has {next(iter(self._map))}, and "
                f"the folder has {images[0]}.\nMake its paths relative to the folder, or correct input.captions."
            )
        return {name: value if isinstance(value, dict) else {"caption": value} for name, value in found.items()}

    def _by_path(self, name: str) -> Any:
        store = self._source.store
        for path in (name, store.url(name)):
            if (key := composed(path)) in self._map:
                return self._map[key]
        return None if store.remote else self._by_real_path.get(os.path.realpath(store.url(name)))

    def _by_stem(self, images: list[str]) -> dict[str, Any]:
        """Without --full_path, kohya's scripts give neither an image's extension nor its folder."""
        stems = {name: composed(name.rpartition(".")[0]) for name in images}
        if not any(stem in self._map for stem in stems.values()):
            stems = {name: posixpath.basename(stem) for name, stem in stems.items()}
        found = {name: stem for name, stem in stems.items() if stem in self._map}
        for stem, count in Counter(found.values()).most_common(1):
            if count > 1:
                raise UsageError(f"{stem} in {self._path} fits {count} images. Give their whole paths there.")
        return {name: self._map[stem] for name, stem in found.items()}

    @cached_property
    def _by_real_path(self) -> dict[str, Any]:
        """For paths that go through a link, or start at the map's folder or the working one."""
        bases = dict.fromkeys((self._source.store.root, split(self._path)[0], os.getcwd()))
        found = {}
        for path, caption in self._map.items():
            for candidate in (os.path.join(base, path) for base in bases):
                if os.path.exists(candidate):
                    found[os.path.realpath(candidate)] = caption
                    break
        return found


def list_type(path: str) -> str | None:
    """The `input.type` that reads such a file."""
    return _LIST_TYPES.get(extension(without_compression(path)))


def as_list(path: str) -> str:
    return f"give --input {path} --set input.type={list_type(path)}"
