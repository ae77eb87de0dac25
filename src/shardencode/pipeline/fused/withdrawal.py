"""After a fault of the GPU on the fused path, later runs take the plain path."""

import contextlib
import faulthandler
import os
import threading
from pathlib import Path

from shardencode.errors import Error
from shardencode.ledger.state import Ledger, withdrawal_path
from shardencode.storage.cache import node_cache


class Withdrawal:
    """Of the verdicts on one job's encoders, for one kind of card.

    It is kept with the output, because a requeue may get another node or an empty temporary folder. It is kept on the
    node too, which serves a dry run and an abort.
    """

    def __init__(self, key: str, ledger: Ledger) -> None:
        self._key, self._ledger = key, ledger
        self._lock, self._is_recorded = threading.Lock(), False

    def exists(self) -> bool:
        with contextlib.suppress(OSError):
            if self._on_node().stat().st_size:
                return True
        return self._ledger.exists(withdrawal_path(self._key))

    def record(self, cause: str) -> str:
        """Returns the way on. Every thread that meets the fault waits here, so that none ends the process first."""
        with self._lock:
            if not self._is_recorded:
                self._is_recorded = True
                with contextlib.suppress(OSError):
                    self._on_node().write_text(cause)
                with contextlib.suppress(Error, OSError):  # The fault is what the user must hear of.
                    self._ledger.write(withdrawal_path(self._key), {"cause": cause})
        return "The fused kernels were in use. Running again resumes without them."

    def record_an_abort(self) -> None:
        """If torch meets the fault while it frees a tensor, it aborts, and no Python runs after that."""
        with contextlib.suppress(OSError):
            faulthandler.enable(self._on_node().open("a"))
            os.register_at_fork(after_in_child=faulthandler.disable)  # A worker's crash is no fault of the kernels.

    def _on_node(self) -> Path:
        return node_cache("kernels") / f"{self._key}.withdrawn"
