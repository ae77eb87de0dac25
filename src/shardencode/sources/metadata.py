"""The metadata files of a Hugging Face image folder. Each has rows for the images in and below its own folder."""

import contextlib
import json
import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardencode.errors import UsageError
from shardencode.media.reads import Read
from shardencode.sources.any_table import SUFFIXES, table_rows
from shardencode.sources.base import Source
from shardencode.sources.card import Config
from shardencode.sources.csv import NoHeader
from shardencode.sources.json_list import NoRows, path_column
from shardencode.sources.paths import cell_of, composed, tidy
from shardencode.storage import Entry

log = logging.getLogger(__name__)

_NAMES = tuple(f"metadata{suffix}" for suffix in (".jsonl", ".csv", *SUFFIXES))  # The first in a folder counts.


class MetadataRow(NamedTuple):
    """A row."""

    fields: dict[str, Any]  # Its cells.
    problem: str | None  # What is wrong with it.
    further: dict[str, str]  # The paths of the further files that the job reads, by field.


@dataclass
class Metadata:
    """What all of a folder's metadata files say."""

    rows: dict[str, list[MetadataRow]] = field(default_factory=lambda: defaultdict(list))  # By the image's path.
    folders: tuple[str, ...] = ()  # Those that have such a file, each with a slash at its end, or empty.
    files: set[str] = field(default_factory=set)  # Those that were looked into.


def read_metadata(source: Source, config: Config, entries: list[Entry], images: Collection[str]) -> Metadata:
    """`images` has the folder's, composed. A file that names none of them is not the folder's metadata."""
    names, metadata = [name.lower() for name in config.metadata_filenames or _NAMES], Metadata()
    files = [e for e in entries if posixpath.basename(e.name).lower() in names and (e.size or e.is_broken_link)]
    if config.metadata_filenames and not files:
        raise UsageError(
            f"{source.store.url('README.md')} has {names[0]} in its metadata_filenames, and there is no such file."
            "\nDownload it, or correct the card."
        )
    is_text, taken = Read("text", tuple(source.named("text"))).covers, dict[str, tuple[str, set[Any]]]()
    for entry in sorted(files, key=lambda entry: names.index(posixpath.basename(entry.name).lower())):
        folder, url = posixpath.dirname(entry.name), source.store.url(entry.name)
        metadata.files.add(entry.name)
        rows = [_described(source, folder, images, *row) for row in _rows(source, entry)]
        if not any(path in images for path, _ in rows):
            log.warning("%s is not read, because it has no column file_name that names an image in its folder", url)
            continue
        captions = {(path, *(str(v).strip() for n, v in row.fields.items() if is_text(n))) for path, row in rows}
        other, others = taken.setdefault(folder, (url, captions))
        if captions != others:
            raise UsageError(f"{other} and {url} differ in their images or captions. Remove one of them.")
        if other != url:
            continue
        metadata.folders += (folder and f"{folder}/",)
        # A row without a label does not get its folder's name for one.
        blank = {"label": None} if any("label" in row.fields for _, row in rows) else {}
        for number, (path, row) in enumerate(rows, 1):
            metadata.rows[path or f"{entry.name}-{number}"].append(row._replace(fields=row.fields | blank | row.fields))
    return metadata


def _described(
    source: Source, folder: str, images: Collection[str], fields: dict[str, Any], problem: str | None
) -> tuple[str | None, MetadataRow]:
    """With the path of the row's own image."""
    by_name = {name.strip().lower(): value for name, value in fields.items() if value}

    def path_in(chosen: str | None) -> str | None:
        # `datasets` makes the column `mask` of `mask_file_name`.
        column = path_column(by_name, chosen, source.kind) or path_column(by_name, f"{chosen or 'image'}_file_name")
        if column is None or not isinstance(cell := cell_of(by_name, column), str):
            return None
        path = composed(tidy(cell.strip()).removeprefix(f"{source.store.root}/"))
        below = posixpath.normpath(posixpath.join(folder, path))
        return path if below not in images and path.startswith(f"{folder}/") else below

    further = {name: path for name in source.file_fields if (path := path_in(name))}
    own = path_in(source.own_column if source.own_column not in (*source.file_kinds, *source.file_fields) else None)
    return own or next(iter(further.values()), None), MetadataRow(fields, problem, further)


def _rows(source: Source, entry: Entry) -> Iterator[tuple[dict[str, Any], str | None]]:
    """As JSON holds them, because the plan does. A file metadata.json often holds something else than rows."""
    files = [name for kind in source.file_kinds for name in source.named(kind)]
    known = [name + end for name in files for end in ("", "_file_name")] + source.named("text")
    with contextlib.suppress(NoHeader, NoRows):
        for row, problem in table_rows(source, entry, known, lambda _, kind: "binary" not in kind):
            yield json.loads(json.dumps(row, default=str)), problem
