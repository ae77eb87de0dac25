"""Finished shards whose skipped samples can be encoded now, because the cause lay outside the data and is gone."""

import importlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from shardencode.encoders.contract import Facts
from shardencode.errors import ShardFailed
from shardencode.job import Job
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.records import Receipt, ReceiptName
from shardencode.ledger.state import Ledger, Receipts
from shardencode.options import RunOptions, keys_of
from shardencode.planning.input import Input
from shardencode.planning.older.inputs import MODULES, obstacles_in
from shardencode.planning.trial import Trial
from shardencode.reasons import Obstacle
from shardencode.sample import Record
from shardencode.shard import Shard, digest
from shardencode.storage import in_parallel

log = logging.getLogger(__name__)

_FOR_GOOD = "all"  # In place of the conditions, where every skip has its cause in the data.
_MOST_RETRIES = 3  # After crashes that a trial does not show, as in a built-in encoder's tokenizer.


def listed(obstacles: Mapping[str, Obstacle], run: RunOptions) -> list[tuple[str, str, int]]:
    """For a receipt, from the obstacle of each skipped key. A crash is listed with that key."""
    return sorted(
        {
            (kind, key if kind == "crash" else name, getattr(run, name) if kind == "limit" else 0)
            for key, (kind, name) in obstacles.items()
        }
    )


def with_retries(
    shards: list[Shard], job: Job, encoders: Mapping[str, Facts], input: Input, ledger: Ledger, receipts: Receipts
) -> list[Shard]:
    """Those that are to change in the plan: the ones that are pending again, and the ones that need no second look.

    Receipts with the same obstacles say so in their names, so one of each kind is read. An older receipt is read once,
    and again when a limit or a plugin has changed.
    """
    conditions = cache(partial(_conditions, job.run))
    kinds: dict[str | int, list[tuple[Shard, ReceiptName]]] = {}
    for shard in shards:
        name = None if shard.absent else receipts.current(shard)
        if name and name.skipped and (name.obstacles or shard.skips_checked not in (conditions(), _FOR_GOOD)):
            kinds.setdefault(name.obstacles or shard.number, []).append((shard, name))

    def obstacles_of(kind: list[tuple[Shard, ReceiptName]]) -> list[Any]:
        receipt = ledger.read_if_sound(kind[0][1].path, Receipt)
        if receipt and "obstacles" not in receipt:
            return [each for key, reason in receipt["skipped"] for each in obstacles_in(key, reason)]
        return receipt["obstacles"] if receipt else []

    changed, trial = [], Trial(job, encoders)
    for kind, obstacles in zip(kinds.values(), in_parallel(obstacles_of, kinds.values()), strict=True):
        is_gone = any(_is_gone(cause, name, value, job.run) for cause, name, value in obstacles)
        crashed = {key for cause, key, _ in obstacles if cause == "crash"}
        for shard, name in kind:
            retries = shard.fingerprint.retries
            if is_gone or (crashed and retries < _MOST_RETRIES and _one_passes(crashed, shard, input, job.run, trial)):
                changed.append(shard.stamped(retries=retries + 1))
            elif not name.obstacles and not crashed:
                changed.append(replace(shard, skips_checked=conditions() if obstacles else _FOR_GOOD))
    if due := [shard.number for shard in changed if not receipts.current(shard)]:
        log.info("what made these shards skip samples is gone: %s", number_ranges(due))
    return changed


def _conditions(run: RunOptions) -> str:
    limits = [getattr(run, key) for key in keys_of(run) if key.startswith("max_")]
    return digest([limits, list(map(_is_installed, MODULES.values()))], 3)


def _is_gone(kind: str, name: str, value: int, run: RunOptions) -> bool:
    return getattr(run, name) > value if kind == "limit" else kind == "module" and _is_installed(name)


def _is_installed(module: str) -> bool:
    """One that is there and fails to load must not have its shards encoded by every run."""
    try:
        return bool(importlib.import_module(module))
    except ImportError:
        return False


def _one_passes(keys: Iterable[str], shard: Shard, input: Input, run: RunOptions, trial: Trial) -> bool:
    """Only trying tells whether a sample still ends a worker."""
    left = set(keys)
    try:
        for record in input.read(shard, run, Counter()):
            if isinstance(record, Record) and record.key in left:
                if trial.survives(record):
                    return True
                if not (left := left - {record.key}):
                    break
    except ShardFailed:
        return False
    return False
