"""Chosen rows of one shard of a chain, with each field from the output that holds it."""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from shardencode.errors import Error
from shardencode.sinks.base import Row

if TYPE_CHECKING:
    from shardencode.planning.chain import Chain, Finished


class ChainReader:
    """It is for one thread at a time. An output that holds none of the fields is not read."""

    def __init__(self, chain: "Chain", finished: "Finished", fields: Collection[str], *, ahead: bool = True) -> None:
        self._root, self._number, self._count, self._fields = chain.root, finished.shard.number, finished.count, fields
        parts = [(p, [name for name in fields if chain.fields[name] is p.output]) for p in chain.parts(finished)]
        self._readers = [
            (part.output.reader(part.shard, part.receipt, names, ahead=ahead), part.rows)
            for part, names in [(part, names) for part, names in parts if names] or parts[-1:]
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
