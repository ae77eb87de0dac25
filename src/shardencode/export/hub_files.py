"""The files that an export gives the Hub: an output's own or, for a chain, one for each shard with all its fields."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardencode.options import build
from shardencode.output import Chain, Finished, Output, stored
from shardencode.sinks.base import Schema, Sink
from shardencode.sinks.checked import check_whole, checked_blocks
from shardencode.sinks.parquet import ParquetSink
from shardencode.sinks.tars import TarSink
from shardencode.storage import PendingFile, Store, StoredFile, in_parallel


class HubFile(NamedTuple):
    """One file."""

    sha256: str | None  # If it is known before the file is made.
    make: Callable[[Path], str]  # It may use that new folder, and gives the path of the checked file.


def uploads_of(chain: Chain) -> dict[str, HubFile]:
    """By their paths in the repository."""
    by_split: dict[str, list[tuple[str, HubFile]]] = defaultdict(list)
    output, sink, done = chain.newest, chain.newest.sink, chain.finished(allow_unfinished=True)
    if chain.base:
        is_parquet = all(isinstance(holder.sink, ParquetSink) for holder in chain.fields.values())
        types: dict[str, Any] = {}
        for holder in dict.fromkeys(chain.fields.values()) if done else ():
            types |= holder.sink.column_types({}, done[0].shard)
        for finished in done:
            upload = HubFile(None, partial(_joined, chain, finished, ParquetSink if is_parquet else TarSink, types))
            by_split[finished.shard.split].append(("joined.parquet" if is_parquet else "joined.tar", upload))
    else:
        for finished, receipt in zip(done, in_parallel(output.receipt, (f.receipts[0] for f in done)), strict=True):
            for name, file in stored(finished.shard, receipt).files.items():
                upload = HubFile(file["sha256"], partial(_local, sink.store, file))
                by_split[_short_name(output, name) + finished.shard.split].append((name, upload))
        if not isinstance(sink, ParquetSink | TarSink):  # Their splits stay in files of their own.
            return {f"data/{name}": upload for files in by_split.values() for name, upload in files}
    named: dict[str, list[tuple[str, HubFile]]] = defaultdict(list)
    for split, files in by_split.items():
        named[re.sub(r"\W", "_", split)] += files
    return {
        f"data/{split}-{at:05d}-of-{len(files):05d}{os.path.splitext(name)[1]}": upload
        for split, files in named.items()
        for at, (name, upload) in enumerate(files)
    }


def _short_name(output: Output, file_name: str) -> str:
    """Where each encoder has files of its own, their splits are told apart by it."""
    sink, encoder = output.sink, file_name.partition("/")[0]
    if not (isinstance(sink, ParquetSink) and encoder in sink.groups):
        return ""
    return f"{(sink.short_names or {}).get(output.manifest['encoders'].get(encoder, {}).get('model'), encoder)}_"


def _local(store: Store, file: StoredFile, folder: Path) -> str:
    if not store.remote:
        check_whole(store, file)
        return store.url(file["name"])
    with (folder / "copy").open("wb") as copy:
        copy.writelines(checked_blocks(store, file))
    return copy.name


class _OneDataFile:
    """Takes a writer's one data file, and not its index."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def create(self, name: str, head: int = 0) -> PendingFile:
        self.file = self._store.create("joined", head=head)
        return self.file

    def put(self, name: str, content: Callable[[], bytes]) -> None:
        raise NotImplementedError

    def put_index(self, number: int, content: Callable[[], bytes]) -> None:
        pass


def _joined(chain: Chain, finished: Finished, kind: type[Sink], column_types: dict[str, Any], folder: Path) -> str:
    """With only the samples that the chain keeps."""
    fields = chain.definitions
    renamed = [replace(field, name=name.replace("/", ".")) for name, field in fields.items()]
    keys = {"key_column": "__key__"} if kind is ParquetSink and "key" in fields else {}
    sink = build(kind, {"path": str(folder), **keys}, "output").bound_to(Schema(renamed, unique_keys=False))
    writer = sink.open(finished.shard, files := _OneDataFile(sink.store), column_types)
    for key, row in chain.samples(finished, fields):
        values = (str(value) if fields[name].value == "job.created" else value for name, value in row.items())
        writer.write([key], {field.name: [value] for field, value in zip(renamed, values, strict=True)})
    writer.close()
    files.file.commit()
    return sink.store.url("joined")
