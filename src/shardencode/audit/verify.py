"""Check each finished shard against its receipt, and release the damaged ones."""

import contextlib
import logging
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from shardencode.audit.survey import Survey
from shardencode.errors import Error, ShardFailed, first_line
from shardencode.ledger.commit import basis_of, for_each
from shardencode.ledger.heartbeats import at_work
from shardencode.ledger.marks import delete_mark, read_marks
from shardencode.ledger.records import Failure, Receipt, ReceiptName, all_files, name_of
from shardencode.ledger.state import DamagedState, failure_path
from shardencode.media.arrays import is_float
from shardencode.output import Output, stored
from shardencode.sample import reasons
from shardencode.shard import Shard
from shardencode.sinks.base import Row
from shardencode.sinks.checked import Damaged
from shardencode.storage import Entry, in_parallel
from shardencode.storage.base import STATE_FOLDER

log = logging.getLogger(__name__)


@dataclass
class Findings:
    """The counts are over the sound shards."""

    damaged: list[tuple[Shard, str]] = field(default_factory=list)  # Each with its first problem.
    written: int = 0  # Samples.
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    filtered: Counter[str] = field(default_factory=Counter)  # By filter.
    notes: Counter[str] = field(default_factory=Counter)  # By note.
    size: int = 0  # Bytes.


def verify(survey: Survey, *, deep: bool) -> Findings:
    output, findings = survey.output, Findings()
    listed = {entry.name: entry for entry in output.sink.store.list()}

    def check(done: tuple[Shard, ReceiptName]) -> tuple[Shard, Receipt | None, str | None]:
        shard, name = done
        try:
            receipt = output.receipt(name)
            problem = _problem(output, shard, receipt, name, listed, deep)
            return shard, receipt, problem or (_input_problem(survey, shard, receipt, name) if deep else None)
        except (DamagedState, KeyError, TypeError):
            return shard, None, f"its receipt {output.ledger.url(name.path)} is damaged"
        except Damaged as damage:
            return shard, None, first_line(damage)

    for shard, receipt, problem in in_parallel(check, survey.done, 4 if deep else 16):
        if problem:
            findings.damaged.append((shard, problem))
        elif receipt:
            findings.written += receipt["written"]
            findings.skipped += reasons(receipt["skipped"])
            findings.filtered += Counter(receipt.get("filtered", {}))
            findings.notes += Counter(receipt["notes"])
            findings.size += sum(file["size"] for file in receipt["files"])
    return findings


def require_whole(survey: Survey, findings: Findings, unsound: list[str], *, was_repaired: bool) -> None:
    """`unsound` are the damaged ones of the outputs that it extends."""
    if unsound:  # An extension never writes to what it extends.
        raise Error(f"{unsound[0]} is not whole. Verify that output with --repair, run its job, and then this one's.")
    if len(survey.done) - len(findings.damaged) < survey.total:
        first = "Verify with --repair, then run" if findings.damaged and not was_repaired else "Run"
        raise Error(
            f"{survey.output.root} is not whole. {first} the job to finish it.{survey.completeness.absence_text()}"
        )
    survey.require_finished()


def repair(survey: Survey, findings: Findings) -> tuple[int, int]:
    """How many shards were made pending, and how many abandoned uploads were aborted."""
    ledger, sink = survey.output.ledger, survey.output.sink
    failures = ledger.read_all([failure_path(number) for number in survey.numbers("failed")], Failure)
    short = {failure["shard"]: failure["unadopted"] for failure in failures if "unadopted" in failure}
    shards = [shard for shard, _ in findings.damaged]
    for shard in survey.plan:  # Only the very file that was examined is released.
        entry = sink.store.stat(sink.names_of(shard)[0]) if shard.name in short else None
        if entry and entry.version == short[shard.name]:
            shards.append(shard)
    released = 0
    for shard in shards:
        examined = survey.receipts.of(shard)
        now = basis_of(ledger, shard.number, examined)
        # A run may have replaced the shard since.
        if {name.path for name in now.receipts} <= {name.path for name in examined}:
            released += now.change(files={*now.owned(), *sink.names_of(shard)})
            ledger.delete(failure_path(shard.number))
    if at_work(ledger):
        log.warning("ranks are at work, so open uploads are left alone. Repair again when they have ended")
        return released, 0
    return released, _abort_abandoned(survey)


def _abort_abandoned(survey: Survey) -> int:
    """A rank that only seemed dead must not publish half of its files, so each one with a mark is defeated first."""
    ledger, sink = survey.output.ledger, survey.output.sink
    names = {name for shard in survey.plan for name in sink.names_of(shard)}
    unpublished, marks = list(ledger.store.all_unpublished(names)), read_marks(ledger)
    for mark in marks:
        while (
            now := basis_of(ledger, mark.number, survey.receipts.by_number.get(mark.number, []))
        ).generation < mark.generation:
            now.change(files=now.owned(), keep_receipts=True)
        delete_mark(ledger, mark)
    # Other programs may be uploading to the same prefix.
    folders = tuple(f"{folder}/" for folder in (*sink.folders(), STATE_FOLDER))
    ours = [each for each in unpublished if each.name is None or each.name in names or each.name.startswith(folders)]
    for_each(ledger.store.discard, ours)
    return len(ours)


def _problem(
    output: Output, shard: Shard, receipt: Receipt, name: ReceiptName, listed: dict[str, Entry], deep: bool
) -> str | None:
    store = output.sink.store
    if name_of(receipt).path != name.path or receipt["read"] != name.written + name.skipped + name.filtered:
        return "the counts in its receipt do not add up"
    if receipt["manifest"] != output.manifest["created"]:
        return "it was encoded under another manifest"
    for file in all_files(receipt):
        entry = listed.get(file["name"]) or store.stat(file["name"])
        if entry is None:
            return f"{store.url(file['name'])} is missing"
        if entry.size != file["size"]:
            return f"{store.url(entry.name)} has {entry.size:,} bytes, and its receipt says {file['size']:,}"
        if deep and store.checksum(entry, file.get("head", 0)) != file["sha256"]:
            return f"{store.url(entry.name)} has a wrong checksum"
    return _content_problem(output, shard, receipt) if deep else None


def _input_problem(survey: Survey, shard: Shard, receipt: Receipt, name: ReceiptName) -> str | None:
    """A move is accepted on a part of the input's bytes, so here all are compared."""
    if not survey.contents or shard.number in survey.gone or shard.fingerprint.files == name.fingerprint.files:
        return None
    with contextlib.suppress(ShardFailed):  # An input that cannot be read has not changed.
        if not survey.contents.has_its_samples(shard, receipt):
            return f"it was encoded from other samples than {survey.input.source.url(shard)} has"
    return None


def _content_problem(output: Output, shard: Shard, receipt: Receipt) -> str | None:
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
        if isinstance(value, np.ndarray) and is_float(value) and not np.isfinite(value).all():
            return f"{name} of {key} is not finite"
    return None
