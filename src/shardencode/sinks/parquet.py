"""Parquet, with one schema for the whole job. A field named `folder/column` goes into that folder's files."""

import contextlib
import glob
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import yaml

from shardencode.errors import ShardFailed, UsageError, need_extra
from shardencode.media.kinds import KINDS
from shardencode.media.text import decode, not_text
from shardencode.options import option
from shardencode.sample import weigh
from shardencode.shard import Shard, digest
from shardencode.sinks.base import Columns, Files, Row, Sink, Stored
from shardencode.sinks.checked import damaged
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index, IndexWriter, checksum
from shardencode.sinks.members import json_text
from shardencode.sinks.parquet_reading import BLOCK, ParquetReader
from shardencode.storage import PendingFile

_ROW_GROUP_BYTES = 16 << 20
_BINARY = {"npy", "npz", "pth", "pt", "bin"}
_BINARY |= {name for own, kind in KINDS.items() if kind.extensions for name in (own, *kind.extensions)}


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
        return {"README.md": _card(configs).content}

    def is_unedited(self, extra_file: bytes) -> bool:
        from huggingface_hub import DatasetCard

        try:
            card = DatasetCard(extra_file.decode())
            ours = _card(card.data.get("configs"))
        except (ValueError, TypeError, yaml.YAMLError):
            return False
        return bool((card.data.to_dict(), card.text.strip()) == (ours.data.to_dict(), ours.text.strip()))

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

    def open(self, shard: Shard, files: Files, column_types: dict[str, Any]) -> "_ParquetWriter":
        return _ParquetWriter(self, shard, files, column_types)

    def read(self, stored: Stored, fields: list[Field] | None = None, ahead: bool = True) -> Iterator[tuple[str, Row]]:
        if stored.count:
            reader = self.reader(stored, self.schema.fields if fields is None else fields, None)
            yield from reader.rows(range(stored.count))
            reader.finish()

    def reader(self, stored: Stored, fields: list[Field], index: Index | None) -> ParquetReader:
        columns = {
            self.name(folder, stored.shard): wanted
            for folder, group in self.groups.items()
            if (wanted := {column: field for column, field in group.items() if field in fields})
        }
        for_keys: dict[str, dict[str, Field]] = {self.names_of(stored.shard)[0]: {}} if self.key_column else {}
        return ParquetReader(self, stored, index, columns or for_keys, self.key_column)

    def stores_keys(self) -> bool:
        return bool(self.key_column)

    def _schema_of(self, name: str) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if entry := self.store.stat(name):
            with contextlib.suppress(pa.ArrowException, OSError, UnicodeDecodeError):
                return pq.read_schema(self.store.seekable(entry))
        raise damaged(self.store, name, "is missing or damaged")


class _BlockHashing:
    """A file that notes the checksum of each block on its way through."""

    closed = False

    def __init__(self, file: PendingFile) -> None:
        self._file, self._rest = file, b""
        self._checks: list[int] = []
        self.name, self.tell, self.flush = file.name, file.tell, file.flush

    def write(self, data: Any) -> int:
        data = bytes(data)
        unhashed = memoryview(self._rest + data)
        whole = len(unhashed) - len(unhashed) % BLOCK
        self._checks += (checksum(unhashed[start : start + BLOCK]) for start in range(0, whole, BLOCK))
        self._rest = bytes(unhashed[whole:])
        return self._file.write(data)

    def checks(self) -> list[int]:
        return [*self._checks, checksum(self._rest)] if self._rest else self._checks


class _ParquetWriter:
    """A shard without samples gets no file, since nothing says what types its columns would have."""

    def __init__(self, sink: ParquetSink, shard: Shard, files: Files, column_types: dict[str, Any]) -> None:
        self._sink, self._shard, self._files, self._types = sink, shard, files, column_types
        self._index = IndexWriter(shard, files.put_index)
        self._writers: dict[str, Any] = {}
        self._hashing: list[_BlockHashing] = []
        self._depths: dict[str, int] = {}
        self._keys: list[str] = []
        self._rows: list[Row] = []
        self._bytes = 0

    def write(self, keys: Sequence[str], columns: Columns) -> None:
        self._index.add_samples(keys, columns)
        for at, key in enumerate(keys):
            self._keys.append(key)
            self._rows.append(row := {name: values[at] for name, values in columns.items()})
            self._bytes += weigh(row)
            if self._bytes >= _ROW_GROUP_BYTES:
                self._flush()

    def close(self, origins: Sequence[bytes] = ()) -> None:
        if self._rows:
            self._flush()
        for writer in self._writers.values():
            writer.close()
        self._index.blocks = {file.name: file.checks() for file in self._hashing}
        self._index.close(origins)

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        for folder, fields in self._sink.groups.items():
            columns = {self._sink.key_column: pa.array(self._keys, pa.string())} if self._sink.key_column else {}
            columns |= {column: self._column(field) for column, field in fields.items()}
            table = pa.table(columns)
            if folder not in self._writers:
                file = _BlockHashing(self._files.create(self._sink.name(folder, self._shard)))
                self._hashing.append(file)
                texts = [column.name for column in table.schema if column.type == pa.string()]
                narrow = [  # Without a dictionary, Parquet gives each int8 four bytes.
                    column + ".list.element" * self._depths[field.name]
                    for column, field in fields.items()
                    if field.is_array and self._rows[0][field.name].dtype == np.int8
                ]
                self._writers[folder] = pq.ParquetWriter(file, table.schema, use_dictionary=texts + narrow)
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
            return pa.array([_as_text(value, self._sink.schema.encoding) for value in values], pa.string())
        except UnicodeDecodeError as error:
            raise ShardFailed(f"{not_text(f'a {name} in shard {self._shard.name}', error)}.") from None
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise ShardFailed(
                f"{field.value} in shard {self._shard.name} does not fit the column {field.name}: {error}.\n"
                "Give the field a dtype, or use another output.type, with another --output."
            ) from None


def _card(configs: list[dict[str, Any]]) -> Any:
    """The digest shows whether anyone has edited the configs."""
    from huggingface_hub import DatasetCard, DatasetCardData

    header = DatasetCardData(configs=configs).to_yaml()
    return DatasetCard(f"---\n{header}\n---\nEncoded by shardencode. <!-- {digest(json.dumps(configs))} -->\n")


def _as_text(value: Any, encoding: str | None) -> str | None:
    if isinstance(value, bytes):
        return decode(value, encoding)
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


def _glob(name: str, split: str | None) -> str:
    """For a file and its like. With a split, only numbers vary, so that no other split's files match."""
    folder, slash, base = glob.escape(name).rpartition("/")
    if split is None:
        return f"{folder}{slash}*.parquet"
    parts = [re.sub(r"\d{3,}", lambda digits: "[0-9]" * len(digits[0]), part) for part in base.split(split)]
    return f"{folder}{slash}{split.join(parts)}*"
