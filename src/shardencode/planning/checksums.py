"""What a receipt records of a shard's input, so that it is later known by its content."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from xxhash import xxh3_64, xxh3_64_intdigest

from shardencode.errors import ShardFailed
from shardencode.ledger.records import ReceiptInput
from shardencode.media.large_file import LargeFile
from shardencode.sample import Record
from shardencode.shard import Shard, digest
from shardencode.sources.base import InputFile, Restart, Source
from shardencode.sources.join.tables import JoinedRecord, JoinedRows
from shardencode.storage import in_parallel
from shardencode.wording import spread

Covers = Callable[[str], bool]  # Whether a field counts.

LEFT_OUT = ""  # In place of a field's name: which samples the source left out.
GLIMPSE_BYTES = 128 << 10
_OTHERS, _MOST_NAMED = "*", 64  # A tar whose file names have dots may have a field for each sample.
_WINDOWS, _GLIMPSED_FILES = 4, 8
_ODD, _MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1


class Checksums:
    """One for the keys, and one for each field that counts. They guard against accidents only."""

    def __init__(self, source: Source, shard: Shard, covers: Covers) -> None:
        self._source, self._shard, self._covers = source, shard, covers
        self._keys, self._sums = 0, dict[str, int]()
        self._slots: dict[str, str | None] = {}  # By field, its name in `_sums`.
        self.first = ""  # The mark of the first sample that has fields.
        self.joined = JoinedRows()

    def add(self, record: Record) -> None:
        if isinstance(record, JoinedRecord):
            self.joined.add(record.row_key, record.row)
        if record.part:  # It has the fields of the one before.
            return
        key = checksum(record.whole_key)
        self._keys = (self._keys * _ODD + key) & _MASK
        sums = self.of(record)
        if sums and not self.first:
            self.first = self.mark(record)
        if record.problem or record.filtered:
            sums[LEFT_OUT] = 0
        for name, value in sums.items():
            self._sums[name] = (self._sums.get(name, 0) * _ODD + (key ^ value)) & _MASK

    def after(self, records: Iterator[Record | Restart]) -> "Checksums":
        for record in records:
            if isinstance(record, Restart):
                return Checksums(self._source, self._shard, self._covers).after(records)
            self.add(record)
        return self

    def of(self, record: Record) -> dict[str, int]:
        """One sample's, by field. A joined table has its own."""
        sums: dict[str, int] = {}
        for name, value in ((record.own or {}) if isinstance(record, JoinedRecord) else record.fields).items():
            if name not in self._slots:
                is_named = len(self._sums) < _MOST_NAMED
                self._slots[name] = (name if is_named else _OTHERS) if self._covers(name) else None
            if (slot := self._slots[name]) is not None:
                sums[slot] = checksum(value, sums.get(slot, 0))
        return sums

    def mark(self, record: Record) -> str:
        """The same for the same sample in a file of any name."""
        key = "" if self._source.is_row_number(self._shard, record.whole_key) else record.whole_key
        return digest([key, sorted(self.of(record).values())], 8)

    def for_receipt(self) -> ReceiptInput:
        shard, fields = self._shard, self.fields
        stored = ReceiptInput(size=shard.size, fingerprint=str(shard.fingerprint), keys=self.keys, fields=fields)
        stored["first"] = self.first
        with contextlib.suppress(ShardFailed):  # If it is gone already, its samples are no less encoded.
            if shard.fingerprint.has_input:
                stored["glimpse"] = glimpse(self._source, shard, among(fields))
        if joined := {name: value for name, value in self.joined.checksums().items() if self._covers(name)}:
            stored["joined"] = joined
        return stored

    @property
    def keys(self) -> str:
        return f"{self._keys:016x}"

    @property
    def fields(self) -> dict[str, str]:
        return {name: f"{value:016x}" for name, value in self._sums.items()}


def checksum(value: Any, seed: int = 0) -> int:
    """Receipts hold these, so it must never change. It runs on the reader's thread, for every field."""
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogatepass")
    elif isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], bytes | dict)):
        for item in (part for pair in value.items() for part in pair) if isinstance(value, dict) else value:
            seed = checksum(item, seed)
        return seed
    elif not isinstance(value, bytes):
        if isinstance(value, LargeFile):
            return value.checksum(seed)
        value = value.tobytes() if hasattr(value, "tobytes") else ascii(value).encode()
    return xxh3_64_intdigest(value, seed)


def differing(before: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    return {name for name in before.keys() | now.keys() if before.get(name) != now.get(name)}


def among(names: Collection[str]) -> Covers:
    """For one who knows a job only by the fields that its receipt names."""
    return lambda name: name in names or _OTHERS in names


def glimpse(source: Source, shard: Shard, covers: Covers) -> str:
    """Of the sizes of all its files, and of a few ranges of their bytes. A small file is covered whole."""
    files = [file for file in source.files_of(shard) if not file.field or covers(file.field)]
    ranges = [(file, *window) for file in spread(files, _GLIMPSED_FILES) for window in _windows(file)]
    total = xxh3_64(ascii([file.entry.size for file in files]).encode())
    threads = 8 if any(file.store.remote for file in files[:1]) else 1
    for data in in_parallel(lambda each: each[0].store.read_range(each[0].entry, *each[1:]), ranges, threads):
        total.update(data)
    return total.hexdigest()


def _windows(file: InputFile) -> list[tuple[int, int]]:
    size, width = file.entry.size, GLIMPSE_BYTES // _WINDOWS
    if (span := file.span) is not None:  # The pieces of a file must not cost much more than the file.
        width = min(width, len(span) // (64 * _WINDOWS) + 1)
        return [(start, min(start + width, size)) for start in span[:: len(span) // _WINDOWS + 1]]
    if file.field or size <= GLIMPSE_BYTES:
        return [(max(0, size - width) if file.field else 0, size)] if size else []
    starts = (at * (size - width) // (_WINDOWS - 1) for at in range(_WINDOWS))
    return [(start, start + width) for start in starts]
