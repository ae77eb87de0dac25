"""Everything that is checked and settled before a model is loaded."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from shardencode.encoders.contract import Facts
from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.commit import basis_of
from shardencode.ledger.plan import Range, number_ranges, read_plan, under_filters, write_plan
from shardencode.ledger.records import Manifest
from shardencode.ledger.state import Ledger, Receipts
from shardencode.output import Output
from shardencode.planning.changes import Comparison, compare
from shardencode.planning.decisions import without_idle_decisions
from shardencode.planning.examining import examine_encoders
from shardencode.planning.input import Input
from shardencode.planning.older.values import (
    carried_over,
    naming_the_release,
    refuse_other_precision,
    refuse_other_samples,
)
from shardencode.planning.open_keys import with_keys_settled
from shardencode.planning.overwriting import check_names, refuse_foreign_files
from shardencode.planning.policy import settle_changes
from shardencode.planning.prior import Prior, read_prior
from shardencode.planning.recipe import check_base, check_recipe, describe, input_table, updated
from shardencode.planning.refiltering import compare_as_encoded, refuse_erasing, refuse_unreachable
from shardencode.planning.retrying import with_retries
from shardencode.planning.selection import select
from shardencode.shard import Shard
from shardencode.storage.base import STATE_FOLDER
from shardencode.storage.null import NullStore

log = logging.getLogger(__name__)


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


def set_up(job: Job, asked: Range, *, adopting: bool = False, may_grow: bool = True, is_rank: bool = False) -> Setup:
    """Cheap checks come first, and nothing new is stored until all have passed. `is_rank`: it is encoded here."""
    prior = read_prior(job, may_start_over=may_grow)
    job = with_keys_settled(job, prior.manifest)
    input, ledger, receipts = Input.of(job), prior.ledger, prior.receipts
    prior = prior.fitted_to(job, input.base)

    comparison, plan, selected = _list_input(job, input, prior, asked, adopting=adopting)
    pending = [shard for shard in selected if not receipts.current(shard)]
    _check_plan(job, prior, plan, [] if adopting else pending, may_grow=may_grow)
    input.check(pending)
    is_exclusive = bool(pending) and ledger.is_exclusive()  # This tries write access too.

    encoders = examine_encoders(job, prior.manifest)
    ours = describe(job, encoders, input.base)
    if prior.manifest and "filters" in prior.manifest:
        ours["filters"] = prior.manifest["filters"]
    stored = _checked_manifest(job, encoders, ours, input, comparison, prior, is_rank=is_rank)
    _read_changed_input(job, input, prior, comparison, asked)
    stored = prior.binding(stored, ours)
    check_base(stored, job, input.base)
    check_recipe(stored, job, encoders)

    numbers = [shard.number for shard in selected]
    selected = under_filters([comparison.now[number] for number in numbers], stored)
    comparison.now |= {each.number: each for each in with_retries(selected, job, encoders, input, ledger, receipts)}
    plan = under_filters(comparison.plan, stored)
    setup = Setup(job, encoders, ledger, updated(stored, ours), plan, [], receipts, input).with_shards(numbers)
    if setup.pending != pending:
        input.check(setup.pending)
        is_exclusive = is_exclusive or ledger.is_exclusive()
    if stale := [shard.number for shard in setup.pending if receipts.of(shard)]:
        log.info("these shards are stale, and are encoded again: %s", number_ranges(stale))
    if prior.is_older:
        refuse_other_samples(job, encoders, input, comparison, receipts)
    _store(setup, prior, stored)
    return replace(setup, is_exclusive=is_exclusive)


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


def _list_input(
    job: Job, input: Input, prior: Prior, asked: Range, *, adopting: bool
) -> tuple[Comparison, list[Shard], list[Shard]]:
    """With the plan and the shards that are asked for, as far as listings tell."""
    stored, receipts = prior.manifest, prior.receipts
    with _naming_the_prepared_input(job, stored if prior.plan and not receipts.by_number else None):
        with naming_the_release(stored):
            listing = input.plan(prior.plan, prior.ledger.store.root, adopting=adopting)
            comparison = compare_as_encoded(prior.plan, listing, receipts, stored)
        if prior.changes_filters:
            refuse_unreachable(job, comparison)
        plan = under_filters(comparison.plan, stored)
        return comparison, plan, select(plan, asked, job.source, receipts)


def _check_plan(job: Job, prior: Prior, plan: list[Shard], to_write: list[Shard], *, may_grow: bool) -> None:
    if not may_grow and (prior.manifest is None or len(plan) > len(prior.plan)):
        raise UsageError(
            f"{job.sink.store.root} has no plan for all of the input, and ranks that each made one could leave gaps.\n"
            "Run `shardencode prepare` with the same job first."
        )
    check_names(job, plan)
    if to_write:
        fresh = [shard for shard in to_write if not prior.receipts.of(shard) and shard.number not in prior.begun]
        refuse_foreign_files(job, prior.ledger, fresh, is_new=not prior.manifest)


def _checked_manifest(
    job: Job,
    encoders: Mapping[str, Facts],
    ours: Manifest,
    input: Input,
    comparison: Comparison,
    prior: Prior,
    *,
    is_rank: bool,
) -> Manifest | None:
    """The stored one, in today's format. This comes before the input is read, which may take hours."""
    if (stored := prior.manifest) is None:
        return None
    if prior.is_older:
        stored = carried_over(job, encoders, ours, input, comparison, prior.receipts)
        refuse_other_precision(job, encoders, stored, is_rank=is_rank)
    if not prior.receipts.has_any_sample():
        return without_idle_decisions(prior.ledger, stored, ours)
    check_recipe(stored, job, encoders)
    return stored


def _read_changed_input(job: Job, input: Input, prior: Prior, comparison: Comparison, asked: Range) -> None:
    """Settle what a listing cannot, and refuse what would replace or erase the output."""
    if prior.plan and prior.receipts.by_number:
        with naming_the_release(prior.manifest):
            settle_changes(comparison, asked, input, Output(job.sink), prior.receipts)
    if prior.changes_filters or input.base:
        plan = under_filters(comparison.plan, prior.manifest)
        refuse_erasing(job, input, plan, prior.receipts, changes_filters=prior.changes_filters)


def _store(setup: Setup, prior: Prior, stored: Manifest) -> None:
    """Only what has changed."""
    ledger = setup.ledger
    for number, files in prior.begun.items() if prior.is_older else ():
        basis_of(ledger, number).change(files=files)
    if setup.plan != prior.plan:
        write_plan(ledger, setup.plan)
    if setup.manifest != stored or prior.is_older or prior.changes_filters:
        ledger.write("manifest", setup.manifest)
    _write_extra_files(setup.job, setup.plan)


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


def _write_extra_files(job: Job, plan: list[Shard]) -> None:
    for name, text in job.sink.extra_files(plan).items():
        before = job.sink.store.read(name)
        if before is None or (before != text.encode() and job.sink.is_unedited(before)):
            job.sink.store.write(name, text.encode())
