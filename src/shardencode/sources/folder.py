"""A folder tree of images, with captions in files beside them, in metadata files, or in one JSON map."""

import logging
import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

from shardencode.errors import UsageError
from shardencode.media.containers import other_kind, without_compression
from shardencode.media.fields import Decoding, as_names
from shardencode.media.images import EXTENSIONS
from shardencode.options import RunOptions, option
from shardencode.sample import TEXT_NAMES
from shardencode.sources.base import NoInput, Sieve
from shardencode.sources.caption_map import CaptionMap, as_list, composed, list_type
from shardencode.sources.card import read_config
from shardencode.sources.files import contents_text, extension, mention_broken_links, visible
from shardencode.sources.loose import LooseSource, Row
from shardencode.sources.metadata import METADATA_NAMES, Metadata, read_metadata
from shardencode.sources.rows import FAILED_DOWNLOAD, is_failed_download
from shardencode.sources.splits import split_of_pictures
from shardencode.storage import Entry, split
from shardencode.wording import some

log = logging.getLogger(__name__)

_CAPTIONS = ("txt", "caption")
_COMPANIONS = (*_CAPTIONS, "json")
_LITTER = ("ds_store", "db", "ini")
_NO_FILES = ("key", "text", "meta", "image", "image_sha256")  # Fields that every sample has.


class FolderSource(LooseSource):
    """`type = "folder"`."""

    captions: str | None = option(default=None, recipe=False)  # A JSON map of path to caption.

    location_keys: ClassVar = ("path", "captions")

    def index_prefix(self) -> str:
        given = self.path if "://" in self.path else os.path.normpath(self.path)
        return "" if given == "." else f"{given.rstrip('/')}/"

    def decoding(self, run: RunOptions, draft: int | None = None) -> Decoding:
        place = f"in {self.captions}" if self.captions else "in a .txt file beside the picture, or in metadata.jsonl,"
        hint = None if self.text else f"put it {place} and run again"
        # `image` may name a column of a metadata file, and the bytes arrive under the usual name.
        return replace(
            super().decoding(run, draft), renamed={"image": "image"}, caption_hint=hint, root_name=split(self.path)[1]
        )

    def would_read(self, names: Iterable[str]) -> bool:
        return any(extension(name) in EXTENSIONS for name in names)

    def rows(self, without_outputs: Sieve) -> Iterator[Row | Entry]:
        entries = visible(without_outputs(list(self.store.list())))
        images = [entry for entry in entries if self._is_image(entry.name)]
        yield from (entry for entry in entries if entry.is_broken_link)
        if not images:
            raise self._no_image(entries)
        mention_broken_links(entry for entry in entries if extension(entry.name) not in (*EXTENSIONS, *_COMPANIONS))
        names, beside = [image.name for image in images], self._companions(entries)
        mapped = CaptionMap(self, self.captions).fields_of(names) if self.captions else {}
        metadata = self._metadata(entries, names)
        splits = self._splits([*names, *metadata.rows], entries)
        read = {entry.name for files in beside.values() for entry in files.values()}
        self._mention_others([e.name for e in entries if not e.is_broken_link], read, bool(metadata.folders))

        for image in images:
            name = composed(image.name)
            files = {"image": image, **beside.get(name.rpartition(".")[0], {}), **beside.get(name, {})}
            row = Row(image.name, mapped.get(image.name, {}), files, split=splits.get(image.name, "train"))
            if image.is_broken_link:
                row.problem = "missing image: it is a link to nothing"
            yield from self._described(row, metadata)
        for path, described in metadata.rows.items():  # Those that are left have no image.
            for number, (fields, problem) in enumerate(described, 1):
                row = Row(_numbered(path, number), fields, lacks_image=True, split=splits.get(path, "train"))
                if is_failed_download(fields):
                    row.filtered = FAILED_DOWNLOAD
                else:
                    row.problem = problem or f"missing image: {path} is in the metadata, and not in the folder"
                yield row

    def _described(self, row: Row, metadata: Metadata) -> Iterator[Row]:
        """The image's row, once for each row that the metadata has for it. This takes those out of `metadata`."""
        has_own_caption = any(without_compression(kind) in _CAPTIONS for kind in row.files)
        described = metadata.rows.pop(composed(row.key), [])
        for number, (fields, problem) in enumerate(described, 1):
            if has_own_caption and not self.text:
                fields = {name: value for name, value in fields.items() if name.lower() not in TEXT_NAMES}
            yield replace(row, key=_numbered(row.key, number), fields=fields, problem=row.problem or problem)
        if not described:
            if row.key.startswith(metadata.folders) and not has_own_caption and self.missing_text == "skip":
                row.filtered = "not in the metadata"  # `datasets` leaves these out too. Many are masks.
            yield row

    def _is_image(self, name: str) -> bool:
        return extension(name) in EXTENSIONS

    def _companions(self, entries: list[Entry]) -> dict[str, dict[str, Entry]]:
        """The files that hold fields, by the name before their extension, and then by that extension."""
        usual = {*_COMPANIONS, *(name.lower().partition(".")[0] for name in (*as_names(self.text), self.meta) if name)}
        named = self.named_fields.difference(_NO_FILES, EXTENSIONS)
        images = {composed(entry.name) for entry in entries if extension(entry.name) in EXTENSIONS}
        owners = images | {name.rpartition(".")[0] for name in images}
        beside: dict[str, dict[str, Entry]] = {}
        for entry in entries:
            plain = entry.name if extension(entry.name) in usual else without_compression(entry.name)
            kind, stem = extension(plain), composed(plain.rpartition(".")[0])
            role = entry.name[len(plain) - len(kind) :].lower()
            if stem not in owners or (kind not in usual and kind not in named) or (self.captions and kind in _CAPTIONS):
                continue
            beside.setdefault(stem, {})[role] = entry
        return beside

    def _metadata(self, entries: list[Entry], images: list[str]) -> Metadata:
        files = [
            e for e in entries if posixpath.basename(e.name).lower() in METADATA_NAMES and (e.size or e.is_broken_link)
        ]
        if not files or self.captions:
            return Metadata()
        files.sort(key=lambda entry: METADATA_NAMES.index(posixpath.basename(entry.name).lower()))
        return read_metadata(self, files, set(map(composed, images)))

    def _splits(self, images: list[str], entries: list[Entry]) -> dict[str, str]:
        in_card = read_config(self.store, {entry.name for entry in entries}, None, must_choose=False).splits(images)
        by_folder = {folder: split_of_pictures(folder) for folder in set(map(posixpath.dirname, images))}
        return {n: in_card[n][0] if len(in_card.get(n, ())) == 1 else by_folder[posixpath.dirname(n)] for n in images}

    def _no_image(self, entries: list[Entry]) -> UsageError:
        folder, name = split(self.path)
        store = self.open_store(folder) if not entries and name and "*" not in name else None
        file = store.stat(name) if store else None
        if store and file and (kind := other_kind(b"".join(store.blocks(file, 0, min(file.size, 64))))):
            return UsageError(f"{self.path} is {kind}.")
        if file or (not entries and "*" in name):
            return UsageError(
                f'{self.path} is a file or a pattern, and input.type = "folder" takes a folder.\n'
                "Give the folder or, for a list of images, --set input.type=csv or manifest."
            )
        return NoInput(f"no image in {self.path}. {contents_text(entries)}\nCorrect --input, or input.type.")

    def _mention_others(self, names: list[str], read: set[str], has_metadata: bool) -> None:
        others = [n for n in names if extension(n) not in (*EXTENSIONS, *_COMPANIONS, *_LITTER) and n not in read]
        others = [name for name in others if not has_metadata or posixpath.basename(name).lower() not in METADATA_NAMES]
        lists = [name for name in others if list_type(name)]
        if lists and not (self.captions or has_metadata or any(extension(name) in _CAPTIONS for name in names)):
            log.warning("%s is not read. If it holds the captions, %s", lists[0], as_list(self.store.url(lists[0])))
        elif others:
            log.info("left out, because their extensions are not those of images: %s", some(others, 3))


def _numbered(key: str, number: int) -> str:
    return key if number == 1 else f"{key}#{number}"
