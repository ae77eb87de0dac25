"""What a stale shard's old files still have right. The reader finds it, and the shard's own thread copies it.

The old files are only read, and every byte is checked. So it does no harm if another rank replaces them meanwhile.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from shardencode.errors import Error, first_line
from shardencode.job import Job
from shardencode.ledger.records import Receipt
from shardencode.output import stored
from shardencode.pipeline.origins import Copy, Producers, decode_lines, producer_of
from shardencode.planning.setup import Setup
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sinks.base import Reader, Row
from shardencode.sinks.index import Index, parse_index
from shardencode.sinks.packing import Unpacking, packed_fields

log = logging.getLogger(__name__)


class NotCopied(Exception):
    """The old files are damaged, replaced or out of reach. The shard's next pass does without them."""


class OldFiles:
    """Those of one shard, for one pass."""

    def __init__(
        self, job: Job, producers: Producers, shard: Shard, receipt: Receipt, index: Index, give_up: Callable[[], None]
    ) -> None:
        self._job, self._producers, self._index, self._give_up = job, producers, index, give_up
        self._stored, self.receipt = stored(shard, receipt), receipt
        self._origins = decode_lines(index.origins)
        self._rows = {(name, each.checksum): row for row, own in enumerate(self._origins) for name, each in own.items()}
        self._next = 0  # The row after the one that the last sample had.
        self._readers: dict[tuple[str, ...], Reader] = {}  # By the producers whose fields they give.

    def find(self, record: Record) -> dict[str, Copy]:
        """By producer. Of rows with equal inputs it takes the next, so that the files are read in order."""
        following, copies = self._origins[self._next] if self._next < len(self._origins) else {}, {}
        for name, checksum in self._producers.checksums(record).items():
            is_next = name in following and following[name].checksum == checksum
            if (row := self._next if is_next else self._rows.get((name, checksum))) is not None:
                copies[name] = Copy(row, self._origins[row][name])
        rows = [copy.row for copy in copies.values()]
        if rows:
            self._next = 1 + (self._next if self._next in rows else rows[0])
        return copies

    def read(self, samples: Sequence[Mapping[str, int]]) -> dict[str, list[Row]]:
        """By producer, the old row of each sample of a batch. All name the same producers."""
        names, wanted = tuple(samples[0]), sorted({row for rows in samples for row in rows.values()})
        try:
            if names not in self._readers:
                self._readers[names] = self._reader(names)
            found = {number: row for number, (_, row) in zip(wanted, self._readers[names].rows(wanted), strict=True)}
        except Error as error:
            self._give_up()
            raise NotCopied(first_line(error)) from None
        return {name: [found[rows[name]] for rows in samples] for name in names}

    def _reader(self, names: Sequence[str]) -> Reader:
        """With the index in hand, and not through `Output`, which would read unchecked if that had gone since."""
        fields = [field for field in self._job.fields if any(producer_of(each) in names for each in field.references)]
        reader = self._job.sink.reader(self._stored, fields or [self._job.fields[0]], self._index)
        assert reader
        return Unpacking(reader, packed_fields(self.receipt["fields"]))


class Reuse:
    """A rank's. A shard that has no receipt costs it no request."""

    def __init__(self, setup: Setup, precision: Mapping[str, str]) -> None:
        self._setup, self._precision, self._producers = setup, precision, Producers(setup.job)
        self._given_up: set[int] = set()

    def open(self, shard: Shard) -> OldFiles | None:
        names = self._setup.receipts.of(shard)
        if len(names) != 1 or not self._producers.names or shard.number in self._given_up:
            return None
        job, ledger = self._setup.job, self._setup.ledger
        try:
            receipt = ledger.read(names[0].path, Receipt)
            if not receipt or "index" not in receipt or not self._has_our_recipe(receipt):
                return None
            data = ledger.store.read(receipt["index"]["name"]) or b""
            index = parse_index(ledger.store, receipt["index"], data, [f.name for f in job.fields], with_origins=True)
        except Error as error:
            log_whole(shard, first_line(error))
            return None
        if not index or not index.origins:
            return None
        return OldFiles(job, self._producers, shard, receipt, index, partial(self._given_up.add, shard.number))

    def _has_our_recipe(self, receipt: Receipt) -> bool:
        """A manifest has one recipe, but for its filters, and for a precision that no stored sample has yet fixed."""
        return receipt["manifest"] == self._setup.manifest["created"] and receipt.get("precision") == self._precision


def log_whole(shard: Shard, cause: str) -> None:
    log.warning("shard %d is encoded whole, because its old values cannot be copied: %s", shard.number, cause)
