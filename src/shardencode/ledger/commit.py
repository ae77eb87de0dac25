"""One shard's way from started to done: mark, remove the old receipt, write the files, write the receipt."""

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

from shardencode.errors import Error, UsageError
from shardencode.ledger.state import DamagedState, Ledger, ReceiptName, State, failure_path, mark_path
from shardencode.shard import Shard
from shardencode.storage import PendingFile, StoredFile, WritingPool, in_parallel
from shardencode.storage.pending import Discarded


def not_ours(urls: list[str]) -> UsageError:
    more = f" and {len(urls) - 1:,} more files" if len(urls) > 1 else ""
    return UsageError(
        f"this run would overwrite {urls[0]}{more}, which shardencode did not write.\n"
        "Use another --output, or take over the tars of an earlier script with `shardencode verify JOB --adopt`."
    )


def release(ledger: Ledger, shard: Shard, receipts: list[ReceiptName], mark: State | None = None) -> list[str]:
    """Make a shard pending, and its files ours to replace. Returns the files that its receipts have named."""
    files: dict[str, None] = {}
    with contextlib.suppress(DamagedState):
        files |= dict.fromkeys((ledger.read(mark_path(shard)) or {}).get("replaces", ()))
    for receipt in receipts:
        with contextlib.suppress(DamagedState):
            files |= dict.fromkeys(file["name"] for file in (ledger.read(receipt.path) or {}).get("files", ()))
    ledger.write(mark_path(shard), {"shard": shard.name, "time": time.time(), "replaces": [*files], **(mark or {})})
    for receipt in receipts:
        ledger.delete(receipt.path)
    return [*files]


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
        self._is_new = self._is_marked = False

    def start(self, names: list[str], receipts: list[ReceiptName], rank: str) -> None:
        if not self._ledger:
            return
        store = self._ledger.store
        self._is_new = not receipts and store.stat(self._ledger.file(mark_path(self._shard))) is None
        mark = {"host": socket.gethostname(), "rank": rank}
        if self._is_new:
            self._refuse_existing(names)
            self._ledger.write(mark_path(self._shard), {"shard": self._shard.name, "time": time.time(), **mark})
            self._is_marked = True
            return
        old_files = release(self._ledger, self._shard, receipts, mark)
        deque(in_parallel(store.delete, old_files), maxlen=0)
        if names:
            with contextlib.suppress(Error):  # Listing uploads is a permission of its own.
                store.abort_abandoned(names)

    def create(self, name: str, head: int = 0) -> PendingFile:
        self._open.append(self._new(name, self._pool, head))
        return self._open[-1]

    def put(self, name: str, content: Callable[[], bytes]) -> None:
        place = len(self._stored)
        self._stored.append(None)

        def write() -> None:
            if self._is_new:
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
        for file in self._open:
            self._is_marked = False  # A commit that seems to fail may have worked, so from here the mark stays.
            self._stored.append(file.commit())
        self._is_marked = False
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
            deque(in_parallel(self._ledger.store.delete, [file["name"] for file in self._stored if file]), maxlen=0)
        self._open, self._small, self._stored = [], deque(), []

    def give_up(self) -> None:
        self.discard()
        if self._ledger and self._is_marked:
            self._ledger.delete(mark_path(self._shard))

    def _new(self, name: str, pool: WritingPool | None, head: int) -> PendingFile:
        return (
            self._ledger.store.create(name, pool, head) if self._ledger else PendingFile(name, Discarded(), pool, head)
        )

    def _refuse_existing(self, names: list[str]) -> None:
        assert self._ledger
        if existing := [self._ledger.store.url(name) for name in names if self._ledger.store.stat(name)]:
            raise not_ours(existing)
