"""An output together with those that it extends, read as one."""

import posixpath
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardencode.errors import Error, UsageError
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.records import Extended, ReceiptName
from shardencode.ledger.state import Receipts
from shardencode.options import build
from shardencode.output.completeness import Completeness
from shardencode.output.reader import ChainReader, Part
from shardencode.output.single import NoOutput, Output
from shardencode.shard import Shard, digest
from shardencode.sinks.base import Row
from shardencode.storage import Location
from shardencode.wording import suggest

UNFINISHED = "0"  # In place of the stamp of an extended shard that is not done.


@dataclass(frozen=True)
class Finished:
    """A shard that is done in every output of a chain."""

    shards: tuple[Shard, ...]  # As each output plans it, oldest first. They lack `part`, which may be large.
    receipts: tuple[ReceiptName, ...]  # Each output's.

    @property
    def shard(self) -> Shard:
        return self.shards[-1]

    @property
    def count(self) -> int:
        """Of the samples that have all fields."""
        return self.receipts[-1].written


class Chain:
    """A plain output is a chain of one. Receipts are listed once, when they are first needed."""

    def __init__(self, location: Location) -> None:
        self.newest = Output(location)
        self.root = self.newest.root
        extended = self.newest.manifest.get("extends")
        self.base = _find(extended, location) if extended else None
        self.outputs: list[Output] = [*(self.base.outputs if self.base else ()), self.newest]
        self.fields = {field.name: output for output in self.outputs for field in output.fields}  # The newer wins.
        self.definitions = {field.name: field for output in self.outputs for field in output.fields}  # Likewise.
        self.encoded = next(output for output in reversed(self.outputs) if output.fields)  # It is no selection.

    def merged(self, key: str) -> dict[str, Any]:
        """The manifests' `recipe` or `encoders`, where the newer name wins."""
        manifests: list[Any] = [output.manifest for output in self.outputs]
        return {name: value for manifest in manifests for name, value in manifest[key].items()}

    @cached_property
    def receipts(self) -> Receipts:
        return self.newest.ledger.receipts()

    @cached_property
    def plan(self) -> list[Shard]:
        return self.base.restamped(self.newest.plan) if self.base else self.newest.plan

    @cached_property
    def completeness(self) -> Completeness:
        allow_missing = bool(self.newest.manifest["input"].get("allow_missing"))
        return Completeness(self.root, self.plan, self.receipts, allow_missing=allow_missing)

    @cached_property
    def done(self) -> dict[int, Finished]:
        """By number, in the plan's order, with the empty ones."""
        done, nothing = {}, Finished((), ())
        for shard in self.plan:
            if name := self.receipts.current(shard):
                below = self.base.done[shard.number] if self.base else nothing
                done[shard.number] = Finished((*below.shards, replace(shard, part=None)), (*below.receipts, name))
        return done

    def finished(self, split: str | None = None, allow_unfinished: bool = False) -> list[Finished]:
        """The shards that have samples."""
        splits = {shard.split for shard in self.plan}
        if split and split not in splits:
            raise UsageError(f"{self.root} has no split {split}. {suggest(split, splits)}")
        if not allow_unfinished:
            self.require_finished("Finish the job, or pass allow_unfinished=True.", split)
        return [each for each in self.done.values() if each.count and split in (None, each.shard.split)]

    def require_samples(self) -> None:
        if not any(finished.count for finished in self.done.values()):
            raise Error(f"{self.root} holds no sample. `shardencode status` says why.")

    def require_finished(self, way_out: str, split: str | None = None) -> None:
        if self.base:
            self.base.require_finished(way_out, split)
            if stale := self.base.outdated([s for s in self.plan if split in (None, s.split)], self.receipts):
                raise Error(
                    f"{self.root} is stale: the shards {number_ranges(stale)} of {self.base.root} were encoded again "
                    f"after it had extended them.\nRun the job of {self.root} again."
                )
        self.completeness.require(way_out, split)

    def has_samples(self, number: int) -> bool:
        return number in self.done and self.done[number].count > 0

    def stamp(self, number: int) -> str:
        """Names the shard as it was last encoded, for an output that extends it."""
        if number not in self.done:
            return UNFINISHED
        return digest([self.done[number].receipts[-1].path, self._generations.get(number, 0)])

    def outdated(self, shards: list[Shard], receipts: Receipts) -> list[int]:
        """Those shards of an extension that were made from what this chain no longer holds."""
        names = (name for shard in shards for name in receipts.of(shard))
        return [name.number for name in names if name.fingerprint.base != self.stamp(name.number)]

    def restamped(self, plan: list[Shard]) -> list[Shard]:
        """The plan of an extension, as it stands beside this chain now."""
        own = {shard.number: shard for shard in plan}
        shards = [shard for shard in self.plan if shard.number not in self.completeness.excused]
        for at, extended in enumerate(shards):
            shard, stamp = own.get(extended.number) or replace(extended, absent=False), self.stamp(extended.number)
            shards[at] = shard if shard.fingerprint.base == stamp else shard.stamped(base=stamp)
        return shards

    def parts(self, finished: Finished) -> list[Part]:
        """One for each output, oldest first."""
        parts: list[Part] = []
        rows: Sequence[int] = range(finished.count)
        for output, shard, name in reversed(list(zip(self.outputs, finished.shards, finished.receipts, strict=True))):
            parts.insert(0, Part(output, shard, receipt := output.receipt(name), rows))
            if "extends" in output.manifest and receipt["read"] > receipt["written"]:
                rows = np.delete(np.arange(receipt["read"]), output.lacking(receipt))[list(rows)].tolist()
        return parts

    def samples(self, finished: Finished, fields: Collection[str] | None = None) -> Iterator[tuple[str, Row]]:
        """In order. An output that holds none of the `fields` is not read."""
        if not finished.count:
            return iter(())
        return self.reader(finished, list(self.fields if fields is None else fields)).rows(range(finished.count))

    def reader(self, finished: Finished, fields: Collection[str], *, ahead: bool = True) -> ChainReader:
        return ChainReader(self.parts(finished), {name: self.fields[name] for name in fields}, ahead=ahead)

    @cached_property
    def _generations(self) -> dict[int, int]:
        return self.newest.ledger.generations()


def beside(location: Location, path: str) -> Location:
    """Another place, reached with the same keys."""
    return build(Location, location.access() | {"path": path}, location.where)


def link_to(base: Chain, root: str) -> Extended:
    (scheme, _, here), (base_scheme, _, there) = root.rpartition("://"), base.root.rpartition("://")
    relative = posixpath.relpath(f"/{there}", f"/{here}") if scheme == base_scheme else ""
    return Extended(created=base.newest.manifest["created"], path=base.root, relative=relative)


def _find(extended: Extended, location: Location) -> Chain:
    scheme, mark, here = location.store.root.rpartition("://")
    moved_along = [scheme + mark + posixpath.normpath(f"{here}/{extended['relative']}")] if extended["relative"] else []
    for path in dict.fromkeys([*moved_along, extended["path"]]):
        try:
            if Output(place := beside(location, path)).manifest["created"] == extended["created"]:
                return Chain(place)
        except NoOutput:
            continue
    raise UsageError(
        f"{location.store.root} extends the output that was at {extended['path']}, which has been moved or replaced.\n"
        "Run the job with output.extends set to where it is now or, if it was made anew, with another --output."
    )
