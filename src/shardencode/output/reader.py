"""Chosen rows of one shard of a chain, with each field from the output that holds it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardencode.errors import Error
from shardencode.ledger.records import Receipt
from shardencode.output.single import Output
from shardencode.shard import Shard
from shardencode.sinks.base import Forms, Row


class Part(NamedTuple):
    """What one output holds of a chain's shard."""

    output: Output  # The holder.
    shard: Shard  # As it plans it.
    receipt: Receipt  # Its own.
    rows: Sequence[int]  # Those of its rows that are the chain's samples, rising.


def forms_of(parts: list[Part]) -> Forms:
    """Of a shard's fields, where the newer name wins."""
    return {name: form for part in parts for name, form in part.receipt["fields"].items()}


class ChainReader:
    """It is for one thread at a time. An output that holds none of the fields is not read."""

    def __init__(self, parts: list[Part], holders: Mapping[str, Output], *, ahead: bool = True) -> None:
        newest, self._fields = parts[-1], list(holders)
        self._root, self._number, self._count = newest.output.root, newest.shard.number, len(newest.rows)
        shares = [(part, [name for name in holders if holders[name] is part.output]) for part in parts]
        self._readers = [
            (part.output.reader(part.shard, part.receipt, names, ahead=ahead), part.rows)
            for part, names in [(part, names) for part, names in shares if names] or shares[-1:]
        ]

    def rows(self, rows: Sequence[int]) -> Iterator[tuple[str, Row]]:
        """The samples with these numbers, which rise. The shard's last one comes only when all has been checked."""
        streams = [reader.rows(_among(own, rows)) for reader, own in self._readers]
        for number, *pieces in zip(rows, *streams, strict=True):
            key, row = pieces[0]
            for other_key, more in pieces[1:]:
                if other_key != key:
                    self.finish()  # A damaged key is the likelier cause, and that names the file.
                    raise Error(
                        f"shard {self._number} of {self._root} no longer has the samples of the output that it "
                        f"extends: {key} stands beside {other_key}.\nRun `shardencode verify --deep --repair` on it."
                    )
                row |= more
            if number == self._count - 1:
                self.finish()
            yield key, {name: row[name] for name in self._fields}

    def finish(self) -> None:
        """Check what has been given unchecked, from shards without an index."""
        for reader, _ in self._readers:
            reader.finish()


def _among(own: Sequence[int], rows: Sequence[int]) -> Sequence[int]:
    return rows if own[-1] == len(own) - 1 else [own[row] for row in rows]
