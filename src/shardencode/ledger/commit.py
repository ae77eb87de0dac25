"""How a shard's files and receipt change: one exclusive write decides, and any process may carry the decision out.

A shard's commits are numbered from 1, and are never deleted. A writer learns the latest number before it stages
anything, and wins by creating the next. Until then it has touched nothing that has a name. Publishing a staged file
works only once, so a process that wakes up late cannot put old bytes over new ones.
"""

import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from shardencode.ledger.records import Commit, Failure, Receipt, ReceiptName, all_files
from shardencode.ledger.state import DamagedState, Ledger, commit_path, failure_path, receipt_name
from shardencode.shard import Shard
from shardencode.storage import NameClash, Staged, Store, Unpublished, in_parallel

T = TypeVar("T")
R = TypeVar("R")

_PAUSES = (0.0, 0.2, 1.0, 4.0)  # For a file that another process is publishing at this moment.


@dataclass(frozen=True)
class Basis:
    """A shard after its latest commit, on which exactly one more can build."""

    ledger: Ledger  # Its output's.
    number: int  # The shard's.
    generation: int  # The latest commit's number, or 0.
    latest: Commit | None  # That commit, if it can be read.
    receipts: list[ReceiptName]  # Those that exist.

    def owned(self) -> set[str]:
        """The files that are the shard's, or may be."""
        receipts = [self.ledger.read_if_sound(name.path, Receipt) for name in self.receipts]
        names = {file["name"] for receipt in receipts if receipt for file in all_files(receipt)}
        return names.union(self.latest["files"] if self.latest else ())

    def is_outdated(self) -> bool:
        return self.ledger.exists(commit_path(self.number, self.generation + 1))

    def decide(self, commit: Commit) -> bool:
        """Whether this is now the shard's next commit. The first look is for a store that ignores conditions."""
        return not self.is_outdated() and self.ledger.write_new(commit_path(self.number, self.generation + 1), commit)

    def carry_out(self, commit: Commit) -> bool:
        """For the one who has just decided it. False if a staged file was lost."""
        return _carry_out(self.ledger, self.number, self.generation + 1, commit)

    def change(self, *, files: Collection[str], remove: Collection[str] = (), keep_receipts: bool = False) -> bool:
        """A commit without new files. Every writer that began before it has lost."""
        paths = [name.path for name in self.receipts]
        commit = new_commit(files, *((paths, []) if keep_receipts else ([], paths)), remove)
        return self.decide(commit) and self.carry_out(commit)


def new_commit(files: Collection[str], receipts: list[str], retire: list[str], remove: Collection[str]) -> Commit:
    token = uuid.uuid4().hex
    return Commit(token=token, files=sorted(files), receipts=receipts, retire=retire, publish=[], remove=sorted(remove))


def basis_of(ledger: Ledger, number: int, listed: Iterable[ReceiptName] = ()) -> Basis:
    """This finishes the latest commit, if it was cut off. `listed` receipts may be older than any commit."""
    generation, latest = 0, None
    while True:
        try:
            if (following := ledger.read(commit_path(number, generation + 1), Commit)) is None:
                break
        except DamagedState:
            following = None
        generation, latest = generation + 1, following
    if latest and not _is_finished(ledger.store, latest):
        is_done = _is_whole(ledger.store, latest) and _carry_out(ledger, number, generation, latest)
        latest = latest if is_done else _abandon(ledger, number, generation, latest)
    paths = sorted({*(name.path for name in listed), *(latest["receipts"] + latest["retire"] if latest else ())})
    receipts = [name for path in paths if (name := receipt_name(path)) and ledger.exists(path)]
    return Basis(ledger, number, generation, latest, receipts)


def record_failure(ledger: Ledger, shard: Shard, cause: str, **more: str) -> None:
    failure = Failure(shard=shard.name, cause=cause, time=time.time(), host=socket.gethostname())
    ledger.write(failure_path(shard.number), {**failure, **more})


def for_each(function: Callable[[T], R], items: Collection[T]) -> list[R]:
    return list(in_parallel(function, items, 16 if len(items) > 1 else 1))


def _is_finished(store: Store, commit: Commit) -> bool:
    return store.holds(commit["receipt"]["file"]) if "receipt" in commit else not (commit["retire"] or commit["remove"])


def _is_whole(store: Store, commit: Commit) -> bool:
    """Staged files may be gone, as after a bucket's own clean-up, or in a copy of the output."""

    def is_there(staged: Staged) -> bool:
        return _patiently(lambda: store.is_staged(staged) or store.holds(staged["file"]))

    # A receipt that is neither staged nor in place was deleted on purpose, which is not worth a wait.
    has_receipt = (receipt := commit.get("receipt")) is None or store.is_staged(receipt) or store.holds(receipt["file"])
    return has_receipt and all(in_parallel(is_there, commit["publish"]))


def _carry_out(ledger: Ledger, number: int, generation: int, commit: Commit) -> bool:
    store = ledger.store

    def is_outdated() -> bool:
        return ledger.exists(commit_path(number, generation + 1))

    def delete(name: str) -> None:
        if not is_outdated():  # A later commit may have given the name to a new file.
            store.delete(name)

    def publish(staged: Staged) -> bool:
        return _patiently(lambda: store.publish(staged) or store.holds(staged["file"]) or is_outdated())

    for_each(delete, [ledger.file(path) for path in commit["retire"]])
    try:
        if not all(for_each(publish, commit["publish"])):
            return False
    except NameClash:
        _abandon(ledger, number, generation, commit)
        raise
    for_each(delete, commit["remove"])
    if "receipt" in commit:
        return publish(commit["receipt"])
    ledger.write(commit_path(number, generation), commit | {"retire": [], "remove": []})
    return True


def _abandon(ledger: Ledger, number: int, generation: int, commit: Commit) -> Commit:
    """End a commit that cannot be finished. The receipt goes first, so that nobody publishes it over other files."""
    for group in ([commit["receipt"]] if "receipt" in commit else [], commit["publish"]):
        for_each(ledger.store.discard, [Unpublished(staged["file"]["name"], staged["handle"]) for staged in group])
    ended = new_commit({*commit["files"], *commit["remove"]}, commit["receipts"] + commit["retire"], [], ())
    ledger.write(commit_path(number, generation), ended)
    return ended


def _patiently(condition: Callable[[], bool]) -> bool:
    for pause in _PAUSES:
        time.sleep(pause)
        if condition():
            return True
    return False
