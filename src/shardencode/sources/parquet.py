"""Parquet files and Hugging Face datasets. A file is a shard, or is cut into several."""

import contextlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from shardencode.errors import ShardFailed, UsageError, need_extra
from shardencode.options import RunOptions, option
from shardencode.sample import Record
from shardencode.shard import Shard, fingerprint
from shardencode.sources.base import InputFile, Listing, Sieve
from shardencode.sources.files import FileSource, extension
from shardencode.sources.parquet_rows import ParquetRows
from shardencode.sources.paths import Paths
from shardencode.sources.pieces import FilePiece, cut, piece_name, piece_of, usual_bytes, usual_rows, whole_name
from shardencode.sources.splits import Splits, dataset_splits
from shardencode.sources.table_file import TableFile, open_table
from shardencode.storage import Entry, Store, in_parallel
from shardencode.wording import some, suggest

log = logging.getLogger(__name__)

_WORTH_SHARING = 256 << 20


class ParquetSource(FileSource):
    """`type = "parquet"`."""

    key: str | None = None  # The column of keys.
    config: str | None = None  # One of those in the dataset's card.
    splits: list[str] | None = option(default=None, recipe=False)  # Those to encode.
    root: str | None = option(default=None, recipe=False)  # Where the paths of images start.
    shard_size: int | None = option(default=None, recipe=False, minimum=1)  # Rows in a piece of a new file.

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
        self._cut(listing, {shard.name: shard for shard in planned})
        self._add_named_images(listing, {shard.name: shard for shard in planned})
        return listing

    def look(self, planned: list[Shard]) -> Listing:
        listing, before = super().look(planned), {shard.name: shard for shard in planned}
        for at, shard in enumerate(listing.shards):
            if piece := piece_of(before[shard.name]):
                listing.shards[at] = self._piece(shard, shard.name, piece._replace(file_size=shard.size))
        with_images = [shard for shard in listing.shards if _lacking(before[shard.name]) is not None]
        self._add_named_images(replace(listing, shards=with_images), before)
        return listing

    def files_of(self, shard: Shard) -> list[InputFile]:
        """Of the images that rows name by path, a few stand for all."""
        named = [pair for pair in self._named_paths(shard) if pair[1]] if _lacking(shard) is not None else []
        found = ((field, self._paths.find(str(path))) for field, path in named[:: len(named) // 8 + 1])
        images = [InputFile(self.files, e, e.name, field) for field, e in found if e and not e.is_broken_link]
        entry, piece = self.entry(shard), piece_of(shard)
        span = range(entry.size)[piece.start : piece.start + piece.size] if piece else None
        return [InputFile(self.store, entry, span=span), *images]

    def entry(self, shard: Shard) -> Entry:
        piece = piece_of(shard)
        return super().entry(shard)._replace(size=piece.file_size if piece else shard.size)

    def splits_of(self, entries: list[Entry], listed: list[Entry]) -> Splits:
        # `datasets` leaves the results of map() beside a saved dataset.
        names = [entry.name for entry in entries if not entry.name.rpartition("/")[2].startswith("cache-")]
        if self.is_folder:  # A Feather file beside Parquet files is a copy of them, or about them.
            self._refuse_versions(listed)
            names = [name for name in names if not re.search(r"(^|/)_(delta_log|spark_metadata)/", name)]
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
        return key.rpartition("-")[0] == whole_name(shard.name).rpartition("/")[2]

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record]:
        with self._opened(shard, run) as table:
            yield from self._rows(table, shard).records(self.stem(shard.part[0]), run)

    def _refuse_versions(self, listed: list[Entry]) -> None:
        for log_file in (e.name for e in listed if re.search(r"(^|/)_delta_log/.*\.json$", e.name)):
            if re.search(rb'(?m)^\{"remove"', self.store.read(log_file) or b""):
                raise UsageError(
                    f"{self.path} is a Delta table that still holds the files of its earlier versions.\n"
                    "Write its current version out as plain Parquet, and give that as --input."
                )

    def _cut(self, listing: Listing, planned: dict[str, Shard]) -> None:
        """A planned file keeps its shards. If it has changed it is cut again, and spare pieces are empty."""
        by_file = defaultdict[str, list[Shard]](list)
        for shard in listing.shards:
            by_file[whole_name(shard.name)].append(shard)
        total = sum(shards[0].size for shards in by_file.values())

        def pieces_of(name: str) -> list[Shard]:
            first, had = by_file[name][0], [p for s in by_file[name] if (p := piece_of(planned.get(s.name, s)))]
            is_large = bool(self.shard_size) or first.size > 2 * usual_bytes(total)
            if not had and (first.name in planned or not is_large):
                return by_file[name]
            pieces = [piece._replace(file_size=first.size) for piece in had]
            if not had or (had[0].file_size, planned[first.name].part[1]) != (first.size, first.part[1]):
                with contextlib.suppress(ShardFailed), self._opened(first) as table:  # Reading it will name the fault.
                    rows = had[0].shard_size if had else self.shard_size or usual_rows(table, first.size, total)
                    new = cut(table, first.size, rows, self._rows(table, first).key)
                    pieces = new + [FilePiece(rows, first.size)] * (len(had) - len(new))
                    if len(pieces) == 1 and pieces[0].rows > 4 * rows and first.size > _WORTH_SHARING:
                        log.info("%s has one row group, so only one rank can work on it", self.url(first))
            if len(pieces) < 2:
                return [first]
            return [self._piece(first, piece_name(name, number), piece) for number, piece in enumerate(pieces)]

        listing.shards = [
            s for shards in in_parallel(pieces_of, by_file, 8 if self.store.remote else 1) for s in shards
        ]
        if any(map(piece_of, listing.shards)):
            for shard in (*listing.shards, *listing.missing):
                shard.number = -1

    def _piece(self, whole: Shard, name: str, piece: FilePiece) -> Shard:
        shard = self._shard(self.entry(whole), name, whole.split)
        return replace(shard, size=piece.size, part=[*shard.part, None, list(piece)])

    def _add_named_images(self, listing: Listing, planned: dict[str, Shard]) -> None:
        """Images that rows name by path go into the fingerprint, and the places of those that are missing into `part`.

        Opening every file would be slow, so the first of a split says whether the split names any.
        """
        firsts = {shard.split: shard for shard in reversed(listing.shards) if shard.size}
        splits = {
            split for split, shard in firsts.items() if any(p for _, p in self._named_paths(shard, sniffing=True))
        }
        find = Paths(self.files, self.extensions, lists=True).find
        for shard in listing.shards:
            old = planned.get(shard.name)
            lacked = _lacking(old) if old else None
            paths = (
                [path for _, path in self._named_paths(shard)] if shard.split in splits or lacked is not None else []
            )
            # Format 1 planned a shard by its file alone, and that is what can show a move.
            if not any(paths) or (old and lacked is None and not old.was_at(self.store.root)):
                continue
            entries = [entry if path and (entry := find(path)) and not entry.is_broken_link else None for path in paths]
            lacking, bare = [at for at, path in enumerate(paths) if path and not entries[at]], shard.fingerprint
            content = [shard.name, shard.size, [entry and entry.size for entry in entries]]
            versions = [shard.part[1], [entry and entry.version for entry in entries]]
            place = f"{self.store.root} {self.files.root}" if self.root else self.store.root
            shard.fingerprint = fingerprint(place, content, versions)
            shard.part = [*shard.part[:2], lacking, *shard.part[3:]]
            if old and lacked is None:
                shard.moved_from = [old.fingerprint, *old.moved_from] if old.matches(bare) else []
            elif old and old.size == shard.size and (lost := set(lacking).difference(lacked or ())):
                listing.unreachable[shard.name] = self.files.url(str(paths[min(lost)]))

    def _named_paths(self, shard: Shard, *, sniffing: bool = False) -> list[tuple[str, str | None]]:
        with contextlib.suppress(ShardFailed), self._opened(shard) as table:
            return self._rows(table, shard).paths(sniffing=sniffing)
        return []

    def _rows(self, table: TableFile, shard: Shard) -> ParquetRows:
        if self.key and self.key not in table.schema.names:
            raise UsageError(
                f"{self.url(shard)} has no column {self.key}. Set input.key to {some(table.schema.names)}."
            )
        return ParquetRows(self, table, piece_of(shard), self.key, self._paths, has_root=bool(self.root))

    @cached_property
    def _paths(self) -> Paths:
        return Paths(self.files, self.extensions, lists=False)

    def _opened(self, shard: Shard, run: RunOptions | None = None) -> contextlib.AbstractContextManager[TableFile]:
        return open_table(self.store, self.entry(shard), (run or self.run).max_expansion)


def _lacking(shard: Shard) -> list[int] | None:
    """None if its rows name no file."""
    return shard.part[2] if len(shard.part) > 2 else None
