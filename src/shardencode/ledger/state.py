"""Where each piece of state lives in an output, and how it is read and written."""

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

from shardencode.errors import Error, UsageError
from shardencode.shard import Shard
from shardencode.storage import Entry, Store, in_parallel
from shardencode.storage.base import STATE_FOLDER

FORMAT = 1

State = dict[str, Any]
_RECEIPT = re.compile(r"(\d+)\.(\w+-\w+-\w+)\.(\d+)-(\d+)")


class DamagedState(Error):
    pass


class ReceiptName(NamedTuple):
    """All that a listing tells of a receipt, which is enough to plan and to count."""

    number: int
    fingerprint: str
    written: int
    skipped: int
    modified: float = 0.0

    @property
    def path(self) -> str:
        return f"receipts/{self.number:05d}.{self.fingerprint}.{self.written}-{self.skipped}"


def mark_path(shard: Shard) -> str:
    return f"started/{shard.number:05d}"


def failure_path(number: int) -> str:
    return f"failed/{number:05d}"


class Ledger:
    """Paths are given below the state folder and without `.json`."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def file(self, path: str) -> str:
        return f"{STATE_FOLDER}/{path}.json"

    def url(self, path: str) -> str:
        return self.store.url(self.file(path))

    def read(self, path: str) -> State | None:
        data = self.store.read(self.file(path))
        if data is None:
            return None
        try:
            state = json.loads(data)
            version = int(state["format"])
        except (ValueError, KeyError, TypeError):
            is_per_shard = "/" in path
            way_out = "Run `shardencode verify --repair`" if is_per_shard else "Restore it from a copy of the output"
            raise DamagedState(f"{self.url(path)} is damaged. {way_out}.") from None
        if version > FORMAT:
            raise UsageError(
                f"{self.url(path)} has format {version}, and this release reads {FORMAT}. Upgrade shardencode."
            )
        return dict(state)

    def read_if_sound(self, path: str) -> State | None:
        """For state that one can do without. A damaged receipt is for `verify` to report."""
        try:
            return self.read(path)
        except DamagedState:
            return None

    def read_all(self, paths: list[str]) -> list[State]:
        """Those that exist and are sound."""
        return [state for state in in_parallel(self.read_if_sound, paths) if state]

    def write(self, path: str, state: State, *, only_if_new: bool = False) -> None:
        data = json.dumps({"format": FORMAT, **state}, indent=1 if path == "manifest" else None).encode()
        (self.store.write_new if only_if_new else self.store.write)(self.file(path), data)

    def delete(self, path: str) -> None:
        self.store.delete(self.file(path))

    def entries(self, folder: str) -> dict[str, Entry]:
        """By name, without folder and extension."""
        listed = self.store.list(f"{STATE_FOLDER}/{folder}", recursive=False)
        return {e.name.rpartition("/")[2][:-5]: e for e in listed if e.name.endswith(".json") and "/." not in e.name}

    def numbers(self, folder: str) -> set[int]:
        return {int(name) for name in self.entries(folder) if name.isdigit()}

    def receipts(self) -> "Receipts":
        receipts = Receipts()
        for name, entry in self.entries("receipts").items():
            if found := _RECEIPT.fullmatch(name):
                receipt = ReceiptName(int(found[1]), found[2], int(found[3]), int(found[4]), entry.modified)
                receipts.by_number[receipt.number].append(receipt)
        return receipts


class Receipts:
    def __init__(self) -> None:
        self.by_number: dict[int, list[ReceiptName]] = defaultdict(list)

    def refuse_unplanned(self, plan: list[Shard], root: str) -> None:
        """Of two runs that add different shards to the plan at the same moment, one's additions can be lost."""
        numbers = self.by_number.keys() - {shard.number for shard in plan}
        if count := sum(any(name.written for name in self.by_number[number]) for number in numbers):
            raise Error(f"{root} has {count:,} finished shards that its plan lacks. Run the job with all of its input.")

    def of(self, shard: Shard) -> list[ReceiptName]:
        return self.by_number.get(shard.number, [])

    def current(self, shard: Shard) -> ReceiptName | None:
        """The receipt that makes the shard done. Of two, which only a race leaves, neither can be trusted."""
        receipts = self.of(shard)
        return receipts[0] if len(receipts) == 1 and shard.matches(receipts[0].fingerprint) else None
