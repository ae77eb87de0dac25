"""Parquet files and Hugging Face datasets. Each file is a shard."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from shardencode.errors import ShardFailed, UsageError, need_extra
from shardencode.options import RunOptions, option
from shardencode.sample import IMAGE_NAMES, META_NAMES, Record
from shardencode.shard import Shard, fingerprint
from shardencode.sources.base import Listing, Sieve
from shardencode.sources.files import FileSource, finder
from shardencode.wording import some, suggest

_ROWS_AT_ONCE = 32


class ParquetSource(FileSource):
    """`type = "parquet"`."""

    key: str | None = None  # The column of keys.
    splits: list[str] | None = option(default=None, recipe=False)  # Those to encode.

    suffixes: ClassVar = (".parquet", ".pq", ".arrow")
    unique_keys: ClassVar = False

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        need_extra("pyarrow", "parquet", 'input.type = "parquet"')
        listing = super().plan(planned, without_outputs)
        found = {shard.split for shard in listing.shards}
        for name in set(self.splits or ()) - found - {s.split for s in planned if s.name in listing.unreachable}:
            raise UsageError(f"{self.path} has no split {name}, which input.splits names. {suggest(name, found)}")
        # `datasets` leaves the results of map() beside a saved dataset.
        shards = [shard for shard in listing.shards if not shard.name.rpartition("/")[2].startswith("cache-")]
        listing.shards = [shard for shard in shards if self.covers(shard)]
        self._add_named_images(listing, {shard.name: shard for shard in planned})
        return listing

    def covers(self, shard: Shard) -> bool:
        return super().covers(shard) and (not self.splits or shard.split in self.splits)

    def column_types(self, shard: Shard) -> dict[str, Any]:
        with self._opened(shard) as (schema, _, _):
            return {column.name: column.type for column in schema}

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record]:
        with self._opened(shard) as (schema, total, batches):
            if self.key and self.key not in schema.names:
                raise UsageError(f"{self.url(shard)} has no column {self.key}. Set input.key to {some(schema.names)}.")
            key = self.key or next((name for name in ("key", "__key__") if name in schema.names), None)
            image = self._image_column(schema)
            plain = [column.name for column in schema if "binary" not in str(column.type)]
            has_meta = any(name.lower() in META_NAMES for name in schema.names)
            rows = (row for batch in batches for row in batch.to_pylist())
            for index, row in enumerate(rows):
                name = f"{shard.name.rpartition('/')[2]}-{index:06d}" if not key or row[key] is None else str(row[key])
                if not has_meta:
                    row["meta"] = json.dumps({column: row[column] for column in plain}, default=str)
                record = Record(name, row, (index + 1) / total if total else 0, place=f"row {index}")
                self._fetch_image(record, image, run)
                yield record

    def _add_named_images(self, listing: Listing, planned: dict[str, Shard]) -> None:
        """Images that rows name by path go into the fingerprint, and the rows that lack theirs into `part`.

        Opening every file would be slow, so the first of a split says whether the split names any.
        """
        firsts = {shard.split: shard for shard in reversed(listing.shards) if shard.size}
        splits = {split for split, shard in firsts.items() if any(self._image_paths(shard, most=1) or ())}
        find = finder(self.store)
        for shard in listing.shards:
            old = planned.get(shard.name)
            had_images = old is not None and len(old.part) > 2
            paths = self._image_paths(shard) if shard.split in splits or had_images else None
            if not paths or not any(paths):
                continue
            entries = [entry if path and (entry := find(path)) and not entry.is_broken_link else None for path in paths]
            lacking = [row for row, path in enumerate(paths) if path and not entries[row]]
            bare = replace(shard)
            content = [shard.name, shard.size, [entry and entry.size for entry in entries]]
            versions = [shard.part[1], [entry and entry.version for entry in entries]]
            shard.fingerprint, shard.part = fingerprint(self.store.root, content, versions), [*shard.part, lacking]
            if old and not had_images:  # Release 1.0 planned it by the file alone.
                bare.succeed(old)
                if bare.matches(old.fingerprint):
                    shard.moved_from = [old.fingerprint, *old.moved_from]
            elif old and old.size == shard.size and (lost := set(lacking).difference(old.part[2])):
                listing.unreachable[shard.name] = self.store.url(str(paths[min(lost)]))

    def _image_paths(self, shard: Shard, most: int | None = None) -> list[str | None] | None:
        """A path or None for each row of `most` batches. None if there can be no paths, or the file is damaged."""
        with contextlib.suppress(ShardFailed):
            with self._opened(shard) as (schema, _, _):
                column = self._image_column(schema)
                if column not in schema.names or "string" not in str(schema.field(column).type):
                    return None
            with self._opened(shard, [column]) as (_, _, batches):
                return [
                    _path_in(cell) for batch in itertools.islice(batches, most) for cell in batch[column].to_pylist()
                ]
        return None

    def _image_column(self, schema: Any) -> str:
        return self.image or next((name for name in schema.names if name.lower() in IMAGE_NAMES), "")

    def _fetch_image(self, record: Record, column: str, run: RunOptions) -> None:
        """A dataset may hold the path of an image in place of its bytes."""
        value = record.fields.get(column)
        if (path := _path_in(value)) is None:
            return
        entry = None if "://" in path or "\0" in path else self.store.stat(path)
        if entry is None or entry.is_broken_link or entry.size > run.max_sample_mb << 20:
            record.problem = f"missing image: {path} is not in {self.store.root}, or is over run.max_sample_mb"
        else:
            data = b"".join(self.store.blocks(entry))
            record.fields[column] = {"bytes": data, "path": path} if isinstance(value, dict) else data

    @contextlib.contextmanager
    def _opened(
        self, shard: Shard, columns: list[str] | None = None
    ) -> Iterator[tuple[Any, int | None, Iterator[Any]]]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        file = self.store.seekable(self.entry(shard))
        try:
            if file.peek(4).startswith(b"\xff\xff\xff\xff"):
                # An Arrow stream that is cut between two batches reads as a shorter healthy one.
                file.seek(-min(8, shard.size), 2)
                if file.read() != b"\xff\xff\xff\xff\0\0\0\0":
                    raise pa.ArrowInvalid("it is truncated, with no end marker")
                file.seek(0)
                stream = pa.ipc.open_stream(file)
                yield stream.schema, None, stream
            else:
                table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
                yield (
                    table.schema_arrow,
                    table.metadata.num_rows,
                    table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False),
                )
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ShardFailed(f"{self.url(shard)} is damaged or not Parquet: {error}\nReplace the file.") from None


def _path_in(cell: Any) -> str | None:
    path = cell.get("path") if isinstance(cell, dict) and not cell.get("bytes") else cell
    return path if isinstance(path, str) else None
