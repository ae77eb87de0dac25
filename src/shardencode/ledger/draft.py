"""One rank's new files for a shard, from its mark to its commit. Nothing of them has a name until it has won."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial

from shardencode.errors import Error, ShardFailed, UsageError
from shardencode.ledger.commit import Basis, basis_of, for_each, new_commit
from shardencode.ledger.marks import Mark, delete_mark
from shardencode.ledger.records import Receipt, ReceiptName, all_files, is_state, name_of
from shardencode.ledger.state import INDEX_FOLDER, Ledger, current_of, encoded
from shardencode.shard import Shard
from shardencode.storage import PendingFile, Staged, StoredFile, Unpublished, WritingPool

_SMALL_FILES_AHEAD = 128


class Overtaken(Exception):
    """Another rank has finished the shard."""


def not_ours(urls: list[str]) -> UsageError:
    more = f" and {len(urls) - 1:,} more files" if len(urls) > 1 else ""
    return UsageError(
        f"this run would overwrite {urls[0]}{more}, which shardencode did not write.\n"
        "Move that away, use another --output, or take over the tars of an earlier script with `verify JOB --adopt`."
    )


class DraftFiles:
    """What a sink writes to."""

    def __init__(self, ledger: Ledger, pool: WritingPool) -> None:
        self._ledger, self._pool = ledger, pool
        self._all: list[PendingFile] = []
        self._large: list[PendingFile] = []
        self._small: list[Future[Staged]] = []
        self._lock = threading.Lock()
        self._is_aborted = False

    def create(self, name: str, head: int = 0) -> PendingFile:
        self._large.append(self._new(name, self._pool, head))
        return self._large[-1]

    def put(self, name: str, content: Callable[[], bytes]) -> None:
        if len(self._small) >= _SMALL_FILES_AHEAD:  # So that a fault shows now, and not at the shard's end.
            self._small[-_SMALL_FILES_AHEAD].result()
        self._small.append(self._pool.submit(partial(self.stage_one, name, content)))

    def put_index(self, number: int, content: Callable[[], bytes]) -> None:
        self.put(f"{INDEX_FOLDER}/{number:05d}.safetensors.zst", content)

    def stage(self) -> list[Staged]:
        large = [file.stage() for file in self._large]  # While the pool sends the small ones.
        return [future.result() for future in self._small] + large

    def stage_one(self, name: str, content: Callable[[], bytes]) -> Staged:
        file = self._new(name, None, 0)
        file.write(content())
        return file.stage()

    def hand_over(self) -> list[PendingFile]:
        """A commit is about to name the files, so `abort` must leave them alone."""
        with self._lock:
            self._check()
            files, self._all = self._all, []
        return files

    def abort(self) -> None:
        """Safe from any thread, and it returns when every file is gone, whoever aborts it."""
        with self._lock:
            self._is_aborted = True
        for file in self._all:
            file.abort()

    def start_over(self) -> None:
        wait(self._small)
        for_each(PendingFile.abort, self._all)
        self._all, self._large, self._small = [], [], []

    def _new(self, name: str, pool: WritingPool | None, head: int) -> PendingFile:
        with self._lock:
            self._check()
            file = self._ledger.store.create(name, pool, head)
            self._all.append(file)
        return file

    def _check(self) -> None:
        if self._is_aborted:
            raise ShardFailed("its uploads were aborted. Run again to finish it.")


class Draft:
    """One try at a shard: `begin`, stage the files, `commit`, and `end` whatever came of it."""

    def __init__(self, ledger: Ledger, shard: Shard, listed: list[ReceiptName], attempt: str, rank: int) -> None:
        self.shard, self.turn = shard, 1
        self.rivals: Collection[Mark] = ()  # Marks of the shard that others have left.
        self._ledger, self._listed, self._who = ledger, listed, (attempt, rank)
        self._begun: tuple[Basis, Mark] | None = None
        self._may_have_won = False

    def begin(self) -> Basis:
        if not self._begun:
            basis = self._basis()
            mark = Mark(self.shard.number, basis.generation + 1, *self._who, self.turn, uuid.uuid4().hex[:6])
            self._ledger.write_new(mark.path, {}, durable=False)
            self._begun = basis, mark
        return self._begun[0]

    def check(self) -> None:
        """Raise if another commit has come since `begin`, so that this draft cannot win."""
        if self._begun and not self._may_have_won and self._begun[0].is_outdated():
            raise self._loss()

    def commit(self, files: DraftFiles, receipt_for: Callable[[list[StoredFile]], Receipt]) -> Receipt:
        """`receipt_for` is given the staged files. Adoption has none, and lists one that has its name already."""
        ledger, basis, staged = self._ledger, self.begin(), files.stage()
        if basis.latest:  # A commit that seemed beyond finishing at the start may have been finished after all.
            basis = replace(basis, receipts=self._basis().receipts)
        receipt = receipt_for([each["file"] for each in staged])
        path = name_of(receipt).path
        names, owned = {file["name"] for file in all_files(receipt)}, basis.owned()
        self._refuse_existing([name for name in (each["file"]["name"] for each in staged) if name not in owned])
        commit = new_commit(names, [path], [old.path for old in basis.receipts], owned - names)
        commit["publish"] = staged
        # Listed before the decision, these can only be of drafts that it defeats.
        leftovers = self._leftovers(names | owned, staged) if self.rivals or owned else []
        leftovers += self._leftovers({ledger.file(path)}, []) if self.rivals else []
        commit["receipt"] = files.stage_one(ledger.file(path), lambda: encoded(receipt))

        pending = files.hand_over()
        self._may_have_won = True  # A write that seems to fail may have worked.
        if not basis.decide(commit):
            self._may_have_won = False
            for_each(PendingFile.abort, pending)
            raise self._loss()
        if not basis.carry_out(commit):
            raise ShardFailed("its new files were removed before they had their names. Run again.")
        self._may_have_won = False
        with contextlib.suppress(Error):
            for_each(ledger.store.discard, leftovers)
        for mark in self.rivals:
            if mark.generation <= basis.generation + 1:
                delete_mark(ledger, mark)
        return receipt

    def end(self) -> None:
        """The mark stays if a commit may be half done, so that the next run finishes it."""
        if self._begun and not self._may_have_won:
            delete_mark(self._ledger, self._begun[1])

    def _basis(self) -> Basis:
        now = basis_of(self._ledger, self.shard.number, self._listed)
        if current_of(now.receipts, self.shard):
            raise Overtaken
        return now

    def _loss(self) -> ShardFailed:
        self._basis()
        return ShardFailed("another run has repaired it meanwhile, or encoded it from a changed input. Run again.")

    def _refuse_existing(self, names: list[str]) -> None:
        store, names = self._ledger.store, [name for name in names if not is_state(name)]
        found = for_each(store.stat, names) if store.remote else map(store.stat, names)
        if existing := [store.url(entry.name) for entry in found if entry]:
            self.check()
            raise not_ours(existing)

    def _leftovers(self, names: set[str], own: list[Staged]) -> list[Unpublished]:
        handles = {each["handle"][0] for each in own}
        with contextlib.suppress(Error):  # Listing uploads is a permission of its own.
            return [each for each in self._ledger.store.unpublished(names) if each.handle[0] not in handles]
        return []
