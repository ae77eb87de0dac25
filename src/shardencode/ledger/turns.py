"""Who has taken which shard, among the ranks of one attempt. Of any other run, these know nothing."""

from shardencode.ledger.state import Ledger


class Turns:
    """A shard has two turns, each for one rank. They are filed by the part that the shard began in."""

    def __init__(self, ledger: Ledger, attempt: str) -> None:
        self._ledger, self._folder = ledger, f"turns/{attempt}"

    def take(self, part: int, number: int, turn: int, rank: int) -> bool:
        return self._ledger.write_new(self._path(part, number, turn), {"rank": rank}, durable=False)

    def is_taken(self, part: int, number: int) -> bool:
        return self._ledger.exists(self._path(part, number, 1))

    def begun_in(self, part: int) -> set[int]:
        return {int(name.partition(".")[0]) for name in self._ledger.entries(f"{self._folder}/{part}")}

    def close(self, part: int) -> None:
        """Say that all of its shards are begun."""
        self._ledger.write_new(f"{self._folder}/{part}", {}, durable=False)

    def closed(self) -> set[int]:
        return set(map(int, self._ledger.entries(self._folder)))

    def _path(self, part: int, number: int, turn: int) -> str:
        return f"{self._folder}/{part}/{number:05d}.{turn}"
