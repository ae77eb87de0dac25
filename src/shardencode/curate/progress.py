"""How far one step of a long search is."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOG_SECONDS = 30.0


def tracked(items: Sequence[T], step: str) -> Iterator[T]:
    """A bar on a terminal, and otherwise one plain line at intervals."""
    logged, form = time.monotonic(), "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
    with tqdm(items, step, disable=None, leave=False, dynamic_ncols=True, bar_format=form) as bar:
        for done, item in enumerate(bar):
            if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                log.info("%s: %.0f%%", step, 100 * done / len(items))
            yield item
