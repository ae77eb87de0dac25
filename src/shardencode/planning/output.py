"""An existing output, opened from its manifest alone."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from shardencode.errors import Error, UsageError
from shardencode.job.building import build_sink, build_source
from shardencode.job.file import JobFile
from shardencode.ledger.plan import read_plan
from shardencode.ledger.records import Receipt, ReceiptName
from shardencode.ledger.state import Ledger
from shardencode.shard import Shard
from shardencode.sinks.base import Row, Schema, Stored
from shardencode.sinks.fields import Field
from shardencode.sources.base import Source
from shardencode.storage import Location


class NoOutput(UsageError):
    """The location has no manifest."""


class Output:
    """Its manifest, its plan, and the samples of its finished shards."""

    def __init__(self, location: Location) -> None:
        self.ledger = Ledger(location.store)
        self.root = location.store.root
        manifest = self.ledger.manifest()
        if manifest is None:
            raise NoOutput(f"{self.root} is not an output of shardencode. Check the location, or run the job first.")
        self.manifest = manifest
        self.fields = [Field(**field) for field in manifest["fields"]]
        sink = build_sink(JobFile(manifest["job"], {"output": manifest["output"] | location.access()}))
        self.sink = sink.bound_to(Schema(self.fields, manifest["unique_keys"]))

    @cached_property
    def plan(self) -> list[Shard]:
        return read_plan(self.ledger)

    def source(self, changes: dict[str, Any]) -> Source:
        """The input of the latest run."""
        return build_source(JobFile(self.manifest["job"], {"input": self.manifest["input"] | changes}))

    def receipt(self, name: ReceiptName) -> Receipt:
        receipt = self.ledger.read(name.path, Receipt)
        if receipt is None:
            raise Error(f"shard {name.number} of {self.root} is being encoded again. Wait for the run, and try again.")
        return receipt

    def samples(self, shard: Shard, receipt: Receipt) -> Iterator[tuple[str, Row]]:
        """Exactly the samples that the receipt counts, or an error."""
        count = 0
        for sample in self.sink.read(stored(shard, receipt)):
            count += 1
            if len(sample[1]) < len(self.fields):
                raise Error(f"{sample[0]} in shard {shard.name} of {self.root} lacks a field. {_REPAIR}")
            yield sample
        if count != receipt["written"]:
            raise Error(
                f"shard {shard.name} of {self.root} has {count:,} of its {receipt['written']:,} samples. {_REPAIR}"
            )


_REPAIR = "Run `shardencode verify --deep --repair`, then the job."


def stored(shard: Shard, receipt: Receipt) -> Stored:
    sizes = {file["name"]: file["size"] for file in receipt["files"]}
    return Stored(shard, sizes, receipt["fields"], receipt.get("other_kinds", {}), receipt["written"])
