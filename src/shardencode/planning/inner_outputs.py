"""Outputs that lie inside an input's folder, and are no part of it."""

import logging

from shardencode.ledger.state import MANIFEST
from shardencode.options import build
from shardencode.output import NoOutput, Output
from shardencode.shard import Shard
from shardencode.sources.base import Source
from shardencode.storage import Entry, Location

log = logging.getLogger(__name__)


def without_outputs(source: Source, own_root: str, adopting: bool, entries: list[Entry]) -> list[Entry]:
    """Less what outputs in the input's subfolders have written. Other files in those folders are still input."""
    if adopting and own_root.startswith(f"{source.store.root}/"):
        entries = [entry for entry in entries if not source.store.url(entry.name).startswith(f"{own_root}/")]
    marker = f"/{MANIFEST}"
    for folder in [entry.name.removesuffix(marker) for entry in entries if entry.name.endswith(marker)]:
        try:
            output = Output(build(Location, source.access() | {"path": source.store.url(folder)}, "input"))
        except NoOutput:
            continue
        # A file in the way of the job's own output is for `refuse_foreign_files` to name.
        shards = output.plan if output.root == own_root else _with_files(output)
        names = {f"{folder}/{name}" for shard in shards for name in output.sink.names_of(shard)}
        folders = tuple(f"{folder}/{name}/" for name in output.sink.folders())
        rest = [entry for entry in entries if entry.name not in names and not entry.name.startswith(folders)]
        if len(rest) < len(entries):
            log.info("what shardencode wrote in %s is not taken for input", output.root)
        entries = rest
    return entries


def _with_files(output: Output) -> list[Shard]:
    ledger = output.ledger
    numbers = {*ledger.receipts().by_number, *ledger.owners(), *ledger.failed()}
    return [shard for shard in output.plan if shard.number in numbers]
