"""The rows of one Parquet shard as records, with the files that they name."""

import json
import urllib.parse
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

from shardencode.media.containers import is_base64_image
from shardencode.media.fields import JSON_NAMES
from shardencode.options import RunOptions
from shardencode.reasons import Reason, over_limit
from shardencode.sample import Record
from shardencode.sources.base import FILE_KINDS, Source
from shardencode.sources.fetching import fetched, is_left_in_place
from shardencode.sources.paths import Paths, cell_of
from shardencode.sources.pieces import FilePiece, repeated_keys
from shardencode.sources.rows import FAILED_DOWNLOAD, RepeatedKeys, is_failed_download, squashed
from shardencode.sources.table_file import TableFile, shares_cells

_ROWS_TO_SNIFF = 32
_PATH_NAMES = ("filename", "filepath", "imagepath", "imagename", "path")


class ParquetRows:
    """Those of an open file, or of a piece of it."""

    def __init__(
        self,
        source: Source,
        table: TableFile,
        piece: FilePiece | None,
        key: str | None,
        paths: Paths,
        *,
        has_root: bool,
    ) -> None:
        self._source, self._table, self._paths = source, table, paths
        self._piece, self._groups = piece or FilePiece(0, 0, rows=table.row_count or 0), piece.groups if piece else None
        self._types = {column.name: str(column.type) for column in table.schema}
        self.key = key or next((name for name in ("key", "__key__") if name in self._types), None)
        self._files: dict[str, tuple[str, str]] = {}  # By the name of the cells: the record's field, and its kind.
        for kind in reversed(source.file_kinds):  # So a table may have a column of pictures and one of videos.
            usual = (n for n in self._types if n.lower() in FILE_KINDS[kind].usual_names and n not in self._files)
            if name := getattr(source, kind) or next(usual, None):
                self._files[name] = name, kind
        # Without `root` such a column may only say where a row came from, in a job that needs no image.
        named = [name for name in self._types if squashed(name) in (*_PATH_NAMES, f"{source.kind}path")]
        if has_root and named and not self._files:
            self._files[named[0]] = source.kind, source.kind
        self._files |= {name: (name, f"{kind} {name}") for name, kind in source.file_fields.items()}
        self._columns = {name: column for name in self._files if (column := self._column_of(name))}
        self._by_path = [name for name, column in self._columns.items() if self._may_hold_paths(column)]

    def paths(self, *, sniffing: bool) -> list[tuple[str, str | None]]:
        """A field and its path, for each cell that may hold one, or for those of the first few rows."""
        names = [name for name in self._by_path if not (sniffing and self._table.embeds_images(self._columns[name]))]
        columns, found = list({self._columns[name] for name in names}), list[tuple[str, str | None]]()
        for batch in self._table.batches(columns, self._groups) if columns else ():
            rows = batch.select(columns).to_pylist()
            found += ((self._files[n][0], self._paths.path_in(cell_of(row, n))) for row in rows for n in names)
            if sniffing and len(found) >= _ROWS_TO_SNIFF:
                break
        return found

    def records(self, stem: str, run: RunOptions) -> Iterator[Record]:
        """`stem` is the file's path without its extension."""
        key, piece, repeats = self.key, self._piece, RepeatedKeys(self._piece.earlier)
        *folders, stem = stem.split("/")
        columns = self._needed_columns()
        partition = {name: value for name, value in _partition(folders).items() if self._source.wants(name)}
        plain = [name for name in columns or self._types if "binary" not in self._types[name]]
        has_meta = any(name.lower() in JSON_NAMES for name in self._types)
        for done, (row, problem) in enumerate(self._rows(columns, run), 1):
            index = piece.first_row + done - 1
            name = f"{stem}-{index:06d}" if not key or row[key] is None else str(row[key])
            record = Record(name, row, done / piece.rows if piece.rows else 0, problem, f"row {index}")
            if not problem:
                cells = {name: cell_of(row, name) for name in self._columns}
                if not has_meta:
                    shown = (c for c in plain if c not in cells or not is_base64_image(str(row[c])))
                    row["meta"] = json.dumps({column: row[column] for column in shown}, default=str)
                if key:
                    others = repr([row[column] for column in plain]) if has_meta else row["meta"]
                    if repeats.clashes(name, files := tuple(map(_identity, cells.values()))):
                        record.problem = "repeated key: an earlier row has it, with another image; set input.key"
                    record.key = repeats.key_for(name, files, hash(others))
                row |= {name: value for name, value in partition.items() if name not in row}
                if cells and not any(cells.values()) and is_failed_download(row):
                    record.filtered = FAILED_DOWNLOAD
                for name in self._by_path if not (record.filtered or record.problem) else ():
                    self._fetch(record, name, cells[name], run)
            yield record

    def _column_of(self, name: str) -> str | None:
        """`images` for `images.0`."""
        fitting = [column for column in self._types if f"{name.lower()}.".startswith(f"{column.lower()}.")]
        return max(fitting, key=len, default=None)

    def _may_hold_paths(self, column: str) -> bool:
        return "string" in self._types[column] or self._types[column].startswith(("int", "uint"))

    def _needed_columns(self) -> list[str] | None:
        """None for all. Only columns of files are left out, and only if no key depends on them."""
        wants, columns = self._source.wants, set(self._columns.values())
        needed = {column for name, column in self._columns.items() if wants(self._files[name][0])} | {self.key}
        heavy = {n for n, kind in self._types.items() if "binary" in kind or (n in columns and not wants("meta"))}
        kept = [name for name in self._types if name not in heavy or name in needed or wants(name)]
        if len(kept) in (0, len(self._types)) or (self.key and repeated_keys(self._table, self.key, self._groups)):
            return None
        return kept

    def _rows(self, columns: list[str] | None, run: RunOptions) -> Iterator[tuple[dict[str, Any], Reason | None]]:
        """Each with its problem. Of a row that is too large, only the key is copied out of its batch."""
        most, key = run.max_sample_mb << 20, self.key
        for whole in self._table.batches(columns, self._groups):
            batch = whole.select(columns) if columns else whole
            if batch.nbytes <= most and not shares_cells(batch):
                yield from ((row, None) for row in batch.to_pylist())
                continue
            for one in (batch.slice(at, 1) for at in range(len(batch))):
                if one.nbytes <= most or (key and one[key].nbytes > most) or shares_cells(one):
                    yield one.to_pylist()[0], None
                else:
                    problem = over_limit("max_sample_mb", f"sample too large: its {one.nbytes:,} bytes are over")
                    yield {key: one[key][0].as_py()} if key else {}, problem

    def _fetch(self, record: Record, name: str, cell: Any, run: RunOptions) -> None:
        """A dataset may hold the path of an image in place of its bytes."""
        field, what = self._files[name]
        if not self._source.wants(field) or (path := self._paths.path_in(cell)) is None:
            return
        if (entry := self._paths.find(path)) is None or entry.is_broken_link:
            record.problem = f"missing {what}: {self._paths.why_missing(path)}"
        elif entry.size > run.max_sample_mb << 20 and not is_left_in_place(self._source, entry, run):
            record.problem = over_limit("max_sample_mb", f"sample too large: {path} has {entry.size:,} bytes, over")
        else:
            data = fetched(self._source, self._paths.store, entry, run)
            record.fields[field] = {"bytes": data, "path": path} if isinstance(cell, dict) else data


def _partition(folders: list[str]) -> dict[str, str | None]:
    """The columns that Hive, Spark and Arrow keep in the names of folders, as in `label=cat`."""
    pairs = (map(urllib.parse.unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def _identity(cell: Any) -> Hashable:
    """The same for the same image."""
    value = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    return (len(value), zlib.crc32(value)) if isinstance(value, bytes) else hash(str(value))
