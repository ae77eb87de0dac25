"""Parquet, with one schema for the whole job. A field named `folder/column` goes into that folder's files."""

import contextlib
import glob
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from shardencode.errors import ShardFailed, UsageError, need_extra
from shardencode.media.images import EXTENSIONS
from shardencode.media.text import decode
from shardencode.options import option
from shardencode.sample import weigh
from shardencode.shard import Shard, digest
from shardencode.sinks.base import Files, Row, Sink, Stored
from shardencode.sinks.fields import Field
from shardencode.sinks.members import json_text, json_value

_ROW_GROUP_BYTES = 16 << 20
_BINARY = {*EXTENSIONS, "image", "npy", "npz", "pth", "pt", "bin"}


class ParquetSink(Sink):
    """`type = "parquet"`."""

    key_column: str = "key"  # Empty for none.
    short_names: dict[str, str] | None = option(default=None, recipe=False)  # By model, for the Hub's splits.

    def check_fields(self) -> None:
        need_extra("pyarrow", "parquet", 'output.type = "parquet"')
        if any(self.key_column in columns for columns in self.groups.values()):
            raise UsageError(f"{self.key_column} is both a field and the column of keys. Change output.key_column.")

    @cached_property
    def groups(self) -> dict[str, dict[str, Field]]:
        """By folder, the fields by column name."""
        groups: dict[str, dict[str, Field]] = defaultdict(dict)
        for field in self.schema.fields:
            folder, _, column = field.name.rpartition("/")
            groups[folder][column] = field
        return groups

    def name(self, folder: str, shard: Shard) -> str:
        return f"{folder}/{shard.name}.parquet".lstrip("/")

    def names_of(self, shard: Shard) -> list[str]:
        return [self.name(folder, shard) for folder in self.groups]

    def extra_files(self, shards: list[Shard]) -> dict[str, str]:
        """A dataset card, without which `datasets.load_dataset` takes the receipts for data."""
        configs: list[dict[str, Any]] = []
        for folder in self.groups:
            splits: dict[str, list[str]] = defaultdict(list)
            for shard in shards:
                splits[shard.split].append(self.name(folder, shard))
            # A glob, because a shard without samples has no file.
            globs = {
                split: sorted({_glob(name, split if len(splits) > 1 else None) for name in names})
                for split, names in splits.items()
            }
            files = [{"split": split, "path": paths} for split, paths in globs.items()]
            configs.append({"config_name": folder or "default", "default": not configs, "data_files": files})
        return {"README.md": _card(json.dumps(configs))}

    def is_unedited(self, extra_file: bytes) -> bool:
        text = extra_file.decode(errors="replace")
        return text == _card(text.partition("configs: ")[2].partition("\n")[0])

    def column_types(self, stated: dict[str, Any], finished: Shard) -> dict[str, Any]:
        import pyarrow as pa

        types = dict(stated)
        for folder, fields in self.groups.items():
            schema = self._schema_of(self.name(folder, finished))
            for column, field in fields.items():
                if field.value.startswith("input.") and not field.is_array:
                    name = field.value.removeprefix("input.")
                    types[name] = schema.field(column).type
                    if types[name] == pa.string() != stated.get(name):  # As text, which takes any value.
                        del types[name]
        return types

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_Writer":
        return _Writer(self, shard, files, column_types)

    def read(self, stored: Stored) -> Iterator[tuple[str, Row]]:
        if not stored.count:
            return
        for index, parts in enumerate(zip(*(self._rows(folder, stored) for folder in self.groups), strict=True)):
            row = {name: value for part in parts for name, value in part.items()}
            yield row.pop("") if self.key_column else f"{stored.shard.name}-{index:06d}", row

    def _schema_of(self, name: str) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if entry := self.store.stat(name):
            with contextlib.suppress(pa.ArrowException, OSError, UnicodeDecodeError):
                return pq.read_schema(self.store.seekable(entry))
        raise ShardFailed(f"{self.store.url(name)} is missing or damaged. Run `shardencode verify --deep --repair`.")

    def _rows(self, folder: str, stored: Stored) -> Iterator[Row]:
        import pyarrow.parquet as pq

        file = self.store.seekable(self.entry(self.name(folder, stored.shard), stored.sizes))
        for batch in pq.ParquetFile(file).iter_batches(64, use_threads=False):
            columns = {"": batch[self.key_column].to_pylist()} if self.key_column else {}
            for column, field in self.groups[folder].items():
                if field.is_array:
                    columns[field.name] = _from_arrow(batch[column], stored.forms[field.name]["shape"])
                else:
                    values = batch[column].to_pylist()
                    columns[field.name] = list(map(json_value, values)) if field.value == "input.meta" else values
            yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


class _Writer:
    """A shard without samples gets no file, since nothing says what types its columns would have."""

    def __init__(self, sink: ParquetSink, shard: Shard, files: Files, column_types: dict[str, Any]) -> None:
        self._sink, self._shard, self._files, self._types = sink, shard, files, column_types
        self._writers: dict[str, Any] = {}
        self._depths: dict[str, int] = {}
        self._keys: list[str] = []
        self._rows: list[Row] = []
        self._bytes = 0

    def write(self, key: str, row: Row) -> None:
        self._keys.append(key)
        self._rows.append(row)
        self._bytes += weigh(row)
        if self._bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        if self._rows:
            self._flush()
        for writer in self._writers.values():
            writer.close()

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        for folder, fields in self._sink.groups.items():
            columns = {self._sink.key_column: pa.array(self._keys, pa.string())} if self._sink.key_column else {}
            columns |= {column: self._column(field) for column, field in fields.items()}
            table = pa.table(columns)
            if folder not in self._writers:
                file = self._files.create(self._sink.name(folder, self._shard))
                texts = [column.name for column in table.schema if column.type == pa.string()]
                self._writers[folder] = pq.ParquetWriter(file, table.schema, use_dictionary=texts)
            self._writers[folder].write_table(table)
        self._keys, self._rows, self._bytes = [], [], 0

    def _column(self, field: Field) -> Any:
        """The type follows from the job and never from the values, which may all be null in one shard."""
        import pyarrow as pa

        values = [row[field.name] for row in self._rows]
        name = field.value.removeprefix("input.")
        try:
            if field.is_array:
                return _to_arrow(values, self._depths.setdefault(field.name, max(row.ndim for row in values)))
            if field.value == "job.created":
                return pa.array([datetime.fromisoformat(v).replace(tzinfo=None) for v in values], pa.timestamp("ns"))
            if self._types.get(name, pa.null()) != pa.null() and name not in ("key", "text", "meta", "image"):
                return _exactly(values, self._types[name], field.default)
            if name.rpartition(".")[2] in _BINARY:
                return pa.array(values, pa.binary())
            return pa.array(list(map(_as_text, values)), pa.string())
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise ShardFailed(
                f"{field.value} in shard {self._shard.name} does not fit the column {field.name}: {error}.\n"
                "Give the field a dtype, or use another output.type, with another --output."
            ) from None


def _card(configs: str) -> str:
    """The digest shows whether anyone has edited the configs."""
    return f"---\nconfigs: {configs}\n---\nEncoded by shardencode. <!-- {digest(configs)} -->\n"


def _as_text(value: Any) -> str | None:
    if isinstance(value, bytes):
        return decode(value)[0]
    return value if value is None or isinstance(value, str) else json_text(value)


def _exactly(values: list[Any], arrow_type: Any, default: Any) -> Any:
    """Arrow would cut 5.75 to an integer, and drop a struct's unknown keys, without a word."""
    import pyarrow as pa

    column = pa.array(values, arrow_type)
    for given, kept in zip(values, column.to_pylist(), strict=True):
        if given != kept and given != default and repr(given) != repr(kept):  # NaN equals itself only as text.
            raise ValueError(f"{str(given)[:40]} is no {arrow_type}, the type of this output's column")
    return column


def _to_arrow(rows: list[np.ndarray], depth: int) -> Any:
    """Lists nested that deep. Rows may differ in shape."""
    import pyarrow as pa

    if any(row.ndim > depth or (row.size and row.ndim < depth) for row in rows):
        raise ValueError("its rows differ in their number of dimensions")
    shapes = np.array([row.shape + (0,) * (depth - row.ndim) for row in rows], np.int32)
    values = pa.array(np.concatenate([row.reshape(-1) for row in rows]))
    for level in reversed(range(depth)):
        lengths = np.repeat(shapes[:, level], shapes[:, :level].prod(1))
        values = pa.ListArray.from_arrays(np.append(0, lengths).cumsum(dtype=np.int32), values)
    return values


def _from_arrow(column: Any, usual_shape: list[int]) -> list[np.ndarray]:
    """Nested lists cannot say how wide an empty row is, so that is as usual."""
    counts, sizes = np.ones(len(column), int), []
    for usual in itertools.chain(usual_shape, itertools.repeat(0)):
        if not hasattr(column, "value_lengths"):
            break
        first_lengths = np.append(column.value_lengths().to_numpy(), 0)[counts.cumsum() - counts]
        sizes.append(np.where(counts, first_lengths, usual))
        counts, column = counts * sizes[-1], column.flatten()
    rows = np.split(column.to_numpy().copy(), counts.cumsum()[:-1])
    return [row.reshape([size[at] for size in sizes]) for at, row in enumerate(rows)]


def _glob(name: str, split: str | None) -> str:
    """For a file and its like. With a split, only numbers vary, so that no other split's files match."""
    folder, slash, base = glob.escape(name).rpartition("/")
    if split is None:
        return f"{folder}{slash}*.parquet"
    parts = [re.sub(r"\d{3,}", lambda digits: "[0-9]" * len(digits[0]), part) for part in base.split(split)]
    return f"{folder}{slash}{split.join(parts)}*"
