"""The commands `prepare` and `run`."""

import argparse
import logging
import os
from collections import Counter
from dataclasses import replace

from shardencode.audit.price import price_lines
from shardencode.audit.status import left_out_text
from shardencode.cli.arguments import job_of, range_of
from shardencode.cli.process import label_lines
from shardencode.cluster import CONCLUDE_VARIABLE, claims
from shardencode.cluster.attempt import take_part
from shardencode.cluster.conclusion import all_bad, conclude_step, refuse_all_bad
from shardencode.cluster.ranks import given_place, new_attempt, slurm_gave_a_gpu, slurm_place
from shardencode.cluster.sharing import work_of
from shardencode.cluster.split import even_part
from shardencode.cluster.submit import rank_count, sbatch_options
from shardencode.errors import Error
from shardencode.job import Job
from shardencode.ledger.plan import Range
from shardencode.ledger.state import Ledger
from shardencode.pipeline.outcome import Committed, Outcome
from shardencode.pipeline.progress import Display
from shardencode.pipeline.rank import run_rank
from shardencode.pipeline.work import Place, Work
from shardencode.planning.setup import set_up, set_up_dry_run
from shardencode.wording import count_text, printable, size_text, time_text

log = logging.getLogger(__name__)


def prepare(parsed: argparse.Namespace) -> int:
    job = job_of(parsed)
    sbatch_options(job)
    setup = set_up(job, Range())
    for key, pin in setup.manifest["models"].items():
        print(f"{key}: {pin['name']}" + (f" at {pin['revision'][:12]}" if pin["revision"] else ""))
    print(
        f"Ready: {len(setup.pending):,} of {count_text(len(setup.selected), 'shard')} "
        f"to encode into {job.sink.store.root}"
    )
    return 0


def run(parsed: argparse.Namespace) -> int:
    job, asked = job_of(parsed), range_of(parsed)
    if parsed.rank:
        place: Place | None = given_place(parsed.rank)
    else:
        place = slurm_place(asked, required=parsed.slurm) if parsed.slurm or not parsed.skip_upload else None
    if parsed.skip_upload:
        return dry_run(job, asked, place)
    if place is None:
        return run_alone(job, asked)
    range_of(parsed, place.ranks)
    if not parsed.rank:
        return run_task(job, asked, place)
    setup = set_up(job, asked, may_grow=False)
    return encode(work_of(replace(setup, selected=even_part(setup.selected, place.rank, place.ranks)), place))


def run_alone(job: Job, asked: Range) -> int:
    claims.refuse_overlap(Ledger(job.sink.store), asked, only_running=True)
    return encode(work_of(set_up(job, asked), alone()))


def run_task(job: Job, asked: Range, place: Place) -> int:
    if CONCLUDE_VARIABLE in os.environ:
        if place.rank == 0:
            conclude_step(Ledger(job.sink.store), place.attempt)
            print(f"All shards of this job are done in {job.sink.store.root}")
        return 0
    label_lines(place.rank)
    work = take_part(job, asked, place)
    if work is None:
        log.info("no shard is left for this rank")
        return 0
    return encode(work)


def alone() -> Place:
    return Place(new_attempt(), was_given_gpu=slurm_gave_a_gpu())


def encode(work: Work, display: Display | None = None) -> int:
    setup, place, pending = work.setup, work.place, work.shards
    root, who = setup.ledger.store.root, f"Rank {place.rank}: " if place.ranks > 1 else ""
    before = work.done_before
    if pending:
        outcome = run_rank(work, display)
        more = f"; {before:,} done before" if before else ""
        more += f"; {outcome.taken_over:,} taken over from other ranks" if outcome.taken_over else ""
        _print_outcome(outcome, f"{who}Encoded", f" to {root}{more}")
    else:
        outcome = Outcome()
        print(f"{who}Nothing to encode: {count_text(before, 'shard')} already done in {root}")
        if before and place.ranks == 1:
            log.info("that is by the receipts; `shardencode verify %s --repair` finds lost files", root)
    if outcome.failed:
        raise Error(f"{count_text(len(outcome.failed), 'shard')} failed. Correct the causes above, and run again.")
    if not (outcome.written or outcome.filtered) and (outcome.skipped or not pending):
        refuse_all_bad(setup.ledger)
        if outcome.skipped and place.ranks == 1 and not before:
            raise all_bad(setup.ledger)
    return 0


def dry_run(job: Job, asked: Range, place: Place | None = None) -> int:
    options = sbatch_options(job)
    setup = set_up_dry_run(job, asked)
    place = place or alone()
    shards = even_part(setup.selected, place.rank, place.ranks)
    if not shards:
        return 0
    runs: list[Committed] = []
    outcome = run_rank(Work(setup, shards, place), on_done=runs.append)
    _print_outcome(outcome, "Dry run of", ", and nothing stored")
    if not outcome.written:
        raise Error(
            "no sample was encoded, so there is no price. Try another --start-shard, or correct what is said above."
        )
    print("\n".join(price_lines(setup, outcome, runs, options["nodes"], rank_count(options))))
    return 1 if outcome.failed else 0


def _print_outcome(outcome: Outcome, start: str, end: str) -> None:
    print(
        f"{start} {count_text(outcome.done, 'shard')} in {time_text(outcome.seconds)}: "
        f"{count_text(outcome.written, 'sample')} written, "
        f"{left_out_text(outcome.skipped.total(), outcome.filtered.total())}, {size_text(outcome.stored_bytes)}{end}"
    )
    print_counts(outcome.skipped, outcome.filtered, outcome.notes)
    if outcome.example_skip:
        print(f"  for example {printable(': '.join(outcome.example_skip))}")


def print_counts(skipped: Counter[str], filtered: Counter[str], notes: Counter[str]) -> None:
    for word, counts in (("skipped", skipped), ("filtered", filtered), ("noted", notes)):
        for reason, count in counts.most_common():
            print(f"  {word} {count:,}: {printable(reason)}")
