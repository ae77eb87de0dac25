"""The commands `prepare` and `run`."""

import argparse
import logging
from collections import Counter

from shardencode.audit.price import price_lines
from shardencode.audit.status import left_out_text, summary_lines
from shardencode.cli.arguments import job_of, range_of
from shardencode.cli.process import label_lines
from shardencode.cluster import running
from shardencode.cluster.roles import Role, alone, find_role
from shardencode.cluster.split import even_part
from shardencode.cluster.submit import rank_count, sbatch_options
from shardencode.errors import Error
from shardencode.job import Job
from shardencode.ledger.plan import Range
from shardencode.pipeline.outcome import Committed, Outcome
from shardencode.pipeline.progress import Display
from shardencode.pipeline.rank import run_rank
from shardencode.pipeline.work import Place, Work
from shardencode.planning.setup import Setup, set_up, set_up_dry_run
from shardencode.wording import amounts_text, count_text, printable, size_text, time_text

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
    print_summary(setup)
    return 0


def run(parsed: argparse.Namespace) -> int:
    job, asked = job_of(parsed), range_of(parsed)
    is_one_trial = parsed.skip_upload and not (parsed.rank or parsed.slurm)
    role = alone() if is_one_trial else find_role(asked, rank=parsed.rank, needs_slurm=parsed.slurm)
    if parsed.skip_upload:
        return dry_run(job, asked, role.place)
    range_of(parsed, (role.within_element or role).place.ranks)
    return as_rank(job, asked, role)


def as_rank(job: Job, asked: Range, role: Role, display: Display | None = None) -> int:
    if role.shares:
        label_lines(role.place.rank)
    running.run(job, asked, role, _summarise, display)
    return 0


def _summarise(work: Work, outcome: Outcome | None) -> None:
    root, before, place = work.setup.ledger.store.root, work.done_before, work.place
    who = f"Rank {place.rank}: " if place.ranks > 1 else ""
    if outcome:
        more = f"; {before:,} done before" if before else ""
        more += f"; {outcome.taken_over:,} taken over from other ranks" if outcome.taken_over else ""
        _print_outcome(outcome, f"{who}Encoded", f" to {root}{more}")
    else:
        print(f"{who}Nothing to encode: {count_text(before, 'shard')} already done in {root}")
    if place.ranks == 1:
        print_summary(work.setup)
    if not outcome and before and place.ranks == 1:
        log.info("that is by the receipts; `shardencode verify %s --repair` finds lost files", root)


def dry_run(job: Job, asked: Range, place: Place) -> int:
    options = sbatch_options(job)
    setup = set_up_dry_run(job, asked)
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
    if outcome.amounts:
        print(f"  {amounts_text(outcome.amounts)}")
    for name, count in outcome.copied.items():
        print(f"  {name}: {outcome.written - count:,} encoded, {count:,} copied from the old files")
    print_counts(outcome.skipped, outcome.filtered, outcome.notes)
    if outcome.example_skip:
        print(f"  for example {printable(': '.join(outcome.example_skip))}")


def print_summary(setup: Setup) -> None:
    for line in summary_lines(setup):
        print(line)


def print_counts(skipped: Counter[str], filtered: Counter[str], notes: Counter[str]) -> None:
    for word, counts in (("skipped", skipped), ("filtered", filtered), ("noted", notes)):
        for reason, count in counts.most_common():
            print(f"  {word} {count:,}: {printable(reason)}")
