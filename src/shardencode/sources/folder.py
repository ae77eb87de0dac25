"""A folder tree of images, with captions in files beside them or in one JSON map."""

import logging
import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from shardencode.errors import UsageError
from shardencode.media.images import EXTENSIONS
from shardencode.options import RunOptions, option
from shardencode.sample import Decoding
from shardencode.sources.base import NoInput, Sieve
from shardencode.sources.documents import read_json
from shardencode.sources.files import contents_text, extension, mention_broken_links, visible
from shardencode.sources.loose import LooseSource, Row
from shardencode.storage import Entry, split
from shardencode.wording import some

log = logging.getLogger(__name__)

_COMPANIONS = ("txt", "caption", "json")
_LITTER = ("ds_store", "db", "ini")
_LIST_TYPES = {"jsonl": "manifest", "csv": "csv", "tsv": "csv"}


class FolderSource(LooseSource):
    """`type = "folder"`."""

    captions: str | None = option(default=None, recipe=False)  # A JSON map of path to caption.

    location_keys: ClassVar = ("path", "captions")

    def index_prefix(self) -> str:
        given = self.path if "://" in self.path else os.path.normpath(self.path)
        return "" if given == "." else f"{given.rstrip('/')}/"

    def decoding(self, run: RunOptions, draft: int | None = None) -> Decoding:
        place = f"in {self.captions}" if self.captions else "in a .txt file beside the picture"
        return replace(
            super().decoding(run, draft), caption_hint=None if self.text else f"put it {place} and run again"
        )

    def would_read(self, names: Iterable[str]) -> bool:
        return any(extension(name) in EXTENSIONS for name in names)

    def rows(self, without_outputs: Sieve) -> Iterator[Row | Entry]:
        entries = visible(without_outputs(list(self.store.list())))
        images = [entry for entry in entries if extension(entry.name) in EXTENSIONS]
        yield from (entry for entry in entries if entry.is_broken_link)
        if not images:
            raise self._no_image(entries)
        mention_broken_links(entry for entry in entries if extension(entry.name) not in (*EXTENSIONS, *_COMPANIONS))
        self._mention_others([entry.name for entry in entries if not entry.is_broken_link])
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
            if image.is_broken_link:
                row.problem = "missing image: it is a link to nothing"
            yield row
        if self.captions and self._map and not matched:
            raise UsageError(
                f"no path in {self.captions} names an image in {self.path}: it has {next(iter(self._map))}, and the "
                f"folder has {images[0].name}.\nMake its paths relative to the folder, or correct input.captions."
            )

    def _no_image(self, entries: list[Entry]) -> UsageError:
        folder, name = split(self.path)
        if not entries and name and ("*" in name or self.open_store(folder).stat(name)):
            return UsageError(
                f'{self.path} is a file or a pattern, and input.type = "folder" takes a folder.\n'
                "Give the folder or, for a list of images, --set input.type=csv or manifest."
            )
        return NoInput(f"no image in {self.path}. {contents_text(entries)}\nCorrect --input, or input.type.")

    def _mention_others(self, names: list[str]) -> None:
        others = [name for name in names if extension(name) not in (*EXTENSIONS, *_COMPANIONS, *_LITTER)]
        lists = [name for name in others if extension(name) in _LIST_TYPES]
        if lists and not self.captions and not any(extension(name) in ("txt", "caption") for name in names):
            log.warning("%s is not read. If it holds the captions, %s", lists[0], _as_list(self.store.url(lists[0])))
        elif others:
            log.info("left out, as no images by their extensions: %s", some(others, 3))

    def _caption(self, name: str) -> Any:
        for path in (name, self.store.url(name)):
            if (key := _composed(path)) in self._map:
                return self._map[key]
        return None if self.store.remote else self._by_real_path.get(os.path.realpath(self.store.url(name)))

    @cached_property
    def _map(self) -> dict[str, Any]:
        assert self.captions
        folder, name = split(self.captions)
        if extension(name) in _LIST_TYPES:
            raise UsageError(
                f"input.captions takes a JSON map of paths to captions.\nInstead, {_as_list(self.captions)}."
            )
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


def _as_list(path: str) -> str:
    return f"give --input {path} --set input.type={_LIST_TYPES[extension(path)]}"


def _tidy(path: str) -> str:
    return path if "://" in path else posixpath.normpath(path.replace("\\", "/"))


def _composed(name: str) -> str:
    """macOS spells accents in file names as two characters, and editors as one."""
    return unicodedata.normalize("NFC", name)
