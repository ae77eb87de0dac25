"""A folder tree of images, with captions in files beside them, in metadata files, or in one JSON map."""

import logging
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from shardencode.errors import UsageError
from shardencode.media.containers import other_kind, without_compression
from shardencode.media.fields import Decoding, FolderName
from shardencode.media.kinds import KINDS
from shardencode.media.reads import Read
from shardencode.options import RunOptions, option
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import NoInput, Sieve
from shardencode.sources.caption_map import CaptionMap, as_list, list_type
from shardencode.sources.card import Config, read_config
from shardencode.sources.files import contents_text, extension, mention_broken_links, visible
from shardencode.sources.loose import LooseSource
from shardencode.sources.loose_rows import FURTHER, LooseRow
from shardencode.sources.metadata import Metadata, read_metadata
from shardencode.sources.paired import PairedFolder
from shardencode.sources.paths import composed
from shardencode.sources.rows import FAILED_DOWNLOAD, NOT_IN_METADATA, is_failed_download, numbered
from shardencode.sources.splits import split_of_pictures
from shardencode.storage import Entry, absolute, split
from shardencode.wording import some

log = logging.getLogger(__name__)

_CAPTIONS = ("txt", "caption")
_COMPANIONS = (*_CAPTIONS, "json")
_LITTER = ("ds_store", "db", "ini")
_REPEATS = re.compile(r"(?:^|/)([1-9]\d{0,2})_(?=[^/])")  # As in `30_cat`, and not `2019_summer` or `007_cat`.


class FolderSource(LooseSource):
    """`type = "folder"`."""

    captions: str | None = option(default=None, recipe=False)  # A JSON map of path to caption.
    folders: dict[str, str] | None = option(default=None, recipe=False)  # By field, where its files are.
    config: str | None = None  # One of those in the dataset's card.

    location_keys: ClassVar = ("path", "captions")

    def index_prefix(self) -> str:
        given = self.path if "://" in self.path else os.path.normpath(self.path)
        return "" if given == "." else f"{given.rstrip('/')}/"

    def key_prefixes(self, shard: Shard) -> list[str]:
        """The folder may have been given in another way then."""
        parts = absolute(self.path).split("/")
        prefixes = {self.index_prefix(), *("/".join([*parts[at:], ""]) for at in range(len(parts)))}
        return sorted(filter(None, prefixes), key=len, reverse=True)

    def main_field(self, kind: str) -> str | None:
        return None if getattr(self, kind) in (self.folders or ()) else super().main_field(kind)

    def decoding(self, run: RunOptions, draft: int | None = None) -> Decoding:
        place = f"in {self.captions}" if self.captions else "in a .txt file beside the picture, or in metadata.jsonl,"
        hint = None if self.text else f"put it {place} and run again"
        return replace(super().decoding(run, draft), caption_hint=hint)

    def would_read(self, names: Iterable[str]) -> bool:
        return any(map(self.kind_of, names))

    def rows(self, without_outputs: Sieve) -> Iterator[LooseRow | Entry]:
        entries = visible(without_outputs(list(self.store.list())))
        yield from (entry for entry in entries if entry.is_broken_link)
        if not (media := {composed(entry.name): entry for entry in entries if self.kind_of(entry.name)}):
            raise self._no_image(entries)
        config = read_config(self.store, {entry.name for entry in entries}, self.config, must_choose=False)
        metadata = Metadata() if self.captions else read_metadata(self, config, entries, media)
        paired = [PairedFolder(self, field, folder, entries) for field, folder in (self.folders or {}).items()]
        for name in self.file_fields.keys() - (self.folders or {}).keys() if not metadata.folders else ():
            raise UsageError(
                f"the job reads the {self.file_fields[name]} {name}, and nothing in {self.path} gives that.\n"
                f'Name its folder, as in input.folders = {{ {name} = "control" }}, or add a column to metadata.jsonl.'
            )
        own = self._own_files(entries, paired, metadata)
        names, beside = [entry.name for entry in own], self._companions(entries, own)
        mapped = CaptionMap(self, self.captions).fields_of(names) if self.captions else {}
        splits = _splits([*names, *metadata.rows], config)
        read = {entry.name for files in beside.values() for entry in files.values()} | metadata.files
        self._mention_others(entries, read.union(*(each.inside for each in paired)), bool(metadata.folders))

        for entry in own:
            name, kind = composed(entry.name), str(self.kind_of(entry.name))
            by_stem, by_name = beside.get(name.rpartition(".")[0], {}), beside.get(name, {})
            if by_name and by_stem and not self.text:
                self._refuse_two_captions(by_stem, by_name)
            files = {kind: entry, **by_stem, **by_name}
            row = LooseRow(entry.name, mapped.get(entry.name, {}), files, split=splits[entry.name])
            row.problem = f"missing {kind}: it is a link to nothing" if entry.is_broken_link else None
            for each in paired:
                each.add_to(row)
            yield from map(self._with_repeats, self._described(row, metadata, media))
        for path, described in metadata.rows.items():  # Those that are left have no image.
            for number, (fields, problem, _) in enumerate(described, 1):
                row = LooseRow(numbered(path, number), fields, lacks_image=True, split=splits[path])
                if is_failed_download(fields):
                    row.filtered = FAILED_DOWNLOAD
                else:
                    row.problem = problem or f"missing {self.kind}: {path} is in the metadata, and not in the folder"
                yield row
        for key, problem in dict(pair for each in paired for pair in each.unpaired()).items():
            yield LooseRow(key, problem=problem, split=split_of_pictures(posixpath.dirname(key)))

    def record(self, row: LooseRow, run: RunOptions) -> Record:
        record = super().record(row, run)
        if "label" in self.named_fields and "label" not in map(str.lower, record.fields):
            record.fields["label"] = FolderName(self._folder_of(row).rpartition("/")[2])
        return record

    def _refuse_two_captions(self, by_stem: dict[str, Entry], by_name: dict[str, Entry]) -> None:
        """`a.txt` and `a.jpg.txt` would be one field, so the text's decoder never sees both."""
        reads_usual_caption = any(read.kind in ("text", None) and not read.fields for read in self.reads)
        for field in by_stem.keys() & by_name.keys() & {*KINDS["text"].usual_names} if reads_usual_caption else ():
            files = by_stem[field], by_name[field]
            first, second = ((self.store.read(file.name) or b"").split() for file in files)
            if first != second:
                raise UsageError(
                    f"{self.store.url(files[0].name)} and {files[1].name} are two captions of one picture.\n"
                    f'Remove one, or set input.text = "{field}" to take the second.'
                )

    def _folder_of(self, row: LooseRow) -> str:
        """From the input's own name on."""
        return posixpath.dirname(f"{self._name}/{row.key}")

    @cached_property
    def _name(self) -> str:
        return split(self.path)[1]

    def _with_repeats(self, row: LooseRow) -> LooseRow:
        """In `30_red car`, the number says how often a trainer repeats the pictures, and the words are their label."""
        has_repeats, folder = "repeats" in self.named_fields, self._folder_of(row)
        fields: dict[str, Any] = {"repeats": int([1, *_REPEATS.findall(folder)][-1])} if has_repeats else {}
        if "label" in self.named_fields and (found := _REPEATS.match(name := folder.rpartition("/")[2])):
            fields |= {"label": name[found.end() :]} if has_repeats or "label" in self.named("text") else {}
        return replace(row, fields=fields | row.fields) if fields else row

    def _own_files(self, entries: list[Entry], paired: list[PairedFolder], metadata: Metadata) -> list[Entry]:
        """Those that each make a sample. If all are in `folders`, those of the first do."""
        media = [entry for entry in entries if self.kind_of(entry.name)]
        halves = {path for rows in metadata.rows.values() for row in rows for path in row.further.values()}
        halves = (halves - metadata.rows.keys()).union(*(map(composed, each.inside) for each in paired))
        choices = ([entry for entry in media if entry.name in each.inside] for each in paired)
        return [entry for entry in media if composed(entry.name) not in halves] or next(filter(None, choices), [])

    def _described(self, row: LooseRow, metadata: Metadata, media: dict[str, Entry]) -> Iterator[LooseRow]:
        """The image's row, once for each row that the metadata has for it. This takes those out of `metadata`."""
        described = metadata.rows.pop(composed(row.key), [])
        for number, (fields, problem, further) in enumerate(described, 1):
            files = {FURTHER + name: media[path] for name, path in further.items() if path in media}
            for name in (name for name, path in further.items() if path not in media):
                problem = problem or f"missing {self.file_fields[name]} {name}: {further[name]} is not in the folder"
            key = numbered(row.key, number)
            yield replace(row, key=key, fields=fields, files=row.files | files, problem=row.problem or problem)
        if not described:
            if row.key.startswith(metadata.folders) and self.missing_text == "skip":
                captions = (Read("text"), Read("text", tuple(self.named("text"))))
                if not any(read.covers(role.removeprefix(FURTHER)) for read in captions for role in row.files):
                    row.filtered = NOT_IN_METADATA
            yield row

    def _companions(self, entries: list[Entry], own: list[Entry]) -> dict[str, dict[str, Entry]]:
        """The files that hold fields, by the name before their extension, and then by that extension."""
        usual = {*_COMPANIONS, *(n.lower().partition(".")[0] for n in (*self.named("text"), *self.named("meta")))}
        named = self.named_fields.difference(self.extensions, self.file_kinds)
        owners = {name for entry in own for name in (composed(entry.name), composed(entry.name).rpartition(".")[0])}
        beside: dict[str, dict[str, Entry]] = {}
        for entry in entries:
            plain = entry.name if extension(entry.name) in usual else without_compression(entry.name)
            kind, stem = extension(plain), composed(plain.rpartition(".")[0])
            role = entry.name[len(plain) - len(kind) :].lower()
            if stem not in owners or (kind not in usual and kind not in named) or (self.captions and kind in _CAPTIONS):
                continue
            beside.setdefault(stem, {})[role] = entry
        return beside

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
        hint = self.how_to_read(entry.name for entry in entries)
        return NoInput(
            f"no {self.kind} in {self.path}. {contents_text(entries)}\nCorrect --input, or input.type.{hint}"
        )

    def _mention_others(self, entries: list[Entry], read: set[str], has_metadata: bool) -> None:
        others = [e for e in entries if not self.kind_of(e.name) and extension(e.name) not in _COMPANIONS]
        mention_broken_links(others)
        names = [e.name for e in others if not (e.is_broken_link or e.name in read or extension(e.name) in _LITTER)]
        lists = list(filter(list_type, names))
        if lists and not (self.captions or has_metadata or any(extension(e.name) in _CAPTIONS for e in entries)):
            log.warning("%s is not read. If it holds the captions, %s", lists[0], as_list(self.store.url(lists[0])))
        elif names:
            hint = (hint := self.how_to_read(names)) and f".{hint}"
            log.info("left out, because their extensions are not those of %ss: %s%s", self.kind, some(names, 3), hint)
        folders = sorted({posixpath.dirname(f"{self._name}/{e.name}") for e in entries if self.kind_of(e.name)})
        if "repeats" not in self.named_fields and (counted := list(filter(_REPEATS.search, folders))):
            log.warning(
                'the repeats in folder names such as %s are not stored. To train by them, store "input.repeats" as a '
                'field `repeats`, and give Loader repeats="repeats"',
                counted[0],
            )


def _splits(names: list[str], config: Config) -> dict[str, str]:
    in_card = config.splits(names)
    by_folder = {folder: split_of_pictures(folder) for folder in set(map(posixpath.dirname, names))}
    return {n: in_card[n][0] if len(in_card.get(n, ())) == 1 else by_folder[posixpath.dirname(n)] for n in names}
