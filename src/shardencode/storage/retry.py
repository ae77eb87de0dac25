"""Back-off for faults that pass."""

import logging
import random
import time

from shardencode.errors import ShardFailed

log = logging.getLogger(__name__)


class Backoff:
    """Growing pauses between the tries of one request."""

    def __init__(self, what: str, retries: int) -> None:
        self._what, self._retries, self.failures = what, retries, 0

    def wait(self, cause: str) -> None:
        """Sleep before the next try, or raise if there is none left."""
        self.failures += 1
        if self.failures > self._retries:
            raise ShardFailed(
                f"cannot {self._what}: {cause}, {self.failures} times in a row.\n"
                "Check the storage and the network, then run again."
            )
        if self.failures == 4:
            log.warning("still trying to %s: %s", self._what, cause)
        time.sleep(min(0.1 * 2**self.failures, 30) * random.uniform(0.5, 1))
