"""Where each piece of state lives in an output, and how it is read and written."""

import contextlib
import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from shardencode.errors import Error, UsageError
from shardencode.ledger.records import Accounts, Manifest, ReceiptName
from shardencode.shard import Fingerprint, Shard
from shardencode.storage import Entry, Store, in_parallel
from shardencode.storage.base import STATE_FOLDER

FORMAT = 3
MANIFEST = f"{STATE_FOLDER}/manifest.json"
INDEX_FOLDER = f"{STATE_FOLDER}/index"
RECEIPTS_FOLDER = f"{STATE_FOLDER}/receipts"
FAILED_FOLDER = f"{STATE_FOLDER}/failed"
EMPTY_PROMPT = f"{STATE_FOLDER}/empty_prompt.safetensors"
DUPLICATES = "duplicates"

State = Mapping[str, Any]
R = TypeVar("R", bound=State)

_RECEIPT = re.compile(r"(?:receipts/)?(\d+)\.(\w+-\w+-\w+)\.(\d+)-(\d+)(?:-(\d+))?(?:\.([0-9a-f]{8}))?")


class DamagedState(Error):
    """A state file that is no JSON, or not the record that it should be."""


def failure_path(number: int) -> str:
    return f"failed/{number:05d}"


def accounts_path(number: int) -> str:
    return f"accounts/{number:05d}"


def commit_path(number: int, generation: int) -> str:
    return f"commits/{number:05d}.{generation}"


def start_path(attempt: str) -> str:
    return f"attempts/{attempt}"


def setting_up_path(attempt: str) -> str:
    return f"attempts/{attempt}.setting-up"


def withdrawal_path(key: str) -> str:
    return f"withdrawn/{key}"


def claim_path(name: str) -> str:
    return f"claims/{name}"


def decision_path(topic: str) -> str:
    return f"decided/{topic}"


def receipt_name(path: str, modified: float = 0.0) -> ReceiptName | None:
    found = _RECEIPT.fullmatch(path)
    if not found:
        return None
    number, made_from, written, skipped, filtered, obstacles = found.groups("")
    counts = int(written), int(skipped)
    return ReceiptName(int(number), Fingerprint.parse(made_from), *counts, modified, int(filtered or 0), obstacles)


def encoded(state: State, indent: int | None = None) -> bytes:
    return json.dumps({"format": FORMAT, **state}, indent=indent).encode()


class Ledger:
    """An output's state. Paths are given below the state folder and without `.json`."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def file(self, path: str) -> str:
        return f"{STATE_FOLDER}/{path}.json"

    def url(self, path: str) -> str:
        return self.store.url(self.file(path))

    def read(self, path: str, kind: type[R]) -> R | None:
        data = self.raw(path)
        if data is None:
            return None
        try:
            state: R = json.loads(data)
            version = int(state["format"])
        except (ValueError, KeyError, TypeError):
            raise self._damaged(path, "it is not JSON with a format") from None
        if version > FORMAT:
            raise UsageError(
                f"{self.url(path)} has format {version}, and this release reads {FORMAT}. Upgrade shardencode."
            )
        try:
            msgspec.convert(state, kind)
        except msgspec.ValidationError as flaw:
            raise self._damaged(path, str(flaw)) from None
        return state  # With the keys that the record does not declare.

    def read_if_sound(self, path: str, kind: type[R]) -> R | None:
        """For state that one can do without. A damaged receipt is for `verify` to report."""
        try:
            return self.read(path, kind)
        except DamagedState:
            return None

    def read_all(self, paths: list[str], kind: type[R]) -> list[R]:
        """Those that exist and are sound."""
        return [state for state in in_parallel(lambda path: self.read_if_sound(path, kind), paths) if state]

    def manifest(self) -> Manifest | None:
        return self.read("manifest", Manifest)

    def accounts(self, number: int) -> Accounts:
        """For a shard whose receipt says that it has some."""
        if (accounts := self.read(accounts_path(number), Accounts)) is None:
            raise self._damaged(accounts_path(number), "it is missing")
        return accounts

    def exists(self, path: str) -> bool:
        return self.raw(path) is not None

    def raw(self, path: str) -> bytes | None:
        return self.store.read(self.file(path))

    def write(self, path: str, state: State) -> None:
        self.store.write(self.file(path), encoded(state, 1 if path == "manifest" else None))

    def write_new(self, path: str, state: State, *, durable: bool = True) -> bool:
        """Whether the file now holds this state, and not another writer's."""
        return self.store.write_new(self.file(path), encoded(state, 1 if path == "manifest" else None), durable=durable)

    def delete(self, path: str) -> None:
        self.store.delete(self.file(path))

    def now(self) -> float:
        """By the storage's clock, which is the only one that all machines share."""
        with self._probe() as name:
            entry = self.store.stat(name)
        return entry.modified if entry else 0.0

    def is_exclusive(self) -> bool:
        """Whether the storage lets just one win, of several writers that create one file."""
        with self._probe() as name:
            return self.store.is_exclusive(name)

    def entries(self, folder: str, end: str = ".json") -> dict[str, Entry]:
        """By name, without folder and extension."""
        listed = self.store.list(f"{STATE_FOLDER}/{folder}", recursive=False)
        return {
            e.name.rpartition("/")[2][: -len(end)]: e for e in listed if e.name.endswith(end) and "/." not in e.name
        }

    def failed(self) -> set[int]:
        return self._numbers("failed")

    def owners(self) -> set[int]:
        """The shards that may have files, with or without a receipt."""
        return self._numbers("commits")

    def indexed(self) -> set[int]:
        return self._numbers("index", ".zst")

    def claims(self) -> list[str]:
        return list(self.entries("claims"))

    def decisions(self) -> list[str]:
        return list(self.entries("decided"))

    def generations(self) -> dict[int, int]:
        """By shard, the number of its latest commit."""
        pairs = (name.split(".") for name in self.entries("commits") if re.fullmatch(r"\d+\.\d+", name))
        return dict(sorted((int(number), int(generation)) for number, generation in pairs))

    def receipts(self) -> "Receipts":
        receipts = Receipts()
        for name, entry in self.entries("receipts").items():
            if receipt := receipt_name(name, entry.modified):
                receipts.by_number[receipt.number].append(receipt)
        return receipts

    @contextlib.contextmanager
    def _probe(self) -> Iterator[str]:
        self.write(path := f"probes/{uuid.uuid4().hex}", {})
        yield self.file(path)
        self.delete(path)

    def _numbers(self, folder: str, end: str = ".json") -> set[int]:
        return {int(number) for name in self.entries(folder, end) if (number := name.partition(".")[0]).isdigit()}

    def _damaged(self, path: str, flaw: str) -> DamagedState:
        way_out = "Run `shardencode verify --repair`" if "/" in path else "Restore it from a copy of the output"
        return DamagedState(f"{self.url(path)} is damaged: {flaw}. {way_out}.")


def current_of(receipts: list[ReceiptName], shard: Shard) -> ReceiptName | None:
    """The receipt that makes the shard done. Of two, which a race can leave, neither is trusted."""
    return receipts[0] if len(receipts) == 1 and shard.matches(receipts[0].fingerprint) else None


class Receipts:
    """One listing of the receipts."""

    def __init__(self) -> None:
        self.by_number: dict[int, list[ReceiptName]] = defaultdict(list)

    def of(self, shard: Shard) -> list[ReceiptName]:
        return self.by_number.get(shard.number, [])

    def current(self, shard: Shard) -> ReceiptName | None:
        return current_of(self.of(shard), shard)

    def has_samples(self, shard: Shard) -> bool:
        """Whether any are stored, be they stale or not."""
        return any(name.written for name in self.of(shard))

    def has_any_sample(self) -> bool:
        return any(name.written for names in self.by_number.values() for name in names)

    def all_bad(self) -> bool:
        names = [name for names in self.by_number.values() for name in names]
        return any(name.skipped for name in names) and not any(name.written or name.filtered for name in names)
