"""What formats 1 and 2 can tell of their input, and of the causes of their skips."""

import contextlib
import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardencode.errors import BadSample
from shardencode.ledger.records import Receipt
from shardencode.media.fields import Decoding, FolderName, as_names
from shardencode.media.reads import ANYTHING, Read
from shardencode.options import RunOptions
from shardencode.output import Output
from shardencode.planning.checksums import checksum
from shardencode.sample import Record, Sample, passed_through
from shardencode.shard import Shard
from shardencode.sinks.fields import Field
from shardencode.sources.base import Records, Restart, Source
from shardencode.sources.join.tables import JoinedRecord

# These formats stored a cause only as text, which no later release writes.
_LIMIT = re.compile(r"(?:([\d,]+) (?:bytes|characters)\b[^/]*)?run\.(max_\w+)(?: = ([\d,]+))?")
MODULES = {"HEIC": "pillow_heif", "JPEG XL": "pillow_jxl"}


def reading_named(source: Source, recipe: Mapping[str, Any]) -> Source:
    """Their manifests do not list what was read, so it is anything, and the fields that the recipe names."""
    reads = [ANYTHING]
    for key, value in recipe.items():
        if key.startswith("output.fields."):
            references = [value] if isinstance(value, str) else [value["value"], *value.get("add", {}).values()]
            reads += (Read(None, (each.removeprefix("input."),)) for each in references if each.startswith("input."))
        elif re.fullmatch(r"encoders\.[^.]+\.(caption|image)|filters\..+\.field", key):
            kind = "image" if key.endswith(".image") else None
            reads += (Read(kind, (name,)) for name in as_names(value) if isinstance(name, str))
    return replace(source, reads=tuple(reads))


def has_samples_of(output: Output, shard: Shard, receipt: Receipt, records: Records, decoding: Decoding) -> bool:
    if stored := receipt["input"].get("checksum"):
        return stored == _format_2_checksum(records)
    shared, is_contradicted = stored_among(output, shard, receipt, records, decoding)
    return shared == receipt["written"] and not is_contradicted


def stored_among(
    output: Output, shard: Shard, receipt: Receipt, records: Records, decoding: Decoding
) -> tuple[int, bool]:
    """How many of the stored keys the records have, and whether a field that was stored as it came says otherwise.

    It must do so for most samples, since a release may read a few captions in another way.
    """
    fields = [field for field in output.fields if field.value.startswith("input.") and not field.dtype]
    rows = output.samples(shard, receipt, [field.name for field in fields])
    stored = {key: [_plain(row[field.name], field) for field in fields] for key, row in rows}
    shared, votes = set[str](), Counter[str]()
    for record in records:
        if isinstance(record, Record) and record.key in stored and record.key not in shared:
            shared.add(record.key)
            for field, value in zip(fields, stored[record.key], strict=True):
                with contextlib.suppress(BadSample):
                    now = passed_through(Sample(record, decoding), field.value, None, field.default)
                    votes[field.name] += 1 if _plain(now, field) == value else -1
    return len(shared), any(vote < 0 for vote in votes.values())


def obstacles_in(sample: str, reason: str) -> list[tuple[str, str, int]]:
    """As a receipt lists them now. A limit's value is one that was too low, or else its default."""
    if reason.partition(":")[0] == "crashed a worker":
        return [("crash", sample, 0)]
    if reason.partition(":")[0] == "undecodable image":
        return [("module", module, 0) for name, module in MODULES.items() if name in reason]
    if not (found := _LIMIT.search(reason)) or not hasattr(RunOptions, key := found[2]):
        return []
    needed, limit = (int(number.replace(",", "") or 0) for number in found.groups("")[::2])
    too_low = (needed - 1) >> (20 if key.endswith("_mb") else 0) if needed else limit or getattr(RunOptions, key)
    return [("limit", key, too_low)]


def _plain(value: Any, field: Field) -> int:
    """The same for a value as a source gives it, and as any sink gives it back."""
    if isinstance(value, str | bytes):
        value = value.strip()
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key not in field.add}
    return checksum(value if isinstance(value, str | bytes) else json.dumps(value, sort_keys=True, default=str))


def _format_2_checksum(records: Records) -> str:
    total = hashlib.sha1(usedforsecurity=False)
    for record in records:
        if isinstance(record, Restart):
            return _format_2_checksum(records)
        fields = (record.own or {}) if isinstance(record, JoinedRecord) else record.fields
        # Sources gave no label, and gave a file under one name.
        fields = {name: v for name, v in fields.items() if not isinstance(v, FolderName) and not name.endswith(" file")}
        _feed(one := hashlib.sha1(usedforsecurity=False), [record.key.encode("utf-8", "backslashreplace"), fields])
        total.update(one.digest())
    return total.hexdigest()


def _feed(total: "hashlib._Hash", value: Any) -> None:
    if isinstance(value, dict | list):
        total.update(b"[%d" % len(value))
        for item in (part for pair in value.items() for part in pair) if isinstance(value, dict) else value:
            _feed(total, item)
        return
    if not isinstance(value, bytes):
        value = value.tobytes() if hasattr(value, "tobytes") else ascii(value).encode()
    total.update(b" %d:" % len(value))
    total.update(value)
