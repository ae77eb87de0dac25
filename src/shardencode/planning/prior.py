"""What an output holds when a run comes to it."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.commit import basis_of
from shardencode.ledger.heartbeats import at_work, read_heartbeats
from shardencode.ledger.marks import finish_commits
from shardencode.ledger.plan import filters_stamp, read_plan
from shardencode.ledger.records import Manifest
from shardencode.ledger.state import EMPTY_PROMPT, FORMAT, Ledger, Receipts
from shardencode.output import Chain
from shardencode.output.migration import begun_files, read_manifest
from shardencode.planning.captions import with_caption_of
from shardencode.planning.recipe import check_base, check_recipe, has_base, input_table
from shardencode.planning.refiltering import refuse_forgotten_filters, with_filters_of
from shardencode.shard import Shard

log = logging.getLogger(__name__)

_SETTINGS = ("recipe", "input", "extends", "version")


@dataclass(frozen=True)
class Prior:
    """Its state. A new output has none."""

    ledger: Ledger  # The output's.
    manifest: Manifest | None  # With the job's filters and caption, which may change.
    plan: list[Shard]  # The stored one.
    receipts: Receipts  # As they are listed now.
    begun: Mapping[int, Collection[str]]  # See `begun_files`.
    changes_filters: bool = False  # The job has others than the output.
    may_start_over: bool = False  # Nothing came of the earlier runs, so other settings replace theirs.
    is_older: bool = False  # It is to go on from an older format.

    def fitted_to(self, job: Job, base: Chain | None) -> "Prior":
        """Refuse what shows without the models' files. One that starts over with another input loses its plan."""
        if self.manifest and self.may_start_over:
            plans_alike = self.manifest["input"] == input_table(job) and has_base(self.manifest, base)
            return self if plans_alike else replace(self, plan=[])
        if self.manifest:
            check_base(self.manifest, job, base)
            if not self.is_older:
                check_recipe(self.manifest, job, None)
        return self

    def binding(self, stored: Manifest | None, ours: Manifest) -> Manifest:
        """The manifest that the run must fit. Ours is written if the output is new, or starts over."""
        ledger = self.ledger
        if stored is None:  # A look comes first, because some stores ignore the condition.
            return ledger.manifest() or (ours if ledger.write_new("manifest", ours) else ledger.manifest() or ours)
        if not self.may_start_over or all(ours.get(key) == stored.get(key) for key in _SETTINGS):
            return stored
        log.info("no sample was written with the earlier settings, so these replace them")
        for number in ledger.owners() | self.receipts.by_number.keys() | self.begun.keys():
            now = basis_of(ledger, number, self.receipts.by_number.pop(number, []))
            now.change(files=(), remove=now.owned().union(self.begun.get(number, ())))
        ledger.store.delete(EMPTY_PROMPT)
        ledger.write("manifest", ours)
        return ours


def read_prior(job: Job, *, may_start_over: bool) -> Prior:
    ledger = Ledger(job.sink.store)
    ledger.store.require_writable()
    if not ledger.store.remote and ledger.store.stat(""):
        raise UsageError(f"{ledger.store.root} is a file, and an output is a folder. Use another --output.")
    if found := read_manifest(ledger):
        finish_commits(ledger)
    plan, receipts = read_plan(ledger, found), ledger.receipts()
    # Another run may have made the output between those reads.
    if found is None and receipts.by_number and (found := read_manifest(ledger)) is None:
        raise UsageError(
            f"{ledger.url('manifest')} is gone, and with it the recipe. Restore it, or use another --output."
        )
    if found is None:
        return Prior(ledger, None, plan, receipts, {})
    manifest, may_start_over = with_filters_of(job, found), may_start_over and _nothing_came_of_it(ledger, receipts)
    if not may_start_over:
        refuse_forgotten_filters(job, found)
        manifest = with_caption_of(job, manifest, ledger, receipts)
    return Prior(
        ledger,
        manifest,
        plan,
        receipts,
        begun_files(ledger, found, receipts),
        changes_filters=filters_stamp(manifest) != filters_stamp(found),
        may_start_over=may_start_over,
        is_older=found["format"] < FORMAT and not may_start_over,
    )


def _nothing_came_of_it(ledger: Ledger, receipts: Receipts) -> bool:
    """Whether runs have ended without one sample. A wrong setting in a first try must not spoil the output."""
    if receipts.has_any_sample():
        return False
    return any(beat["state"] == "failed" for beat in read_heartbeats(ledger)) and not at_work(ledger)
