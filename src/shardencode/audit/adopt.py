"""Take over the tars that another program wrote for the same job."""

import pickle
from collections import Counter
from dataclasses import dataclass, field

from shardencode.audit.verify import row_problem
from shardencode.errors import ShardFailed, UsageError
from shardencode.job import Job
from shardencode.ledger.commit import record_failure
from shardencode.ledger.draft import Draft, DraftFiles, Overtaken
from shardencode.ledger.plan import Range
from shardencode.ledger.records import Receipt, build_receipt
from shardencode.media.tarstream import DamagedTar
from shardencode.planning.retrying import listed
from shardencode.planning.setup import Setup, set_up
from shardencode.planning.trial import Trial
from shardencode.reasons import Obstacle
from shardencode.shard import Shard
from shardencode.sinks.base import Forms, Row, form_of
from shardencode.sinks.fields import Field
from shardencode.sinks.members import deserialise, file_name, format_of
from shardencode.sinks.tars import TarSink
from shardencode.sources.base import Restart
from shardencode.storage import Entry, StoredFile, WritingPool, in_parallel


@dataclass
class Adoption:
    """What came of the tars that were in the way."""

    adopted: int = 0  # How many have a receipt now.
    refused: list[str] = field(default_factory=list)  # Why each other has none.


class _Unsound(Exception):
    """This job's tar, but not whole. The message completes the sentence that starts with the tar's name."""


class _Foreign(Exception):
    """Something else under that name, which --repair must not release."""


def adopt(job: Job) -> Adoption:
    if not isinstance(job.sink, TarSink):
        raise UsageError("--adopt takes over tar shards only. Move the existing files away, or use another --output.")
    if job.filters or job.join.join or job.extends:
        raise UsageError(
            "--adopt cannot tell what another program would have made of filters, input.join or output.extends.\n"
            "Adopt the tars with a job that has none of them, and then extend that output."
        )
    setup = set_up(job, Range(), adopting=True)
    ledger, sink, result = setup.ledger, setup.job.sink, Adoption()
    entries = {entry.name: entry for entry in sink.store.list()}
    marked = ledger.owners()  # After the listing, since a run records that before it publishes the tar.
    trial, pool = Trial(setup.job, setup.encoders), WritingPool(1, sink.part_mb << 20)
    in_the_way = [s for s in setup.pending if not setup.receipts.of(s) and sink.names_of(s)[0] in entries]

    def examine(shard: Shard) -> str | None:
        entry = entries[sink.names_of(shard)[0]]
        if shard.number in marked:
            return f"{sink.store.url(entry.name)} was released or begun, so a run replaces it. Move it away to keep it."
        try:
            receipt = _receipt(setup, shard, entry, trial)
            draft = Draft(ledger, shard, [], "adopt", 0)
            try:
                draft.commit(DraftFiles(ledger, pool), lambda _: receipt)
            finally:
                draft.end()
        except Overtaken:
            return f"{sink.store.url(entry.name)} was finished by another run meanwhile."
        except _Unsound as unsound:
            cause = f"{sink.store.url(entry.name)} {unsound}"
            way_out = "`verify --repair` releases it to be encoded again."
            record_failure(ledger, shard, f"{cause}.\n{way_out}", unadopted=entry.version)
            return cause
        except _Foreign as foreign:
            return f"{sink.store.url(entry.name)} is no output of this job: {foreign}. Move it away."
        except ShardFailed as failure:  # Not the tar's fault, so not for --repair to release.
            return f"{sink.store.url(entry.name)} could not be compared with its input: {failure}"
        return None

    for refusal in in_parallel(examine, in_the_way, 4):
        result.adopted += not refusal
        result.refused += [refusal] if refusal else []
    return result


def _receipt(setup: Setup, shard: Shard, entry: Entry, trial: Trial) -> Receipt:
    job = setup.job
    keys, forms, flaw = _contents(setup, shard, entry)
    found, lost = 0, 0
    skipped: list[tuple[str, str]] = []
    seen, checksums, obstacles = set[str](), setup.input.checksums(shard), dict[str, Obstacle]()
    for record in job.source.read(shard, job.run, Counter()):
        if isinstance(record, Restart):
            found, lost, skipped, seen, checksums, obstacles = 0, 0, [], set(), setup.input.checksums(shard), {}
            continue
        checksums.add(record)
        if record.key in keys and record.key not in seen:
            seen.add(record.key)
            found += 1
        elif record.key in seen:
            skipped.append((record.key, "repeated key"))
        elif not lost and not flaw and (reason := trial.why_bad(record)):
            skipped.append((record.key, reason.text))
            obstacles |= {record.key: reason.obstacle} if reason.obstacle else {}
        else:
            lost += 1
    if found < len(keys):
        raise _Foreign(f"it holds {len(keys) - found:,} keys that its input does not")
    if flaw:
        raise _Unsound(flaw)
    if lost:
        raise _Unsound(f"is short: it has {found:,} of its input's {found + lost + len(skipped):,} samples")
    return build_receipt(
        shard,
        setup.manifest,
        written=found,
        skipped=skipped,
        notes={},
        files=[StoredFile(name=entry.name, size=entry.size, sha256=job.sink.store.checksum(entry))],
        fields=forms,
        input=checksums.for_receipt(),
        obstacles=listed(obstacles, job.run),
        details={"adopted": True},
    )


def _contents(setup: Setup, shard: Shard, entry: Entry) -> tuple[set[str], Forms, str | None]:
    """With the tar's first flaw, which counts only if its keys prove it to be this job's."""
    job, keys, stored = setup.job, set[str](), set[str]()
    assert isinstance(job.sink, TarSink)
    names = {file_name(field): field for field in job.fields}
    forms: Forms = {}
    flaw = None
    try:
        for key, members in job.sink.members(shard, {entry.name: entry.size}):
            if members.keys() - names.keys():
                raise _Foreign(f"it holds {key}.{min(members.keys() - names.keys())}, which the job does not store")
            try:
                row = _sound_row(key, members, names, keys)
                forms = forms or _checked_forms(setup, row, entry)
            except _Unsound as unsound:
                flaw = flaw or str(unsound)
            keys.add(key)
            stored.update(members)
    except DamagedTar as error:
        flaw = flaw or f"is short or damaged: {error}"
    if keys and stored != names.keys():
        raise _Foreign(f"none of its samples has {min(names.keys() - stored)}")
    return keys, forms, flaw


def _sound_row(key: str, members: dict[str, bytes], names: dict[str, Field], earlier: set[str]) -> Row:
    if key in earlier:
        raise _Unsound(f"holds {key} twice")
    row = {}
    for name, data in members.items():
        kind = "array" if names[name].is_array else "json" if format_of(name) == "json" else "bytes"
        try:
            row[names[name].name] = deserialise(data, format_of(name), {"kind": kind, "dtype": None})
        except (RuntimeError, ValueError, EOFError, pickle.UnpicklingError):
            raise _Unsound("has a member that cannot be loaded") from None
    if problem := row_problem(key, row, len(names)):
        raise _Unsound(f"is unsound: {problem}")
    return row


def _checked_forms(setup: Setup, row: dict[str, object], entry: Entry) -> Forms:
    forms = {name: form_of(value) for name, value in row.items()}
    for stored in setup.job.fields:
        name, _, out = stored.value.partition(".")
        shape = setup.manifest["encoders"].get(name, {}).get("shapes", {}).get(out)
        if shape and forms[stored.name]["shape"] != shape:
            raise UsageError(
                f"{setup.job.sink.store.url(entry.name)} has {stored.name} as {forms[stored.name]['shape']}, "
                f"and this job makes {shape}.\nDelete the output's _shardencode folder, and set the earlier resolution."
            )
    return forms
