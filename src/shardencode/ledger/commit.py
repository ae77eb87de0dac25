"""One shard's way from started to done: mark, remove the old receipt, write the files, write the receipt."""

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from shardencode.errors import Error, UsageError
from shardencode.ledger.state import DamagedState, Ledger, ReceiptName, State, failure_path, mark_path
from shardencode.shard import Shard
from shardencode.sinks.base import Sink
from shardencode.storage import PendingFile, StoredFile, WritingPool, in_parallel
from shardencode.storage.pending import Discarded


def not_ours(urls: list[str]) -> UsageError:
    more = f" and {len(urls) - 1:,} more files" if len(urls) > 1 else ""
    return UsageError(
        f"this run would overwrite {urls[0]}{more}, which shardencode did not write.\n"
        "Move that away, use another --output, or take over the tars of an earlier script with `verify JOB --adopt`."
    )


def owned_files(ledger: Ledger, shard: Shard, receipts: list[ReceiptName]) -> set[str]:
    """What is ours to replace. A name that ends in / is a folder in which an unfinished attempt may have left files."""
    try:
        if receipts:
            return {file["name"] for name in receipts for file in (ledger.read(name.path) or {}).get("files", ())}
    except DamagedState:
        pass
    return set((ledger.read(mark_path(shard)) or {}).get("files", ()))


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
    _unmark(ledger, shard, owned)


def _delete(ledger: Ledger, names: Iterable[str]) -> None:
    deque(in_parallel(ledger.store.delete, [name for name in names if not name.endswith("/")]), maxlen=0)


def _unmark(ledger: Ledger, shard: Shard, owned: set[str]) -> None:
    if folders := {name for name in owned if name.endswith("/")}:
        release(ledger, shard, [], folders)
    else:
        ledger.delete(mark_path(shard))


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
    """The files of one attempt at a shard. Without a ledger it is a dry run, and nothing is stored."""

    def __init__(self, ledger: Ledger | None, shard: Shard, pool: WritingPool) -> None:
        self._ledger, self._shard, self._pool = ledger, shard, pool
        self._open: list[PendingFile] = []
        self._small: deque[Future[None]] = deque()
        self._stored: list[StoredFile | None] = []
        self._owned: set[str] = set()  # From before this attempt.
        self._may_unmark = False

    def start(self, sink: Sink, receipts: list[ReceiptName], rank: str) -> None:
        if not self._ledger:
            return
        names, folders = sink.names_of(self._shard), [f"{folder}/" for folder in sink.folders()]
        self._owned = owned_files(self._ledger, self._shard, receipts)
        self._refuse_existing([name for name in names if name not in self._owned])
        claimed = {*self._owned, *names, *folders}
        release(self._ledger, self._shard, receipts, claimed, host=socket.gethostname(), rank=rank)
        _delete(self._ledger, self._owned)
        self._may_unmark = True
        if names and self._owned:
            with contextlib.suppress(Error):  # Listing uploads is a permission of its own.
                self._ledger.store.abort_abandoned(names)

    def create(self, name: str, head: int = 0) -> PendingFile:
        self._open.append(self._new(name, self._pool, head))
        return self._open[-1]

    def put(self, name: str, content: Callable[[], bytes]) -> None:
        place = len(self._stored)
        self._stored.append(None)

        def write() -> None:
            if self._ledger and f"{name.partition('/')[0]}/" not in self._owned:
                self._refuse_existing([name])
            file = self._new(name, None, 0)
            try:
                file.write(content())
                self._stored[place] = file.commit()
            finally:
                file.abort()

        self._small.append(self._pool.submit(write))
        while self._small and self._small[0].done():
            self._small.popleft().result()

    def commit(self) -> list[StoredFile]:
        """Give every file its name. Only the receipt is still missing then."""
        while self._small:
            self._small.popleft().result()
        self._may_unmark = False  # A commit that seems to fail may have worked, so from here the mark stays.
        for file in self._open:
            self._stored.append(file.commit())
        return [file for file in self._stored if file]

    def abort_uploads(self) -> None:
        """Safe from any thread."""
        for file in list(self._open):
            file.abort()

    def discard(self) -> None:
        """Take back all that was written, so that the shard can start over."""
        self.abort_uploads()
        wait(self._small)
        if self._ledger:
            _delete(self._ledger, [file["name"] for file in self._stored if file])
        self._open, self._small, self._stored = [], deque(), []

    def give_up(self) -> None:
        self.discard()
        if self._ledger and self._may_unmark:
            _unmark(self._ledger, self._shard, self._owned)

    def _new(self, name: str, pool: WritingPool | None, head: int) -> PendingFile:
        return (
            self._ledger.store.create(name, pool, head) if self._ledger else PendingFile(name, Discarded(), pool, head)
        )

    def _refuse_existing(self, names: list[str]) -> None:
        assert self._ledger
        if existing := [self._ledger.store.url(name) for name in names if self._ledger.store.stat(name)]:
            raise not_ours(existing)
