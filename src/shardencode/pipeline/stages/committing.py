"""The last checks of a written shard, its receipt, and the commit."""

import importlib.metadata
import time
from collections.abc import Mapping
from functools import cache, partial

import numpy as np

import shardencode
from shardencode.errors import Error, ShardFailed
from shardencode.ledger.draft import Draft, DraftFiles
from shardencode.ledger.records import Accounts, Details, Receipt, build_receipt
from shardencode.ledger.state import accounts_path, encoded
from shardencode.pipeline.events import End
from shardencode.pipeline.stages.writing import Written
from shardencode.planning.retrying import listed
from shardencode.planning.setup import Setup
from shardencode.sample import reasons
from shardencode.sources.join.tables import NO_ROW
from shardencode.storage import StoredFile


def commit_shard(setup: Setup, draft: Draft, files: DraftFiles, end: End, written: Written, about: Details) -> Receipt:
    """The sink's writer is closed. `about` goes into the receipt."""
    read, tally, closed = end.read, end.tally, time.perf_counter()
    if read.count != written.count + len(tally.skipped) + len(tally.filtered):
        raise Error(f"shard {draft.shard.name}: {read.count} samples were read, and not all are accounted for.")
    if not written.count and _would_erase(setup, draft, end):
        raise ShardFailed(
            "none of its samples is left, and those that it had are stored.\n"
            "Restore its input or table or, to erase them, --set input.allow_missing=true."
        )
    made_from = read.checksums.for_receipt()

    def receipt_for(stored: list[StoredFile]) -> Receipt:
        seconds = {"read": read.seconds, "prepare": tally.seconds, **written.seconds}
        details: Details = {
            "other_kinds": written.other_kinds,
            "field_bytes": written.field_bytes,
            "seconds": _rounded(seconds | {"commit": time.perf_counter() - closed}),
            "encoder_seconds": _rounded(written.encoder_seconds),
            "waits": _rounded(end.waits | {"device": written.device_wait}),
            "versions": _versions(),
        }
        if errors := {name: np.concatenate(each) for name, each in written.q8_errors.items()}:
            details["q8_errors"] = {name: float(each.mean()) for name, each in errors.items() if each.size}
        if tally.amounts:
            details["amounts"] = _rounded(tally.amounts)
        if tally.copied:
            details["copied"] = tally.copied
        if tally.buckets:
            details |= {"batches": written.batches, "buckets": dict(tally.buckets), "cropped": _rounded(tally.cropped)}
        return build_receipt(
            draft.shard,
            setup.manifest,
            written=written.count,
            skipped=tally.skipped,
            notes=tally.notes + read.notes,
            files=stored,
            fields=written.forms,
            input=made_from,
            filtered=reasons(tally.filtered),
            obstacles=listed(tally.obstacles, setup.job.run),
            details=details | about,
        )

    if accounts := _accounts(setup, end):
        files.put(setup.ledger.file(accounts_path(draft.shard.number)), partial(encoded, accounts))
    return draft.commit(files, receipt_for)


def _would_erase(setup: Setup, draft: Draft, end: End) -> bool:
    """Whether an empty shard would replace stored samples, and the job's own filters do not explain it."""
    counts = reasons(end.tally.filtered)
    rejected = sum(counts[each.name] for each in setup.job.filters)
    is_explained = 0 < end.read.count == rejected and not end.read.notes[NO_ROW]
    now, before = draft.shard.fingerprint, [old.fingerprint for old in draft.begin().receipts]
    is_explained |= rejected > 0 and all(old.filters != now.filters and old.table == now.table for old in before)
    is_explained |= bool(setup.input.base) and not end.read.count  # The extended shard is empty.
    is_explained = is_explained or not setup.job.fields  # A selection holds nothing that could be lost.
    return not (is_explained or setup.job.source.allow_missing) and any(old.written for old in draft.begin().receipts)


def _accounts(setup: Setup, end: End) -> Accounts:
    accounts = Accounts(filtered=end.tally.filtered) if end.tally.filtered else Accounts()
    if setup.input.base and end.tally.lacking:
        accounts["lacking"] = end.tally.lacking
    if setup.input.join:
        accounts["joined"] = end.read.checksums.joined.keys
    return accounts


def _rounded(seconds: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 6) for name, value in seconds.items()}


@cache
def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "pillow", "numpy")}
    return {"shardencode": shardencode.__version__, **packages}
