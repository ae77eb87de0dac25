"""One shard's way from started to done: mark, remove the old receipt, write the files, write the receipt."""

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial

from shardencode.errors import Error, UsageError
from shardencode.ledger.state import DamagedState, Ledger, ReceiptName, State, failure_path, mark_path
from shardencode.shard import Shard
from shardencode.storage import PendingFile, StoredFile, WritingPool, in_parallel
from shardencode.storage.pending import Discarded

_FILES_A_CLAIM = 128


def not_ours(urls: list[str]) -> UsageError:
    more = f" and {len(urls) - 1:,} more files" if len(urls) > 1 else ""
    return UsageError(
        f"this run would overwrite {urls[0]}{more}, which shardencode did not write.\n"
        "Move that away, use another --output, or take over the tars of an earlier script with `verify JOB --adopt`."
    )


def owned_files(ledger: Ledger, shard: Shard, receipts: list[ReceiptName]) -> set[str]:
    """What earlier attempts at the shard have written, or may have."""
    try:
        if receipts:
            return {file["name"] for name in receipts for file in (ledger.read(name.path) or {}).get("files", ())}
    except DamagedState:
        pass
    return set((ledger.read_if_sound(mark_path(shard)) or {}).get("files", ()))


def release(ledger: Ledger, shard: Shard, receipts: list[ReceiptName], files: set[str], **about: str) -> None:
    """Make a shard pending. Its mark keeps these files ours to replace."""
    ledger.write(mark_path(shard), {"shard": shard.name, "time": time.time(), "files": sorted(files), **about})
    for receipt in receipts:
        ledger.delete(receipt.path)


def wipe(ledger: Ledger, shard: Shard, receipts: list[ReceiptName]) -> None:
    """Remove a shard's receipts and files, and the claim on their names."""
    owned = owned_files(ledger, shard, receipts)
    release(ledger, shard, receipts, owned)
    _delete(ledger, owned)
    ledger.delete(mark_path(shard))


def _delete(ledger: Ledger, names: Iterable[str]) -> None:
    deque(in_parallel(ledger.store.delete, names), maxlen=0)


def write_receipt(ledger: Ledger, shard: Shard, receipt: State) -> ReceiptName:
    name = ReceiptName(shard.number, shard.fingerprint, receipt["written"], len(receipt["skipped"]))
    about = {
        "shard": shard.name,
        "number": shard.number,
        "input": {"size": shard.size, "fingerprint": shard.fingerprint},
    }
    ledger.write(name.path, about | {"finished": time.time(), "host": socket.gethostname()} | receipt)
    return name


def record_failure(ledger: Ledger, shard: Shard, cause: str, **more: object) -> None:
    about = {"shard": shard.name, "cause": cause, "time": time.time(), "host": socket.gethostname()}
    ledger.write(failure_path(shard.number), about | more)


class ShardFiles:
    """The files of one attempt at a shard. Without a ledger it is a dry run, and nothing is stored.

    The shard's mark names each file before it is written, so that whatever a kill leaves is known to be ours.
    """

    def __init__(self, ledger: Ledger | None, shard: Shard, pool: WritingPool, rank: str) -> None:
        self._ledger, self._shard, self._pool = ledger, shard, pool
        self._about = {"host": socket.gethostname(), "rank": rank}
        self._open: list[PendingFile] = []
        self._unclaimed: dict[str, Callable[[], bytes]] = {}
        self._small: list[Future[StoredFile]] = []
        self._claimed: set[str] = set()
        self._may_unmark = False

    def start(self, names: list[str], receipts: list[ReceiptName]) -> None:
        if not self._ledger:
            return
        old = owned_files(self._ledger, self._shard, receipts)
        self._refuse_existing([name for name in names if name not in old])
        self._claimed = set(names)
        release(self._ledger, self._shard, receipts, old | self._claimed, **self._about)
        _delete(self._ledger, old)
        if old - self._claimed:  # Another shard may take those names now.
            release(self._ledger, self._shard, [], self._claimed, **self._about)
        self._may_unmark = True
        if names and old:
            with contextlib.suppress(Error):  # Listing uploads is a permission of its own.
                self._ledger.store.abort_abandoned(names)

    def create(self, name: str, head: int = 0) -> PendingFile:
        self._open.append(self._new(name, self._pool, head))
        return self._open[-1]

    def put(self, name: str, content: Callable[[], bytes]) -> None:
        self._unclaimed[name] = content
        if len(self._unclaimed) >= _FILES_A_CLAIM:
            self._claim_and_send()

    def commit(self) -> list[StoredFile]:
        """Give every file its name. Only the receipt is still missing then."""
        if self._unclaimed:
            self._claim_and_send()
        stored = [future.result() for future in self._small]
        self._may_unmark = False  # A commit that seems to fail may have worked, so from here the mark stays.
        return stored + [file.commit() for file in self._open]

    def abort_uploads(self) -> None:
        """Safe from any thread."""
        for file in list(self._open):
            file.abort()

    def discard(self) -> None:
        """Take back all that was written, so that the shard can start over."""
        self.abort_uploads()
        wait(self._small)
        if self._ledger and self._small:
            _delete(self._ledger, self._claimed)
        self._open, self._unclaimed, self._small = [], {}, []

    def give_up(self) -> None:
        self.discard()
        self.stop()

    def stop(self) -> None:
        """Leave quickly. The mark stays only if files may have been stored, for the next attempt to remove."""
        self.abort_uploads()
        if self._ledger and self._may_unmark and not self._small:
            self._ledger.delete(mark_path(self._shard))

    def _claim_and_send(self) -> None:
        files, self._unclaimed = self._unclaimed, {}
        if self._ledger:
            self._refuse_existing(list(files))
            self._claimed.update(files)
            release(self._ledger, self._shard, [], self._claimed, **self._about)
        for earlier in self._small[-len(files) :]:  # So that a fault shows now, and not at the shard's end.
            earlier.result()
        for name, content in files.items():
            self._small.append(self._pool.submit(partial(self._write_small, name, content)))

    def _write_small(self, name: str, content: Callable[[], bytes]) -> StoredFile:
        file = self._new(name, None, 0)
        try:
            file.write(content())
            return file.commit()
        finally:
            file.abort()

    def _new(self, name: str, pool: WritingPool | None, head: int) -> PendingFile:
        return (
            self._ledger.store.create(name, pool, head) if self._ledger else PendingFile(name, Discarded(), pool, head)
        )

    def _refuse_existing(self, names: list[str]) -> None:
        assert self._ledger
        store = self._ledger.store
        found = in_parallel(store.stat, names, 16 if store.remote and len(names) > 1 else 1)
        if existing := [store.url(entry.name) for entry in found if entry]:
            raise not_ours(existing)
