"""Everything that is checked and settled before a model is loaded. Nothing here imports torch."""

import logging
import uuid
from dataclasses import dataclass
from typing import Any

from shardencode.encoders.models import Model, fetch
from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger import guards
from shardencode.ledger.commit import wipe
from shardencode.ledger.heartbeats import read_heartbeats
from shardencode.ledger.manifest import check_recipe, describe, input_table, updated
from shardencode.ledger.plan import Range, number_ranges, read_plan, write_plan
from shardencode.ledger.planning import refreshed, select
from shardencode.ledger.state import Ledger, Receipts, State
from shardencode.shard import Shard
from shardencode.storage.base import STATE_FOLDER

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """A job whose encoders are configured. Without a ledger it is a dry run."""

    job: Job
    ledger: Ledger | None
    manifest: State
    plan: list[Shard]
    selected: list[Shard]
    receipts: Receipts

    @property
    def pending(self) -> list[Shard]:
        return [shard for shard in self.selected if not self.receipts.current(shard)]


def prepare(job: Job, asked: Range, *, adopting: bool = False, may_grow: bool = True) -> Prepared:
    """Cheap checks come first, and nothing is written to the output until all have passed."""
    ledger = Ledger(job.sink.store)
    if not ledger.store.remote and ledger.store.stat(""):
        raise UsageError(f"{ledger.store.root} is a file, and an output is a folder. Use another --output.")
    stored, planned, receipts = ledger.read("manifest"), read_plan(ledger), ledger.receipts()
    # Another run may have made the output between those reads.
    if stored is None and receipts.by_number and (stored := ledger.read("manifest")) is None:
        raise UsageError(
            f"{ledger.url('manifest')} is gone, and with it the recipe. Restore it, or use another --output."
        )
    starts_over = stored is not None and may_grow and _nothing_came_of_it(ledger, receipts)
    if starts_over and stored and stored["input"] != input_table(job):
        planned = []
    elif stored and not starts_over:
        check_recipe(stored, job, None)

    try:
        plan = refreshed(planned, job.source, ledger.store.root, adopting=adopting)
        selected = select(plan, asked, job.source, receipts)
    except UsageError as error:
        if planned and stored and stored["input"]["path"] != input_table(job)["path"] and not receipts.by_number:
            raise UsageError(
                f"{error}\nThis output was prepared for {stored['input']['path']}, and has no finished shard. "
                f"If you do mean another input, delete {ledger.store.url(STATE_FOLDER)}."
            ) from None
        raise
    if not may_grow and (stored is None or len(plan) > len(planned)):
        raise UsageError(
            f"{ledger.store.root} has no plan for all of the input, and ranks that each made one could leave gaps.\n"
            "Run `shardencode prepare` with the same job first."
        )
    pending = [shard for shard in selected if not receipts.current(shard)]
    guards.check_names(job, plan)
    guards.refuse_other_input(job, planned, plan, receipts)
    guards.refuse_erasing(job, planned, plan, receipts)
    guards.refuse_repeats(job, planned, plan, receipts)
    if pending and not adopting:
        guards.refuse_foreign_files(job, ledger, [s for s in pending if not receipts.of(s)], is_new=not stored)
    if pending:
        probe = f"probes/{uuid.uuid4().hex}"
        ledger.write(probe, {})
        ledger.delete(probe)

    models, facts = _configure(job, stored)
    ours = describe(job, models, facts)
    if starts_over and stored and any(ours[part] != stored[part] for part in ("recipe", "input")):
        log.info("no sample was written with the earlier settings, so these replace them")
        touched = ledger.numbers("started") | receipts.by_number.keys()
        for shard in read_plan(ledger):
            if shard.number in touched:
                wipe(ledger, shard, receipts.by_number.pop(shard.number, []))
        ledger.write("manifest", stored := ours)
    if stored is None:
        ledger.write("manifest", ours, only_if_new=True)
        stored = ledger.read("manifest") or ours
    check_recipe(stored, job, models)
    if plan != planned:
        write_plan(ledger, plan)
    if (manifest := updated(stored, ours)) != stored:
        ledger.write("manifest", manifest)
    for name, text in job.sink.extra_files(plan).items():
        before = ledger.store.read(name)
        if before is None or (before != text.encode() and job.sink.is_unedited(before)):
            ledger.store.write(name, text.encode())
    if stale := [shard.number for shard in pending if receipts.of(shard)]:
        log.warning("these shards are stale, because their input has changed: %s", number_ranges(stale))
    return Prepared(job, ledger, manifest, plan, selected, receipts)


def join(job: Job, numbers: list[int]) -> Prepared:
    """For a rank that was given its shards by the one that prepared."""
    ledger = Ledger(job.sink.store)
    manifest = ledger.read("manifest")
    if manifest is None:
        raise UsageError(f"{ledger.url('manifest')} is gone. The output must be on storage that all nodes share.")
    check_recipe(manifest, job, _configure(job, manifest)[0])
    plan = read_plan(ledger)
    by_number = {shard.number: shard for shard in plan}
    if unknown := set(numbers) - by_number.keys():
        raise UsageError(f"{ledger.url('plan')} has lost the shards {number_ranges(unknown)}. Start the job again.")
    return Prepared(job, ledger, manifest, plan, [by_number[number] for number in numbers], ledger.receipts())


def prepare_dry_run(job: Job, asked: Range) -> Prepared:
    plan = refreshed([], job.source)
    present = [shard for shard in plan if not shard.absent]
    if len(present) < len(plan):
        log.warning("the input lacks the shards %s", number_ranges(shard.number for shard in plan if shard.absent))
    selected = present[:1] if asked == Range() else select(plan, asked, job.source, Receipts())
    return Prepared(job, None, describe(job, *_configure(job, None)), present, selected, Receipts())


def _configure(job: Job, stored: State | None) -> tuple[dict[str, Model], dict[str, Any]]:
    pins = stored["models"] if stored else {}
    fetched: dict[Any, Model] = {}
    models, facts = {}, {}
    for name, encoder in job.encoders.items():
        own = {}
        for role, request in encoder._model_requests().items():
            key = f"encoders.{name}.{role}"
            if request not in fetched:
                fetched[request] = fetch(request, key, pins.get(key))
            models[key] = own[role] = fetched[request]
        facts[name] = encoder._configure(own, job.wanted(name))
    return models, facts


def _nothing_came_of_it(ledger: Ledger, receipts: Receipts) -> bool:
    """Whether runs have ended without one sample. A wrong setting in a first try must not spoil the output."""
    if any(receipt.written for names in receipts.by_number.values() for receipt in names):
        return False
    states = {beat["state"] for beat in read_heartbeats(ledger)}
    return "failed" in states and "running" not in states
