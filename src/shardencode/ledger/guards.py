"""Refusals that keep a run from overwriting files, replacing results, or storing samples twice."""

import logging
import os
import posixpath
import re
from collections import Counter

from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.commit import not_ours
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.state import Ledger, Receipts
from shardencode.shard import Shard
from shardencode.sinks.members import file_name
from shardencode.text import count_text

log = logging.getLogger(__name__)

_ONE_OF_MANY = re.compile(r"(.*)-\d+-of-(\d+)")


def check_names(job: Job, plan: list[Shard]) -> None:
    names = Counter(name for shard in plan for name in job.sink.names_of(shard))
    for name, count in names.most_common(1):
        if count > 1:
            raise UsageError(f"{count} shards would write {name}. Put {{shard}} into output.names.")
    roots = {
        store.root if store.remote else os.path.realpath(store.root) for store in (job.sink.store, job.source.store)
    }
    one_a_sample = [f"key.{file_name(field)}" for field in job.fields] if job.sink.folders() else []
    if len(roots) == 1 and job.source.would_read([*names, *one_a_sample]):
        raise UsageError(
            f"the output would be written among the input's files in {job.source.store.root}. Use another --output."
        )


def refuse_other_input(job: Job, planned: list[Shard], plan: list[Shard], receipts: Receipts) -> None:
    """An input may change here and there. If most of it has, and it has moved or shrunk, it is other data."""
    done = {shard.number: shard for shard in planned if receipts.current(shard)}
    present = [shard for shard in plan if shard.number in done and not shard.absent]
    absent = [shard for shard in plan if shard.number in done and shard.absent]
    changed = sum(not shard.looks_like(done[shard.number]) for shard in present)
    moved = [shard for shard in present if shard.has_moved_since(done[shard.number])]
    source, root = job.source, job.sink.store.root
    has_shrunk = changed > 0 and source.has_lost(absent)  # It can cost a request, and matters only with a change.
    if changed > len(present) / 2:
        differ = f"{changed:,} of the {len(present):,} finished shards that {source.path} has differ there"
        if moved and (changed > 1 or has_shrunk):
            raise UsageError(
                f"{root} was encoded from another input: {differ}, and a run would replace them.\n"
                "Correct --input, or use another --output."
            )
        if has_shrunk and not source.allow_missing:
            raise UsageError(
                f"{differ}, and others are gone. If it was repacked, samples would be stored twice in {root}.\n"
                "Use another --output or, if no sample changed its shard, --set input.allow_missing=true."
            )
    if has_shrunk:
        log.warning(
            "input files have changed, and others are gone. If they were repacked, samples will be stored twice"
        )
    if trusted := sum(bool(receipts.current(shard)) for shard in moved):
        log.warning(
            "the input has moved, and %s in %s matched it by size. If it is other data, use another --output",
            count_text(trusted, "finished shard"),
            root,
        )


def refuse_erasing(job: Job, planned: list[Shard], plan: list[Shard], receipts: Receipts) -> None:
    """A deleted image leaves the output too, and a disk that is not mounted looks like many of them."""
    stored = {shard.number for shard in planned if any(receipt.written for receipt in receipts.of(shard))}
    before, now = (sum(job.source.sample_count(s) for s in shards if s.number in stored) for shards in (planned, plan))
    if now < before / 2 and not job.source.allow_missing:
        raise UsageError(
            f"{job.source.path} lacks {before - now:,} of the {before:,} samples that this output was made from, "
            "so a run would erase them.\nRestore them or, if that is meant, --set input.allow_missing=true."
        )


def refuse_repeats(job: Job, planned: list[Shard], plan: list[Shard], receipts: Receipts) -> None:
    """A finished shard outlives its input, so that input under a new name would be stored a second time."""
    known = {shard.number for shard in planned}
    new = [shard for shard in plan if shard.number not in known and not shard.absent]
    gone = [shard for shard in plan if shard.absent and receipts.current(shard)] if new else []
    by_file = {(posixpath.basename(shard.name), shard.size): shard for shard in gone}
    by_series = {found[1]: (found[2], shard) for shard in gone if (found := _ONE_OF_MANY.match(shard.name))}
    for shard in new:
        old = by_file.get((posixpath.basename(shard.name), shard.size))
        if (found := _ONE_OF_MANY.match(shard.name)) and found[1] in by_series and by_series[found[1]][0] != found[2]:
            old = by_series[found[1]][1]
        if old:
            raise UsageError(
                f"{job.source.url(shard)} takes the place of {old.name}, which is finished in {job.sink.store.root}, "
                "so its samples would be stored twice.\n"
                "Give the earlier --input, or use another --output. If it is other data, give it another file name."
            )
    if vanished := [shard.number for shard in gone if job.source.covers(shard)]:
        log.warning(
            "the input has new files, and no longer those of the finished shards %s. "
            "If they were renamed, their samples will be stored twice",
            number_ranges(vanished),
        )


def refuse_foreign_files(job: Job, ledger: Ledger, shards: list[Shard], *, is_new: bool) -> None:
    """Another run may be writing. It writes its state before its files, so the state is read after them too."""
    store = ledger.store
    marked = ledger.numbers("started")
    names = {name: shard.number for shard in shards if shard.number not in marked for name in job.sink.names_of(shard)}
    if len(names) > 16:
        existing = {entry.name for entry in store.list(recursive=any("/" in name for name in names))}
        foreign = [name for name in names if name in existing]
    else:
        foreign = [name for name in names if store.stat(name)]
    if foreign:
        marked = ledger.numbers("started")
        foreign = [name for name in foreign if names[name] not in marked]
    if is_new:
        in_folders = [entry.name for folder in job.sink.folders() for entry in store.list(folder)]
        foreign += in_folders if in_folders and not ledger.read("manifest") else []
    if foreign:
        raise not_ours(list(map(store.url, foreign)))
