"""A folder tree of images, with captions in files beside them or in one JSON map."""

import logging
import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

from shardencode.errors import UsageError, some
from shardencode.images import EXTENSIONS
from shardencode.options import option
from shardencode.sources.documents import read_json
from shardencode.sources.files import contents_text, extension, visible
from shardencode.sources.loose import LooseSource, Row
from shardencode.storage import Entry, split

log = logging.getLogger(__name__)

_COMPANIONS = ("txt", "caption", "json")


class FolderSource(LooseSource):
    captions: str | None = option(default=None, recipe=False)

    location_keys: ClassVar = ("path", "captions")

    def index_prefix(self) -> str:
        given = self.path if "://" in self.path else os.path.normpath(self.path)
        return "" if given == "." else f"{given.rstrip('/')}/"

    def rows(self) -> Iterator[Row]:
        entries = visible(self.store.list())
        images = [entry for entry in entries if extension(entry.name) in EXTENSIONS]
        if not images:
            raise UsageError(f"no image in {self.path}. {contents_text(entries)}\nCorrect --input, or input.type.")
        others = [entry for entry in entries if extension(entry.name) not in (*EXTENSIONS, *_COMPANIONS)]
        if others:
            log.info("not taken for images: %s", some((entry.name for entry in others), 3))
        wanted = {*_COMPANIONS, *(name.lower().partition(".")[0] for name in (self.text, self.meta) if name)}
        beside: dict[str, dict[str, Entry]] = {}
        for entry in entries:
            if (kind := extension(entry.name)) in wanted and not (self.captions and kind in ("txt", "caption")):
                beside.setdefault(_composed(entry.name.rpartition(".")[0]), {})[kind] = entry

        matched = 0
        for image in images:
            name = _composed(image.name)
            row = Row(image.name, files={"image": image, **beside.get(name.rpartition(".")[0], {})})
            row.files |= beside.get(name, {})
            if self.captions and (caption := self._caption(image.name)) is not None:
                row.fields["caption"] = caption
                matched += 1
            if image.version == "broken link":
                row.problem = "missing image: it is a link to nothing"
            yield row
        if self.captions and self._map and not matched:
            raise UsageError(
                f"no path in {self.captions} names an image in {self.path}: it has {next(iter(self._map))}, and the "
                f"folder has {images[0].name}.\nMake its paths relative to the folder, or correct input.captions."
            )

    def _caption(self, name: str) -> Any:
        for path in (name, self.store.url(name)):
            if (key := _composed(path)) in self._map:
                return self._map[key]
        return None if self.store.remote else self._by_real_path.get(os.path.realpath(self.store.url(name)))

    @cached_property
    def _map(self) -> dict[str, Any]:
        assert self.captions
        folder, name = split(self.captions)
        document = read_json(self.open_store(folder), name, self.encoding, "input.captions")
        if not isinstance(document, dict) or any(isinstance(value, dict) for value in document.values()):
            raise UsageError(
                f'{self.captions} is not a map of paths to captions, as in {{"a.jpg": "a cat"}}.\n'
                'For a list of records, set input.type = "manifest".'
            )
        captions = {_composed(_tidy(path)): caption for path, caption in document.items()}
        if len(captions) < len(document):
            twice = Counter(_composed(_tidy(path)) for path in document).most_common(1)[0][0]
            raise UsageError(f"{self.captions} names {twice} twice, in different spellings. Remove one.")
        return captions

    @cached_property
    def _by_real_path(self) -> dict[str, Any]:
        """For paths that go through a link, or start at the map's folder or the working one."""
        assert self.captions
        bases = dict.fromkeys((self.store.root, split(self.captions)[0], os.getcwd()))
        found = {}
        for path, caption in self._map.items():
            for candidate in (os.path.join(base, path) for base in bases):
                if os.path.exists(candidate):
                    found[os.path.realpath(candidate)] = caption
                    break
        return found


def _tidy(path: str) -> str:
    return path if "://" in path else posixpath.normpath(path.replace("\\", "/"))


def _composed(name: str) -> str:
    """macOS spells accents in file names as two characters, and editors as one."""
    return unicodedata.normalize("NFC", name)
