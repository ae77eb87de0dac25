"""Check each finished shard against its receipt, and release the damaged ones."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from shardencode.audit.survey import Survey
from shardencode.ledger.commit import owned_files, release
from shardencode.ledger.heartbeats import read_heartbeats
from shardencode.ledger.output import Output, stored
from shardencode.ledger.state import DamagedState, ReceiptName, State, failure_path
from shardencode.sample import reasons
from shardencode.shard import Shard
from shardencode.sinks.base import Row
from shardencode.storage import Entry, Store, StoredFile, in_parallel

log = logging.getLogger(__name__)


@dataclass
class Findings:
    damaged: list[tuple[Shard, str]] = field(default_factory=list)
    written: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    size: int = 0


def verify(survey: Survey, *, deep: bool) -> Findings:
    output, findings = survey.output, Findings()
    listed = {entry.name: entry for entry in output.sink.store.list()}

    def check(done: tuple[Shard, ReceiptName]) -> tuple[Shard, State, str | None]:
        shard, name = done
        try:
            receipt = output.receipt(name)
            return shard, receipt, _problem(output, shard, receipt, name, listed, deep)
        except (DamagedState, KeyError, TypeError):
            return shard, {}, f"its receipt {output.ledger.url(name.path)} is damaged"

    for shard, receipt, problem in in_parallel(check, survey.done, 4 if deep else 16):
        if problem:
            findings.damaged.append((shard, problem))
        else:
            findings.written += receipt["written"]
            findings.skipped += reasons(receipt["skipped"])
            findings.notes += Counter(receipt["notes"])
            findings.size += sum(file["size"] for file in receipt["files"])
    return findings


def repair(survey: Survey, findings: Findings) -> tuple[int, int]:
    """How many shards were made pending, and how many abandoned uploads were aborted."""
    ledger, sink = survey.output.ledger, survey.output.sink
    failures = ledger.read_all([failure_path(number) for number in survey.numbers("failed")])
    short = {failure["shard"]: failure["unadopted"] for failure in failures if "unadopted" in failure}
    shards = [shard for shard, _ in findings.damaged]
    for shard in survey.plan:  # Only the very file that was examined is released.
        entry = sink.store.stat(sink.names_of(shard)[0]) if shard.name in short else None
        if entry and entry.version == short[shard.name]:
            shards.append(shard)
    for shard in shards:
        receipts = survey.receipts.of(shard)
        release(ledger, shard, receipts, {*owned_files(ledger, shard, receipts), *sink.names_of(shard)})
        ledger.delete(failure_path(shard.number))
    if any(beat["state"] == "running" for beat in read_heartbeats(ledger)):
        log.warning("ranks are at work, so open uploads are left alone. Repair again when they have ended")
        return len(shards), 0
    names = [name for shard in survey.plan for name in sink.names_of(shard)]
    return len(shards), ledger.store.abort_abandoned(names, idle=True)


def checksum(store: Store, entry: Entry, head: int = 0) -> str:
    digest = hashlib.sha256()
    for start, end in ((head, entry.size), (0, head)):
        for block in store.blocks(entry, start, end):
            digest.update(block)
    return digest.hexdigest()


def _problem(
    output: Output, shard: Shard, receipt: State, name: ReceiptName, listed: dict[str, Entry], deep: bool
) -> str | None:
    store = output.sink.store
    files: list[StoredFile] = receipt["files"]
    if (receipt["written"], receipt["read"] - receipt["written"]) != (name.written, len(receipt["skipped"])):
        return "the counts in its receipt do not add up"
    if receipt["manifest"] != output.manifest["created"]:
        return "it was encoded under another manifest"
    for file in files:
        entry = listed.get(file["name"]) or store.stat(file["name"])
        if entry is None:
            return f"{store.url(file['name'])} is missing"
        if entry.size != file["size"]:
            return f"{store.url(entry.name)} has {entry.size:,} bytes, and its receipt says {file['size']:,}"
        if deep and checksum(store, entry, file.get("head", 0)) != file["sha256"]:
            return f"{store.url(entry.name)} has a wrong checksum"
    return _content_problem(output, shard, receipt) if deep else None


def _content_problem(output: Output, shard: Shard, receipt: State) -> str | None:
    count = 0
    for key, row in output.sink.read(stored(shard, receipt)):
        count += 1
        if problem := row_problem(key, row, len(output.fields)):
            return problem
    if count != receipt["written"]:
        return f"it holds {count:,} samples, and its receipt says {receipt['written']:,}"
    return None


def row_problem(key: str, row: Row, field_count: int) -> str | None:
    if len(row) < field_count:
        return f"{key} lacks a field"
    for name, value in row.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).all():
            return f"{name} of {key} is not finite"
    return None
