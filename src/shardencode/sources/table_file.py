"""A Parquet, Feather or Arrow file as batches of rows. No byte is fetched twice, and memory is bounded."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

from shardencode.errors import ShardFailed
from shardencode.media.containers import other_kind
from shardencode.sample import weigh
from shardencode.storage import Entry, Store
from shardencode.storage.base import stream_of

_BATCH_BYTES = 64 << 20
_FREE_EXPANSION = 256 << 20
_FREE_WHEN_KEPT = 64 << 20  # For a table that goes into the plan or an index, as a whole.
_FETCHED_AT_ONCE = 8 << 20  # Small row groups, and all their columns, share a request up to this size.
_MOST_HELD = 64 << 20  # A larger row group is fetched piece by piece.
_STREAM_START, _STREAM_END = b"\xff\xff\xff\xff", b"\xff\xff\xff\xff\0\0\0\0"


@contextlib.contextmanager
def open_table(store: Store, entry: Entry, max_expansion: int) -> Iterator["TableFile"]:
    """Whatever is wrong with the file, now or in the block, becomes ShardFailed."""
    import pyarrow as pa

    try:
        footer = _parquet_footer(store, entry)
        yield _Parquet(store, entry, max_expansion, footer) if footer else _Arrow(store, entry, max_expansion)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise ShardFailed(
                f"there was too little memory to read {store.url(entry.name)}. Give the job more."
            ) from None
        raise ShardFailed(f"{store.url(entry.name)} is damaged or not Parquet: {error}\nReplace the file.") from None


def refuse_expansion(url: str, packed: int, unpacked: int, max_expansion: int, free: int = _FREE_WHEN_KEPT) -> None:
    if unpacked > max(packed * max_expansion, free):
        raise ShardFailed(
            f"{url} is refused: {packed:,} bytes of it unpack to {unpacked:,} or more, which is more than "
            "run.max_expansion allows.\nRemove its very large cells or, if that is its true size, raise that limit."
        )


class TableFile:
    """An open one."""

    schema: Any  # Arrow's.
    row_count: int | None = None  # If the file states it.

    def __init__(self, store: Store, entry: Entry, max_expansion: int) -> None:
        self._url, self._size, self._max_expansion = store.url(entry.name), entry.size, max_expansion

    def batches(self, columns: list[str] | None = None, groups: range | None = None, most: int = 32) -> Iterator[Any]:
        """Each has at least these columns, and at `most` so many rows."""
        raise NotImplementedError

    def rows(self, columns: list[str], groups: range | None = None) -> Iterator[dict[str, Any]]:
        """For a caller that keeps them, and so needs a bound on all together. Many rows may share one stored cell."""
        unpacked = 0
        for batch in self.batches(columns, groups, 1024):
            batch = batch.select(columns)
            for part in (batch.slice(at, 1) for at in range(len(batch))) if shares_cells(batch) else [batch]:
                rows = part.to_pylist()
                unpacked += 64 * len(rows) + (part.nbytes if part is batch else weigh(rows))
                refuse_expansion(self._url, self._size, unpacked, self._max_expansion)
                yield from rows

    def row_groups(self) -> list[tuple[int, int]]:
        """The rows and the bytes of each part that can be read by itself. None, if the file has no such parts."""
        return []

    def embeds_images(self, column: str) -> bool:
        """Whether the file is known, without reading a row, to start with images in that column, and not paths."""
        return False

    def _refuse_expansion(self, packed: int, unpacked: int) -> None:
        refuse_expansion(self._url, packed, unpacked, self._max_expansion, _FREE_EXPANSION)


def shares_cells(batch: Any) -> bool:
    """Then `nbytes` counts all values of a column, and not those of the batch."""
    return any("dictionary<" in str(column.type) or "_view" in str(column.type) for column in batch.schema)


class _Parquet(TableFile):
    """It is read a row group at a time."""

    def __init__(self, store: Store, entry: Entry, max_expansion: int, footer: Any) -> None:
        import pyarrow.parquet as pq

        super().__init__(store, entry, max_expansion)
        self._file, self._footer, self._is_remote = store.ranges(entry), footer, store.remote
        self._reader = pq.ParquetFile(
            self._file,
            metadata=footer,
            buffer_size=_FETCHED_AT_ONCE if store.remote else 1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self.schema, self.row_count = self._reader.schema_arrow, footer.num_rows

    def batches(self, columns: list[str] | None = None, groups: range | None = None, most: int = 32) -> Iterator[Any]:
        numbers = range(self._footer.num_row_groups) if groups is None else groups
        chunks = {n: self._chunks(n, columns) for n in numbers if self._footer.row_group(n).num_rows}
        rows = {number: self._footer.row_group(number).num_rows for number in chunks}
        for number, its in chunks.items():
            self._refuse_expansion(_packed(its), _unpacked(its, rows[number]))
            self._refuse_shared_items(number, its, rows[number])
        for number, its in chunks.items():
            if self._is_remote and its:
                self._fetch_ahead(chunks, number)
            # One cell may be as large as its column's dictionary, and every row may repeat it.
            largest_row = _unpacked(its, rows[number]) // rows[number] + sum(map(_dictionary_size, its))
            size = max(1, min(most, _BATCH_BYTES // (largest_row + 1)))
            yield from self._reader.iter_batches(size, [number], columns, use_threads=False)

    def row_groups(self) -> list[tuple[int, int]]:
        return [
            (self._footer.row_group(number).num_rows, _packed(self._chunks(number, None)))
            for number in range(self._footer.num_row_groups)
        ]

    def embeds_images(self, column: str) -> bool:
        for chunk in self._chunks(0, [column]) if self._footer.num_row_groups else ():
            if chunk.path_in_schema == column:
                return chunk.total_uncompressed_size > 1024 * chunk.num_values  # Too long for paths, so base64.
            if chunk.path_in_schema == f"{column}.bytes":
                has_gaps = chunk.is_stats_set and chunk.statistics.has_null_count and chunk.statistics.null_count
                return not has_gaps and chunk.total_uncompressed_size > 64 * chunk.num_values
        return False

    def _refuse_shared_items(self, number: int, chunks: list[Any], rows: int) -> None:
        """The items of one row's list may all be the same large cell, which only the dictionary's indices show."""
        import pyarrow.parquet as pq

        for chunk in (chunk for chunk in chunks if chunk.has_dictionary_page and chunk.num_values > rows):
            at_most, path = (chunk.num_values - rows) * _dictionary_size(chunk), chunk.path_in_schema
            if at_most > _FREE_EXPANSION and chunk.total_compressed_size < _FETCHED_AT_ONCE:
                reader = pq.ParquetFile(self._file, metadata=self._footer, read_dictionary=[path], pre_buffer=False)
                column = reader.read_row_group(number, [path], use_threads=False).column(0)
                self._refuse_expansion(_packed(chunks), sum(map(_copied_size, column.chunks)))

    def _chunks(self, number: int, columns: list[str] | None) -> list[Any]:
        group = self._footer.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        starts = tuple(f"{column}." for column in columns or ())
        return [chunk for chunk in chunks if columns is None or f"{chunk.path_in_schema}.".startswith(starts)]

    def _fetch_ahead(self, groups: dict[int, list[Any]], number: int) -> None:
        """Unless much of what lies between the chunks is not wanted."""
        (start, end), wanted = _span(groups[number]), _packed(groups[number])
        if self._file.holds(start, end) or end - start > min(_MOST_HELD, 1.1 * wanted + 1024):
            return
        while (number := number + 1) in groups:
            its_end, wanted = _span(groups[number])[1], wanted + _packed(groups[number])
            if not end <= its_end <= start + min(_FETCHED_AT_ONCE, 1.1 * wanted + 1024):
                break
            end = its_end
        self._file.hold(start, end)


class _Arrow(TableFile):
    """A Feather file is an Arrow stream between a short header and an index."""

    def __init__(self, store: Store, entry: Entry, max_expansion: int) -> None:
        import pyarrow as pa

        super().__init__(store, entry, max_expansion)
        file = store.ranges(entry)
        start = file.read(64)
        file.seek(max(entry.size - 8, 0))
        end, is_feather = file.read(8), start.startswith(b"ARROW1\0")
        if start.startswith(b"PAR1") or not (is_feather or start.startswith(_STREAM_START)):
            if not start.startswith(b"PAR1") and (kind := other_kind(start)):
                raise ShardFailed(f"{self._url} is {kind}.")
            raise pa.ArrowInvalid("it is empty." if not start else "it does not end with the bytes PAR1.")
        # A stream that is cut between two batches reads as a shorter healthy one.
        if not end.endswith(b"ARROW1" if is_feather else _STREAM_END):
            raise pa.ArrowInvalid("it is truncated, with no end marker.")
        self._file, self._start = file, max(start.find(_STREAM_START), 0)
        file.seek(self._start)
        self.schema = pa.ipc.open_stream(file).schema

    def batches(self, columns: list[str] | None = None, groups: range | None = None, most: int = 32) -> Iterator[Any]:
        import pyarrow as pa

        self._file.seek(self._start)
        for batch in pa.ipc.open_stream(self._checked_messages()):
            self._refuse_expansion(self._size, sum(map(_copied_size, batch.columns)))
            yield from (batch.slice(at, most) for at in range(0, len(batch), most))

    def _checked_messages(self) -> io.BufferedReader:
        """The stream again. Each message is looked at before Arrow unpacks it."""
        import pyarrow as pa

        def pieces() -> Iterator[Any]:
            for message in pa.ipc.MessageReader.open_stream(self._file):
                if message.type != "schema":
                    self._refuse_expansion(message.body.size, _unpacked_message(message))
                yield message.serialize()

        return stream_of(pieces())


def _copied_size(array: Any) -> int:
    """Of the cells that are stored once in a dictionary, if each use of them is a copy."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type) and any(word in str(array.type.value_type) for word in ("string", "binary")):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py())
    if pa.types.is_struct(array.type):
        return sum(map(_copied_size, array.flatten()))
    return _copied_size(array.values) if pa.types.is_nested(array.type) and hasattr(array, "values") else 0


def _unpacked_message(message: Any) -> int:
    """pyarrow neither tells nor limits this, so it is read from the FlatBuffers header. Each buffer states its size."""
    header, body = memoryview(message.metadata).cast("B"), memoryview(message.body).cast("B")

    def number(at: int, size: int = 4, data: memoryview = header) -> int:
        return int.from_bytes(data[at : at + size], "little", signed=True)

    def child(table: int, index: int) -> int:
        slots = table - number(table)
        at = number(slots + 4 + 2 * index, 2) if 4 + 2 * index < number(slots, 2) else 0
        return at and table + at + number(table + at)

    batch = child(number(0), 2)
    batch = child(batch, 1) if message.type == "dictionary" else batch
    buffers, is_compressed = child(batch, 2), child(batch, 3)
    if not is_compressed:
        return len(body)
    places = range(buffers + 4, min(buffers + 4 + 16 * number(buffers), len(header)), 16)
    return sum(max(number(number(at, 8), 8, body), 0) for at in places if number(at + 8, 8))


@functools.lru_cache(maxsize=4)  # A file is opened to plan it, for its column types, and to read it.
def _parquet_footer(store: Store, entry: Entry) -> Any:
    """None if the file does not end as Parquet does. pyarrow itself would fetch 64 kB, however small the footer."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    tail = store.read_range(entry, entry.size - 8, entry.size) if entry.size >= 12 else b""
    if not tail.endswith(b"PAR1"):
        return None
    start = entry.size - 8 - int.from_bytes(tail[:4], "little")
    if not 4 <= start < entry.size - 8:
        raise pa.ArrowInvalid("its footer states a wrong size.")
    return pq.read_metadata(pa.BufferReader(b"PAR1" + store.read_range(entry, start, entry.size - 8) + tail))


def _first_byte(chunk: Any) -> int:
    return min(offset for offset in (chunk.dictionary_page_offset, chunk.data_page_offset, 1 << 62) if offset)


def _span(chunks: list[Any]) -> tuple[int, int]:
    ends = (_first_byte(chunk) + chunk.total_compressed_size for chunk in chunks)
    return min(map(_first_byte, chunks), default=0), max(ends, default=0)


def _packed(chunks: list[Any]) -> int:
    return sum(chunk.total_compressed_size for chunk in chunks)


def _unpacked(chunks: list[Any], rows: int) -> int:
    """The items of lists count too, because a run of equal ones is stored as a few bytes."""
    return sum(max(chunk.total_uncompressed_size, 8 * (chunk.num_values - rows)) for chunk in chunks)


def _dictionary_size(chunk: Any) -> int:
    """At most this much, unpacked. The pages after it are taken to be as large unpacked as packed."""
    if chunk.physical_type not in ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"):
        return 0
    if not chunk.has_dictionary_page:
        return chunk.total_uncompressed_size if "DELTA_BYTE_ARRAY" in chunk.encodings else 0
    after = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    gain = chunk.total_uncompressed_size / max(chunk.total_compressed_size, 1)
    # Ordinary text shrinks a few times over, and so does its dictionary.
    return int(chunk.total_uncompressed_size - after * min(max(gain, 1), 10))
