"""Refusals that keep a run from writing over its input, or over files that are not its own."""

import os
from collections import Counter

from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.draft import not_ours
from shardencode.ledger.state import Ledger
from shardencode.shard import Shard
from shardencode.sinks.members import file_name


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


def refuse_foreign_files(job: Job, ledger: Ledger, shards: list[Shard], *, is_new: bool) -> None:
    """Another run may be writing. It writes its state before its files, so the state is read after them."""
    store = ledger.store
    names = {name: shard.number for shard in shards for name in job.sink.names_of(shard)}
    if len(names) > 16:
        existing = {entry.name for entry in store.list(recursive=any("/" in name for name in names))}
        foreign = [name for name in names if name in existing]
    else:
        foreign = [name for name in names if store.stat(name)]
    if foreign:
        owners = ledger.owners()
        foreign = [name for name in foreign if names[name] not in owners]
    if is_new:
        in_folders = [entry.name for folder in job.sink.folders() for entry in store.list(folder)]
        foreign += in_folders if in_folders and not ledger.manifest() else []
    if foreign:
        raise not_ours(list(map(store.url, foreign)))
