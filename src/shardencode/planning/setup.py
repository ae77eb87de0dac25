"""Everything that is checked and settled before a model is loaded. Nothing here imports torch."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from shardencode.encoders.contract import Facts
from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.commit import basis_of
from shardencode.ledger.heartbeats import at_work, read_heartbeats
from shardencode.ledger.marks import finish_commits
from shardencode.ledger.plan import Range, filters_stamp, number_ranges, read_plan, under_filters, write_plan
from shardencode.ledger.records import Manifest
from shardencode.ledger.state import EMPTY_PROMPT, FORMAT, Ledger, Receipts
from shardencode.output import Output
from shardencode.output.migration import begun_files, read_manifest
from shardencode.planning.changes import compare
from shardencode.planning.decisions import without_idle_decisions
from shardencode.planning.examining import examine_encoders
from shardencode.planning.input import Input
from shardencode.planning.older import carried_over, naming_the_release, refuse_other_samples
from shardencode.planning.open_keys import with_keys_settled
from shardencode.planning.overwriting import check_names, refuse_foreign_files
from shardencode.planning.policy import settle_changes
from shardencode.planning.recipe import check_base, check_recipe, describe, has_base, input_table, updated
from shardencode.planning.refiltering import compare_as_encoded, refuse_erasing, refuse_unreachable, with_filters_of
from shardencode.planning.retrying import with_retries
from shardencode.planning.selection import select
from shardencode.shard import Shard
from shardencode.storage.base import STATE_FOLDER
from shardencode.storage.null import NullStore

log = logging.getLogger(__name__)

_SETTINGS = ("recipe", "input", "extends", "version")


@dataclass(frozen=True)
class Setup:
    """A job with what its encoders' files say, and its shards."""

    job: Job  # With the keys that it left open.
    encoders: Mapping[str, Facts]  # By name.
    ledger: Ledger  # The output's. That of a dry run keeps nothing.
    manifest: Manifest  # The output's.
    plan: list[Shard]  # All shards, by number.
    selected: list[Shard]  # Those that were asked for.
    receipts: Receipts  # As they were listed at the start.
    input: Input  # What the samples are read from.
    is_exclusive: bool = False  # The output's storage was seen to honour conditional writes.

    @property
    def pending(self) -> list[Shard]:
        return [shard for shard in self.selected if not self.receipts.current(shard)]

    def with_shards(self, numbers: list[int]) -> "Setup":
        by_number = {shard.number: shard for shard in self.plan}
        if unknown := set(numbers) - by_number.keys():
            root = self.job.sink.store.root
            raise UsageError(f"the plan of {root} has lost the shards {number_ranges(unknown)}. Start the job again.")
        return replace(self, selected=[by_number[number] for number in numbers])


def set_up(job: Job, asked: Range, *, adopting: bool = False, may_grow: bool = True) -> Setup:
    """Cheap checks come first, and nothing new is stored until all have passed."""
    job.sink.store.require_writable()
    ledger = Ledger(job.sink.store)
    found, planned, receipts = _read_state(ledger)
    stored = found and with_filters_of(job, found)
    changes_filters = filters_stamp(stored) != filters_stamp(found)
    starts_over = stored is not None and may_grow and _nothing_came_of_it(ledger, receipts)
    is_older = stored is not None and stored["format"] < FORMAT and not starts_over
    begun = begun_files(ledger, stored, receipts)
    job = with_keys_settled(job, stored)
    input = Input.of(job)
    if starts_over and stored and not _plans_alike(stored, job, input):
        planned = []
    elif stored and not starts_over:
        check_base(stored, job, input.base)
        if not is_older:
            check_recipe(stored, job, None)

    with _naming_the_prepared_input(job, stored if planned and not receipts.by_number else None):
        with naming_the_release(stored):
            listing = input.plan(planned, ledger.store.root, adopting=adopting)
            comparison = compare_as_encoded(planned, listing, receipts, stored)
        if changes_filters:
            refuse_unreachable(job, comparison)
        selected = select(plan := under_filters(comparison.plan, stored), asked, job.source, receipts)
    numbers = {shard.number for shard in selected}

    def as_compared() -> tuple[list[Shard], list[Shard]]:
        plan = under_filters(comparison.plan, stored)
        return plan, [shard for shard in plan if shard.number in numbers]

    if not may_grow and (stored is None or len(plan) > len(planned)):
        raise UsageError(
            f"{ledger.store.root} has no plan for all of the input, and ranks that each made one could leave gaps.\n"
            "Run `shardencode prepare` with the same job first."
        )
    pending = [shard for shard in selected if not receipts.current(shard)]
    check_names(job, plan)
    if pending and not adopting:
        refuse_foreign_files(
            job, ledger, [s for s in pending if not receipts.of(s) and s.number not in begun], is_new=not stored
        )
    input.check(pending)
    is_exclusive = bool(pending) and ledger.is_exclusive()  # This tries write access too.

    encoders = examine_encoders(job, stored)
    ours = describe(job, encoders, input.base)
    if stored and "filters" in stored:
        ours["filters"] = stored["filters"]
    if is_older:
        stored = carried_over(job, encoders, ours, input, comparison, receipts)
    if stored and not receipts.has_any_sample():
        stored = without_idle_decisions(ledger, stored, ours)
    elif stored:
        check_recipe(stored, job, encoders)  # Before the input is read, which may take hours.
    if planned and receipts.by_number:
        with naming_the_release(read_manifest(ledger)):
            settle_changes(comparison, asked, input, Output(job.sink), receipts)
    if changes_filters or input.base:
        refuse_erasing(job, input, as_compared()[0], receipts, changes_filters=changes_filters)
    if starts_over and stored and any(ours.get(key) != stored.get(key) for key in _SETTINGS):
        _start_over(ledger, stored := ours, receipts, begun)
    if stored is None:
        stored = ledger.manifest()  # First, because some stores ignore the condition.
        stored = stored or (ours if ledger.write_new("manifest", ours) else ledger.manifest() or ours)
    check_base(stored, job, input.base)
    check_recipe(stored, job, encoders)
    plan, selected = as_compared()
    if retried := with_retries(selected, job, encoders, input, ledger, receipts):
        comparison.now |= {shard.number: shard for shard in retried}
        plan, selected = as_compared()
    if (now_pending := [shard for shard in selected if not receipts.current(shard)]) != pending:
        input.check(now_pending)
        is_exclusive = is_exclusive or ledger.is_exclusive()
    if stale := [shard.number for shard in now_pending if receipts.of(shard)]:
        log.info("these shards are stale, and are encoded again: %s", number_ranges(stale))
    if is_older:
        refuse_other_samples(job, encoders, input, comparison, receipts)
        for number, files in begun.items():
            basis_of(ledger, number).change(files=files)
    if plan != planned:
        write_plan(ledger, plan)
    if (manifest := updated(stored, ours)) != stored or is_older or changes_filters:
        ledger.write("manifest", manifest)
    _write_extra_files(job, plan)
    return Setup(job, encoders, ledger, manifest, plan, selected, receipts, input, is_exclusive)


def join(job: Job, numbers: list[int]) -> Setup:
    """For a rank that was given the pending shards by the one that set the job up."""
    ledger = Ledger(job.sink.store)
    manifest = ledger.manifest()
    if manifest is None:
        raise UsageError(f"{ledger.url('manifest')} is gone. The output must be on storage that all nodes share.")
    job = with_keys_settled(job, manifest)
    encoders = examine_encoders(job, manifest)
    check_recipe(manifest, job, encoders)
    setup = Setup(job, encoders, ledger, manifest, read_plan(ledger, manifest), [], ledger.receipts(), Input.of(job))
    return setup.with_shards(numbers)


def set_up_dry_run(job: Job, asked: Range) -> Setup:
    job = with_keys_settled(job, None)
    input = Input.of(job)
    plan = compare([], input.plan([]), Receipts()).plan
    present = [shard for shard in plan if not shard.absent]
    if len(present) < len(plan):
        log.warning("the input lacks the shards %s", number_ranges(shard.number for shard in plan if shard.absent))
    usable = [s for s in present if not input.base or input.base.has_samples(s.number)] or present
    selected = usable[:1] if asked == Range() else select(plan, asked, job.source, Receipts())
    input.check(selected)
    encoders = examine_encoders(job, None)
    ledger, manifest = Ledger(NullStore(job.sink.path)), describe(job, encoders, input.base)
    return Setup(job, encoders, ledger, manifest, present, selected, Receipts(), input)


def _read_state(ledger: Ledger) -> tuple[Manifest | None, list[Shard], Receipts]:
    ledger.store.require_writable()
    if not ledger.store.remote and ledger.store.stat(""):
        raise UsageError(f"{ledger.store.root} is a file, and an output is a folder. Use another --output.")
    if stored := read_manifest(ledger):
        finish_commits(ledger)
    planned, receipts = read_plan(ledger, stored), ledger.receipts()
    # Another run may have made the output between those reads.
    if stored is None and receipts.by_number and (stored := read_manifest(ledger)) is None:
        raise UsageError(
            f"{ledger.url('manifest')} is gone, and with it the recipe. Restore it, or use another --output."
        )
    return stored, planned, receipts


@contextlib.contextmanager
def _naming_the_prepared_input(job: Job, prepared: Manifest | None) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if not prepared or prepared["input"]["path"] == input_table(job)["path"]:
            raise
        raise UsageError(
            f"{error}\nThis output was prepared for {prepared['input']['path']}, and has no finished shard. "
            f"If you do mean another input, delete {job.sink.store.url(STATE_FOLDER)}."
        ) from None


def _start_over(ledger: Ledger, ours: Manifest, receipts: Receipts, begun: Mapping[int, Collection[str]]) -> None:
    log.info("no sample was written with the earlier settings, so these replace them")
    for number in ledger.owners() | receipts.by_number.keys() | begun.keys():
        now = basis_of(ledger, number, receipts.by_number.pop(number, []))
        now.change(files=(), remove=now.owned().union(begun.get(number, ())))
    ledger.store.delete(EMPTY_PROMPT)
    ledger.write("manifest", ours)


def _write_extra_files(job: Job, plan: list[Shard]) -> None:
    for name, text in job.sink.extra_files(plan).items():
        before = job.sink.store.read(name)
        if before is None or (before != text.encode() and job.sink.is_unedited(before)):
            job.sink.store.write(name, text.encode())


def _plans_alike(stored: Manifest, job: Job, input: Input) -> bool:
    return stored["input"] == input_table(job) and has_base(stored, input.base)


def _nothing_came_of_it(ledger: Ledger, receipts: Receipts) -> bool:
    """Whether runs have ended without one sample. A wrong setting in a first try must not spoil the output."""
    if receipts.has_any_sample():
        return False
    return any(beat["state"] == "failed" for beat in read_heartbeats(ledger)) and not at_work(ledger)
