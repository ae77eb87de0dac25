"""An existing output, opened from its manifest alone."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pkgutil import resolve_name

from shardencode import sinks
from shardencode.errors import Error, UsageError
from shardencode.ledger.plan import read_plan
from shardencode.ledger.records import Receipt, ReceiptName, is_state
from shardencode.ledger.state import Ledger
from shardencode.options import build
from shardencode.output.migration import read_manifest
from shardencode.shard import Shard
from shardencode.sinks.base import Reader, Row, Schema, Sink, Stored
from shardencode.sinks.checked import damaged
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index, read_index
from shardencode.sinks.packing import Unpacking, packed_fields, packed_form
from shardencode.sinks.readers import KeyReader, Scanner
from shardencode.storage import Location


class NoOutput(UsageError):
    """The location has no manifest."""


class Output:
    """Its manifest, its plan, and the samples of its finished shards."""

    def __init__(self, location: Location) -> None:
        self.ledger = Ledger(location.store)
        self.root = location.store.root
        manifest = read_manifest(self.ledger)
        if manifest is None:
            raise NoOutput(f"{self.root} is not an output of shardencode. Check the location, or run the job first.")
        self.manifest = manifest
        self.fields = [Field(**field) for field in manifest["fields"]]
        keys = manifest["output"] | location.access()
        place = (sinks.TYPES | {"selection": "selection:SelectionSink"})[keys.pop("type")]
        sink: Sink = build(resolve_name(f"shardencode.sinks.{place}"), keys, "output")
        self.sink = sink.bound_to(Schema(self.fields, manifest["unique_keys"]))

    @cached_property
    def plan(self) -> list[Shard]:
        return read_plan(self.ledger, self.manifest)

    def receipt(self, name: ReceiptName) -> Receipt:
        receipt = self.ledger.read(name.path, Receipt)
        if receipt is None:
            raise Error(f"shard {name.number} of {self.root} is being encoded again. Wait for the run, and try again.")
        return receipt

    def samples(
        self, shard: Shard, receipt: Receipt, fields: Collection[str] | None = None, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[str, Row]]:
        """Exactly the samples that the receipt counts, or an error. With no `fields` at all, just their keys."""
        if receipt["written"]:
            reader = self.reader(shard, receipt, fields)
            yield from reader.rows(range(receipt["written"]) if rows is None else rows)
            reader.finish()

    def reader(
        self, shard: Shard, receipt: Receipt, fields: Collection[str] | None = None, *, ahead: bool = True
    ) -> Reader:
        """Without `ahead` it holds little memory, for a caller that has many shards open."""
        wanted = [field for field in self.fields if fields is None or field.name in fields]
        index, files = self.index(shard, receipt, [field.name for field in wanted]), stored(shard, receipt)
        if index and not wanted and self.sink.stores_keys():
            return KeyReader(index)
        reader = self.sink.reader(files, wanted, index) or Scanner(self.sink, files, wanted, ahead)
        return Unpacking(reader, packed) if (packed := packed_fields(receipt["fields"])) else reader

    def index(self, shard: Shard, receipt: Receipt, fields: Collection[str]) -> Index | None:
        return read_index(self.sink.store, stored(shard, receipt).index, fields)

    def left_out(self, receipt: Receipt) -> set[str]:
        """The keys that it skipped or filtered."""
        filtered = self.ledger.accounts(receipt["number"]).get("filtered", []) if "filtered" in receipt else []
        return {key for key, _ in (*receipt["skipped"], *filtered)}

    def lacking(self, receipt: Receipt) -> list[int]:
        """The rows of the extended shard that it left out. They decide which samples a reader gives."""
        file, store = receipt["accounts"], self.ledger.store
        if hashlib.sha256(data := store.read(file["name"]) or b"").hexdigest() != file["sha256"]:
            raise damaged(store, file["name"], "has a wrong checksum" if data else "is missing")
        return list(json.loads(data)["lacking"])

    def zeroed_fields(self) -> set[str]:
        """Those whose empty prompt is zeros, whatever the file holds: an older one has the encoding of no text."""
        outputs = {field.name: field.value.partition(".") for field in self.fields}
        return {
            name
            for name, (encoder, _, out) in outputs.items()
            if self.manifest["recipe"].get(f"encoders.{encoder}.empty_prompt") == "zeros"
            and out in ("states", "pooled", "projected")
        }


def stored(shard: Shard, receipt: Receipt) -> Stored:
    files = {file["name"]: file for file in receipt["files"] if not is_state(file["name"])}
    kinds = receipt.get("other_kinds", {})
    forms = {name: packed_form(form) for name, form in receipt["fields"].items()}
    return Stored(shard, files, receipt.get("index"), forms, kinds, receipt["written"])
