"""Parquet files and Hugging Face datasets. Each file is a shard."""

import contextlib
import json
import logging
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from shardencode.errors import ShardFailed, UsageError, need_extra
from shardencode.media.containers import is_base64_image
from shardencode.options import RunOptions, option
from shardencode.sample import IMAGE_NAMES, META_NAMES, Record
from shardencode.shard import Shard, fingerprint
from shardencode.sources.base import InputFile, Listing, Sieve
from shardencode.sources.files import FileSource, extension, finder
from shardencode.sources.rows import FAILED_DOWNLOAD, RepeatedKeys, is_failed_download, squashed
from shardencode.sources.splits import Splits, dataset_splits
from shardencode.sources.table_file import TableFile, open_table, shares_cells
from shardencode.storage import Entry, Store
from shardencode.wording import some, suggest

log = logging.getLogger(__name__)

_ROWS_TO_SNIFF = 32
_PATH_NAMES = ("filename", "filepath", "imagepath", "imagename", "path")


class ParquetSource(FileSource):
    """`type = "parquet"`."""

    key: str | None = None  # The column of keys.
    config: str | None = None  # One of those in the dataset's card.
    splits: list[str] | None = option(default=None, recipe=False)  # Those to encode.
    root: str | None = option(default=None, recipe=False)  # Where the paths of images start.

    suffixes: ClassVar = (".parquet", ".pq", ".arrow", ".feather")
    unique_keys: ClassVar = False
    location_keys: ClassVar = ("path", "root")

    @cached_property
    def files(self) -> Store:
        """Where the images are that rows name by path."""
        return self.open_store(self.root) if self.root else self.store

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        need_extra("pyarrow", "parquet", 'input.type = "parquet"')
        listing = super().plan(planned, without_outputs)
        found = {shard.split for shard in listing.shards}
        for name in set(self.splits or ()) - found - {s.split for s in planned if s.name in listing.unreachable}:
            raise UsageError(f"{self.path} has no split {name}, which input.splits names. {suggest(name, found)}")
        listing.shards = [shard for shard in listing.shards if self.covers(shard)]
        self._add_named_images(listing, {shard.name: shard for shard in planned})
        return listing

    def look(self, planned: list[Shard]) -> Listing:
        listing, with_images = super().look(planned), {shard.name: shard for shard in planned if len(shard.part) > 2}
        self._add_named_images(
            replace(listing, shards=[s for s in listing.shards if s.name in with_images]), with_images
        )
        return listing

    def files_of(self, shard: Shard) -> list[InputFile]:
        """Of the images that rows name by path, a few stand for all."""
        paths = list(filter(None, self._image_paths(shard) or ())) if len(shard.part) > 2 else []
        named = (
            self.files.stat(path) for path in paths[:: len(paths) // 8 + 1] if "://" not in path and "\0" not in path
        )
        images = [InputFile(self.files, e, e.name, self.image or "image") for e in named if e and not e.is_broken_link]
        return super().files_of(shard) + images

    def splits_of(self, entries: list[Entry], listed: list[Entry]) -> Splits:
        # `datasets` leaves the results of map() beside a saved dataset.
        names = [entry.name for entry in entries if not entry.name.rpartition("/")[2].startswith("cache-")]
        if self.is_folder:  # A Feather file beside Parquet files is a copy of them, or about them.
            names = [name for name in names if extension(name) != "feather"] or names
        elif self.config:
            raise UsageError(f"input.config needs the dataset's own folder as --input, and not {self.path}.")
        if not self.is_folder or not names:
            by_name = super().splits_of(entries, listed)
            return {name: by_name[name] for name in names}
        others = {entry.name for entry in listed}
        splits, has_card = dataset_splits(self.store, names, others, self.config)
        if left := [name for name in names if name not in splits]:
            level = logging.INFO if has_card else logging.WARNING
            log.log(level, "left out, as in no split of this config: %s. A glob as --input reads all", some(left, 3))
        return splits

    def covers(self, shard: Shard) -> bool:
        return super().covers(shard) and (not self.splits or shard.split in self.splits)

    def column_types(self, shard: Shard) -> dict[str, Any]:
        with self._opened(shard) as table:
            return {column.name: column.type for column in table.schema}

    def is_row_number(self, shard: Shard, key: str) -> bool:
        return key.rpartition("-")[0] == shard.name.rpartition("/")[2]

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record]:
        with self._opened(shard, run) as table:
            schema, total = table.schema, table.row_count
            if self.key and self.key not in schema.names:
                raise UsageError(f"{self.url(shard)} has no column {self.key}. Set input.key to {some(schema.names)}.")
            key = self.key or next((name for name in ("key", "__key__") if name in schema.names), None)
            image, repeats = self._image_column(schema), RepeatedKeys()
            plain = [column.name for column in schema if "binary" not in str(column.type)]
            has_meta = any(name.lower() in META_NAMES for name in schema.names)
            stem = self.stem(shard.part[0]).rpartition("/")[2]
            for index, (row, problem) in enumerate(_rows(table, key, run)):
                name = f"{stem}-{index:06d}" if not key or row[key] is None else str(row[key])
                record = Record(name, row, (index + 1) / total if total else 0, problem, f"row {index}")
                if not problem:
                    cell = row.get(image)
                    if not has_meta:
                        shown = (c for c in plain if c != image or not _is_base64(cell))
                        row["meta"] = json.dumps({column: row[column] for column in shown}, default=str)
                    if key:
                        others = repr([row[column] for column in plain]) if has_meta else row["meta"]
                        record.key = repeats.key_for(name, _identity(cell), hash(others))
                    if image in row and not cell and is_failed_download(row):
                        record.filtered = FAILED_DOWNLOAD
                    else:
                        self._fetch_image(record, image, run)
                yield record

    def _add_named_images(self, listing: Listing, planned: dict[str, Shard]) -> None:
        """Images that rows name by path go into the fingerprint, and the rows that lack theirs into `part`.

        Opening every file would be slow, so the first of a split says whether the split names any.
        """
        firsts = {shard.split: shard for shard in reversed(listing.shards) if shard.size}
        splits = {split for split, shard in firsts.items() if any(self._image_paths(shard, sniffing=True) or ())}
        find = finder(self.files)
        for shard in listing.shards:
            old = planned.get(shard.name)
            had_images = old is not None and len(old.part) > 2
            paths = self._image_paths(shard) if shard.split in splits or had_images else None
            if not paths or not any(paths):
                continue
            entries = [entry if path and (entry := find(path)) and not entry.is_broken_link else None for path in paths]
            lacking = [row for row, path in enumerate(paths) if path and not entries[row]]
            bare = shard.fingerprint
            content = [shard.name, shard.size, [entry and entry.size for entry in entries]]
            versions = [shard.part[1], [entry and entry.version for entry in entries]]
            place = f"{self.store.root} {self.files.root}" if self.root else self.store.root
            shard.fingerprint, shard.part = fingerprint(place, content, versions), [*shard.part, lacking]
            if old and not had_images:  # Format 1 planned it by the file alone.
                shard.moved_from = [old.fingerprint, *old.moved_from] if old.matches(bare) else []
            elif old and old.size == shard.size and (lost := set(lacking).difference(old.part[2])):
                listing.unreachable[shard.name] = self.files.url(str(paths[min(lost)]))

    def _image_paths(self, shard: Shard, *, sniffing: bool = False) -> list[str | None] | None:
        """A path or None for each row, or for the first few. None if there can be no paths, or the file is damaged."""
        with contextlib.suppress(ShardFailed), self._opened(shard) as table:
            column = self._image_column(table.schema)
            if column not in table.schema.names or "string" not in str(table.schema.field(column).type):
                return None
            paths: list[str | None] = []
            for batch in () if sniffing and table.embeds_images(column) else table.batches([column]):
                paths += map(self._path_in, batch[column].to_pylist())
                if sniffing and len(paths) >= _ROWS_TO_SNIFF:
                    break
            return paths
        return None

    def _image_column(self, schema: Any) -> str:
        usual = self.image or next((name for name in schema.names if name.lower() in IMAGE_NAMES), "")
        # Without `root` such a column may only say where a row came from, in a job that needs no image.
        return usual or next((name for name in schema.names if self.root and squashed(name) in _PATH_NAMES), "")

    def _path_in(self, cell: Any) -> str | None:
        path = cell.get("path") if isinstance(cell, dict) and not cell.get("bytes") else cell
        if not isinstance(path, str) or is_base64_image(path):
            return None
        return path.replace("\\", "/").removeprefix(f"{self.files.root}/") if self.root else path

    def _fetch_image(self, record: Record, column: str, run: RunOptions) -> None:
        """A dataset may hold the path of an image in place of its bytes."""
        value = record.fields.get(column)
        if (path := self._path_in(value)) is None:
            return
        entry = None if "://" in path or "\0" in path else self.files.stat(path)
        if entry is None or entry.is_broken_link:
            record.problem = (
                f"missing image: {path[:200]} is not in {self.files.root}; input.root says where paths start"
            )
        elif entry.size > run.max_sample_mb << 20:
            record.problem = f"sample too large: {path} has {entry.size:,} bytes, over run.max_sample_mb"
        else:
            data = b"".join(self.files.blocks(entry))
            field = column if self.image or column.lower() in IMAGE_NAMES else "image"
            record.fields[field] = {"bytes": data, "path": path} if isinstance(value, dict) else data

    def _opened(self, shard: Shard, run: RunOptions | None = None) -> contextlib.AbstractContextManager[TableFile]:
        return open_table(self.store, self.entry(shard), (run or RunOptions).max_expansion)


def _rows(table: TableFile, key: str | None, run: RunOptions) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Each with its problem. Of a row that is too large, only the key is copied out of its batch."""
    most = run.max_sample_mb << 20
    for batch in table.batches():
        if batch.nbytes <= most:
            yield from ((row, None) for row in batch.to_pylist())
            continue
        for one in (batch.slice(at, 1) for at in range(len(batch))):
            if one.nbytes <= most or (key and one[key].nbytes > most) or shares_cells(one):
                yield one.to_pylist()[0], None
            else:
                problem = f"sample too large: its {one.nbytes:,} bytes are over run.max_sample_mb"
                yield {key: one[key][0].as_py()} if key else {}, problem


def _is_base64(cell: Any) -> bool:
    return isinstance(cell, str) and is_base64_image(cell)


def _identity(cell: Any) -> Hashable:
    """The same for the same image."""
    value = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    return (len(value), zlib.crc32(value)) if isinstance(value, bytes) else hash(str(value))
