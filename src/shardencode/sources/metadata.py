"""The metadata files of a Hugging Face image folder. Each has rows for the images in and below its own folder."""

import contextlib
import json
import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardencode.sources.any_table import table_rows
from shardencode.sources.base import Source
from shardencode.sources.caption_map import composed, tidy
from shardencode.sources.csv import NoHeader
from shardencode.sources.json_list import path_column
from shardencode.storage import Entry

log = logging.getLogger(__name__)

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

Described = tuple[dict[str, Any], str | None]  # A row's fields, and what is wrong with it.


@dataclass
class Metadata:
    """What all of a folder's metadata files say."""

    rows: dict[str, list[Described]] = field(default_factory=lambda: defaultdict(list))  # By the image's path.
    folders: tuple[str, ...] = ()  # Those that have such a file, each with a slash at its end, or empty.


def read_metadata(source: Source, files: list[Entry], images: Collection[str]) -> Metadata:
    """`images` has the folder's, composed. A file that names none of them is not the folder's metadata."""
    metadata = Metadata()
    for entry in files:
        folder, rows, url = posixpath.dirname(entry.name), list(_rows(source, entry)), source.store.url(entry.name)
        paths = [_image_path(source, folder, fields, images) for fields, _ in rows]
        if not any(path in images for path in paths):
            log.warning("%s is not read, because it has no column file_name that names an image in its folder", url)
            continue
        if (prefix := folder and f"{folder}/") in metadata.folders:
            log.warning("%s is not read, because its folder has another metadata file", url)
            continue
        metadata.folders += (prefix,)
        # A row without a label does not get its folder's name for one.
        blank = {"label": None} if any("label" in fields for fields, _ in rows) else {}
        for number, (path, (fields, problem)) in enumerate(zip(paths, rows, strict=True), 1):
            metadata.rows[path or f"{entry.name}-{number}"].append((fields | blank | fields, problem))
    return metadata


def _image_path(source: Source, folder: str, fields: dict[str, Any], images: Collection[str]) -> str | None:
    by_name = {name.strip().lower(): value for name, value in fields.items() if value}
    chosen = source.image if source.image != "image" else None
    # `datasets` makes the column `mask` of `mask_file_name`.
    column = path_column(by_name, chosen) or path_column(by_name, f"{chosen or 'image'}_file_name")
    if column is None:
        return None
    path = composed(tidy(by_name[column].strip()).removeprefix(f"{source.store.root}/"))
    below = posixpath.normpath(posixpath.join(folder, path))
    return path if below not in images and path.startswith(f"{folder}/") else below


def _rows(source: Source, entry: Entry) -> Iterator[Described]:
    """As JSON holds them, because the plan does."""
    known = [name for name in (source.image, *source.named("text")) if name]
    with contextlib.suppress(NoHeader):
        for row, problem in table_rows(source, entry, known, lambda _, kind: "binary" not in kind):
            yield json.loads(json.dumps(row, default=str)), problem
