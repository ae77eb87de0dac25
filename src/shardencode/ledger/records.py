"""The records that an output stores as JSON. A key that a later release added is not required."""

import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, Required, TypedDict

from shardencode.shard import Fingerprint, Shard, digest
from shardencode.storage import Staged, StoredFile
from shardencode.storage.base import STATE_FOLDER


class Extended(TypedDict):
    """The output that this one adds fields to."""

    created: str  # Its manifest's.
    path: str  # Where it was in the latest run.
    relative: str  # The same from this output, for two that are moved together.


class Filters(TypedDict):
    """Hashes of the filters of an output that has changed them."""

    first: str  # Of those that it began with.
    now: str  # Of those in its recipe.


class Manifest(TypedDict):
    """An output's recipe, and what is needed to open the output without its job file."""

    format: int  # Of the state.
    created: str  # When, which also tells this output from any other.
    job: str  # The job file's name.
    version: str  # Of the release that began the output.
    recipe: dict[str, Any]  # The settings that change values, by dotted key.
    encoders: dict[str, Any]  # What each encoder records for the output's users.
    models: dict[str, Any]  # The revision and hash of each model, by the key that names it.
    fields: list[dict[str, Any]]  # What is stored for a sample.
    reads: NotRequired[list[Any]]  # What the job reads of a sample: a kind and the names of fields for each.
    unique_keys: bool  # No key is in two shards.
    index_prefix: str  # What an exported index puts before each key.
    input: dict[str, Any]  # The [input] of the latest run.
    output: dict[str, Any]  # Its [output], less the keys that say how to reach it.
    extends: NotRequired[Extended]  # From `output.extends`.
    filters: NotRequired[Filters]  # Only a receipt that was made under those of now is current.
    set_filters: NotRequired[list[str]]  # The filters that the latest run had from --set, and the next must not forget.


class Decision(TypedDict):
    """What the first rank found, for all others."""

    recipe: dict[str, Any]  # These keys of it.


class Plan(TypedDict):
    """The shards, as a table."""

    columns: list[str]  # Attributes of a Shard.
    shards: list[Any]  # A row for each.


class ReceiptInput(TypedDict):
    """What a shard was made from."""

    size: int  # In bytes.
    fingerprint: str  # Of its location, its names and sizes, and its ETags or mtimes.
    keys: NotRequired[str]  # A checksum of its samples' keys, in order.
    fields: NotRequired[dict[str, str]]  # For each field that the job reads, a checksum of its values.
    first: NotRequired[str]  # A checksum of its first sample, by which that is known in another file.
    glimpse: NotRequired[str]  # A checksum of a few ranges of its files, by which it is known after a move.
    checksum: NotRequired[str]  # Format 2 has this in place of those four: one checksum of all fields.
    joined: NotRequired[dict[str, str]]  # For each column of the joined table, a checksum of their values.


class Details(TypedDict, total=False):
    """What a receipt says about the work, for reports."""

    adopted: bool  # Another program wrote the files.
    other_kinds: dict[str, dict[str, str]]  # By field and key, where a value is not of its field's kind.
    field_bytes: dict[str, int]  # By field.
    q8_errors: dict[str, float]  # By field, the mean relative error of its first samples' vectors.
    started: float  # When the rank began to write.
    seconds: dict[str, float]  # By stage.
    encoder_seconds: dict[str, float]  # By encoder, on the device.
    waits: dict[str, float]  # The seconds for which stages held each other up.
    batches: int  # How many the samples were encoded in.
    buckets: dict[str, dict[str, int]]  # By encoder and `HEIGHTxWIDTH` or `FRAMESxHEIGHTxWIDTH`, the samples.
    amounts: dict[str, float]  # Sums over its samples, by the words for them, such as seconds of video.
    cropped: dict[str, float]  # By encoder, the sum of the shares of those images that were cropped away.
    copied: dict[str, int]  # By encoder, the samples whose values came from the shard's old files.
    kernels: dict[str, str]  # By encoder, the path that ran.
    spot_checks: dict[str, Any]  # By encoder, how far the fused path was from the plain one.
    rank: str  # ATTEMPT.RANK
    device: str  # The rank's.
    workers: int  # How many the rank had.
    precision: dict[str, str]  # By encoder.
    versions: dict[str, str]  # Of the packages that decide values.


class Receipt(Details):
    """A finished shard."""

    shard: str  # Its name.
    number: int  # Its number in the plan.
    input: ReceiptInput  # What it was made from.
    manifest: str  # The `created` of the manifest that it was made under.
    finished: float  # When.
    host: str  # Where.
    read: int  # Samples, which is `written` and those in `skipped` and `filtered`.
    written: int  # Samples in the files.
    skipped: list[Any]  # A key and a reason for each.
    obstacles: NotRequired[list[Any]]  # With skips, their causes outside the data: a kind, a name and a limit's value.
    filtered: NotRequired[dict[str, int]]  # By the filter's name. The keys are in the shard's `Accounts`.
    notes: dict[str, int]  # Counts of what was odd, and kept.
    files: list[StoredFile]  # Exactly the data files that are there.
    index: NotRequired[StoredFile]  # Where each sample's values are, and their checksums.
    accounts: NotRequired[StoredFile]  # Its `Accounts`.
    fields: dict[str, Any]  # Each field's kind, dtype and shape.


class Accounts(TypedDict, total=False):
    """The lists of a shard that are too long for its receipt. It is one of the shard's files."""

    filtered: list[Any]  # A key and a reason for each.
    lacking: list[int]  # The rows of the extended shard that this one has no fields for.
    joined: list[str]  # The keys that were looked up in the joined table.


class Commit(TypedDict):
    """One change to a shard, in enough detail for any process to carry it out."""

    token: str  # Random, so that no two are equal.
    files: list[str]  # The names that are the shard's afterwards.
    receipts: list[str]  # The paths of its receipts afterwards.
    retire: list[str]  # Step 1: receipts to delete.
    publish: list[Staged]  # Step 2: files to give their names.
    remove: list[str]  # Step 3: old files that no new one has replaced.
    receipt: NotRequired[Staged]  # Step 4.


class Failure(TypedDict):
    """Why the latest try at a shard failed."""

    shard: str  # Its name.
    cause: str  # The message.
    time: float  # When.
    host: str  # Where.
    rank: NotRequired[str]  # ATTEMPT.RANK
    unadopted: NotRequired[str]  # The version of another program's tar that was found unsound.


class Heartbeat(TypedDict, total=False):
    """What a rank last said about itself. It has the rest of its progress too."""

    attempt: Required[str]  # The name that the ranks of one start share.
    rank: Required[int]  # Its number among them.
    host: Required[str]  # Where it runs.
    pid: Required[int]  # Its process there.
    time: Required[float]  # When it said so, by its own clock.
    started: Required[float]  # When it began.
    state: Required[str]  # running, done, failed or interrupted. A reader may make it silent.
    cause: str | None  # Why it failed.


class Start(TypedDict, total=False):
    """What the rank that set the job up tells the others of its Slurm step."""

    pending: list[int]  # The shards to do.
    ranks: int  # How many share them.
    may_take_over: bool  # The storage honours conditional writes.
    error: str  # In place of those, why the job cannot start.
    exit_code: int  # That error's.


class Claim(TypedDict):
    """A Slurm job's word that it works on a range of shards."""

    pending: list[list[int]]  # For its latest starts, the restart count and how many shards were pending.


class ReceiptName(NamedTuple):
    """All that a listing tells of a receipt, which is enough to plan and to count."""

    number: int  # The shard's.
    fingerprint: Fingerprint  # Of the input that it was made from.
    written: int  # Samples.
    skipped: int  # Samples.
    modified: float = 0.0  # By the storage's clock.
    filtered: int = 0  # Samples.
    obstacles: str = ""  # If it has skips, a hash of its list. Then one receipt tells of all that have this hash.

    @property
    def path(self) -> str:
        counts = f"{self.written}-{self.skipped}" + (f"-{self.filtered}" if self.filtered else "")
        return f"receipts/{self.number:05d}.{self.fingerprint}.{counts}" + (self.obstacles and f".{self.obstacles}")


def is_state(name: str) -> bool:
    return name.startswith(f"{STATE_FOLDER}/")


def all_files(receipt: Receipt) -> list[StoredFile]:
    return [*receipt["files"], *filter(None, (receipt.get("index"), receipt.get("accounts")))]


def name_of(receipt: Receipt) -> ReceiptName:
    counts = receipt["written"], len(receipt["skipped"])
    filtered = sum(receipt.get("filtered", {}).values())
    obstacles = digest(receipt["obstacles"], 4) if "obstacles" in receipt else ""
    made_from = Fingerprint.parse(receipt["input"]["fingerprint"])
    return ReceiptName(receipt["number"], made_from, *counts, filtered=filtered, obstacles=obstacles)


def build_receipt(
    shard: Shard,
    manifest: Manifest,
    *,
    written: int,
    skipped: Sequence[tuple[str, str]],
    notes: Mapping[str, int],
    files: list[StoredFile],
    fields: dict[str, Any],
    input: ReceiptInput,
    details: Details,
    filtered: Mapping[str, int] | None = None,
    obstacles: Sequence[Any] = (),
) -> Receipt:
    receipt: Receipt = {
        "shard": shard.name,
        "number": shard.number,
        "input": input,
        "manifest": manifest["created"],
        "finished": time.time(),
        "host": socket.gethostname(),
        "read": written + len(skipped) + sum((filtered or {}).values()),
        "written": written,
        "skipped": list(skipped),
        "notes": dict(notes),
        "files": [file for file in files if not is_state(file["name"])],
        "fields": fields,
        **details,
    }
    for file in files:
        if file["name"].startswith(f"{STATE_FOLDER}/accounts/"):
            receipt["accounts"] = file
        elif is_state(file["name"]):
            receipt["index"] = file
    if filtered:
        receipt["filtered"] = dict(filtered)
    if skipped:
        receipt["obstacles"] = [list(each) for each in obstacles]
    return receipt
