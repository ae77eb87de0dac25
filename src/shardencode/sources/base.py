"""What a source provides."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from shardencode.errors import UsageError
from shardencode.media.fields import Decoding, as_names
from shardencode.media.kinds import KINDS, MediaKeys
from shardencode.media.reads import ANYTHING, Read, own_kind
from shardencode.options import RunOptions, attached, option
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.storage import Entry, Location, Store

FILE_KINDS = {name: kind for name, kind in KINDS.items() if kind.extensions}  # Such a file makes a sample.
Sieve = Callable[[list[Entry]], list[Entry]]


class NoInput(UsageError):
    """The input has no file to read."""


class Restart:
    """Yielded by `Source.read` to take back the shard's records so far."""


Records = Iterator[Record | Restart]


@dataclass
class Listing:
    """An input as it is now."""

    shards: list[Shard]  # Those that it has.
    missing: list[Shard] = field(default_factory=list)  # Asked for by name, and not there.
    # By the name of a planned shard: a file that it had, that a link or a list still names, and that is not there.
    unreachable: dict[str, str] = field(default_factory=dict)
    nothing_there: UsageError | None = None  # To raise, unless finished shards are merely out of reach.


class InputFile(NamedTuple):
    """A file that holds a shard's samples, or one field of one of them."""

    store: Store
    entry: Entry
    key: str = ""  # The sample's, if it holds one field.
    field: str = ""  # That field.
    span: range | None = None  # About where the shard's bytes are, if it is a piece of the file.


class Source(MediaKeys, Location):
    """The [input] table. A subclass adds its keys, and writes `plan` and `read`."""

    allow_missing: bool = option(default=False, recipe=False)  # Go on without absent shards.

    unique_keys: ClassVar[bool] = True  # No key is in two shards.
    location_keys: ClassVar[tuple[str, ...]] = ("path",)  # The keys that hold paths.
    reads: tuple[Read, ...] = attached(default=(ANYTHING,))  # The job's, resolved.
    run: RunOptions = attached(default=RunOptions())  # For its limits.
    has_join: bool = attached(default=False)  # The job has `input.join`.

    def named(self, kind: str) -> list[str]:
        """The fields that [input], an encoder or a filter names as that kind."""
        read = (name for each in self.reads if each.kind == kind for name in each.fields)
        return list(dict.fromkeys([*as_names(getattr(self, kind)), *read]))

    @cached_property
    def named_fields(self) -> frozenset[str]:
        """Of any kind, in lower case and without what follows a dot."""
        return frozenset(name.lower().partition(".")[0] for read in self.reads for name in read.fields)

    def wants(self, field: str) -> bool:
        """Whether anything may read it. What is not wanted need not be fetched."""
        if field not in self._wanted_fields:
            self._wanted_fields[field] = any(read.covers(field) for read in self.reads)
        return self._wanted_fields[field]

    @cached_property
    def _wanted_fields(self) -> dict[str, bool]:
        return {}

    @cached_property
    def kind(self) -> str:
        """That of a sample's own file."""
        return own_kind(self, self.reads)

    @cached_property
    def file_kinds(self) -> tuple[str, ...]:
        """That one, and pictures. To this job, a file of any other kind is a file like any other."""
        return tuple(dict.fromkeys((self.kind, "image")))

    @property
    def own_column(self) -> str | None:
        """The one that [input] names for the sample's own file."""
        return next(filter(None, (getattr(self, kind) for kind in self.file_kinds)), None)

    @cached_property
    def extensions(self) -> dict[str, int]:
        """Those of the files that make samples, each with its rank."""
        return {extension: rank for rank, extension in enumerate(KINDS[self.kind].extensions)}

    def how_to_read(self, names: Iterable[str]) -> str:
        """A sentence to add to a message, if some of these files are of a kind that the job has not asked for."""
        found = {name.rpartition(".")[2].lower() for name in names}.difference(self.extensions)
        kinds = ((name, kind.asked_by) for name, kind in FILE_KINDS.items() if found.intersection(kind.extensions))
        return "".join(f" To encode {name}s, set {key}, as the job wan does." for name, key in kinds)

    def kind_of(self, name: str) -> str | None:
        """That of a file which makes a sample."""
        stem, _, extension = name.rpartition(".")
        return self.kind if stem and extension.lower() in self.extensions else None

    def main_field(self, kind: str) -> str | None:
        """The field in which a record has the file that [input] names for that kind."""
        name: str | None = getattr(self, kind)
        return name

    @cached_property
    def file_fields(self) -> dict[str, str]:
        """The further ones that encoders name, such as the `source` of an editing pair, each with its kind."""
        named = ((name, read.kind) for read in self.reads if read.kind in FILE_KINDS for name in read.fields)
        return {
            name: kind
            for name, kind in named
            if kind and not (self.main_field(kind) and name in (self.main_field(kind), getattr(self, kind)))
        }

    def key_prefixes(self, shard: Shard) -> list[str]:
        """What `export` may have put before the shard's keys, longest first."""
        return []

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        """The shards of the input as it is now. One that was `planned` before keeps its name and its samples.

        `without_outputs` takes what shardencode wrote out of a listing of the store.
        """
        raise NotImplementedError

    def look(self, planned: list[Shard]) -> Listing:
        """These very shards, with their files as they are now. No sample is added. One that is gone is left out."""
        names = {shard.name for shard in planned}
        return Listing([shard for shard in self.plan(planned, list).shards if shard.name in names])

    def files_of(self, shard: Shard) -> list[InputFile]:
        """The files that `read` takes bytes from, unless the outline of the shard's fingerprint covers every byte."""
        return []

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record | Restart]:
        """Every sample of the shard, bad ones included, or ShardFailed. `notes` go into the receipt."""
        raise NotImplementedError

    def read_some(
        self, shard: Shard, run: RunOptions, notes: Counter[str], wants: Callable[[str], bool]
    ) -> Iterator[Record | Restart]:
        """As `read`, but it may leave out the samples whose key is not wanted, and so fetch less."""
        return self.read(shard, run, notes)

    def named_count(self) -> int:
        """How many shards the path names outright, as a brace range does; 0 if only a listing can tell."""
        return 0

    def url(self, shard: Shard) -> str:
        """Where a user finds the shard's input."""
        return self.path

    def covers(self, shard: Shard) -> bool:
        """Whether this input should hold a shard that was planned before."""
        return True

    def has_lost(self, absent: list[Shard]) -> bool:
        """Whether files of these shards are gone, and not merely left out of this run."""
        return False

    def sample_count(self, shard: Shard) -> int:
        """How many samples the plan lists for the shard; 0 if only reading can tell."""
        return 0

    def is_row_number(self, shard: Shard, key: str) -> bool:
        """Whether the key says only where the sample stands, so that it names another once the rows change."""
        return False

    def would_read(self, names: Iterable[str]) -> bool:
        """Whether files of these names in the input's folder would be taken for input."""
        return False

    def column_types(self, shard: Shard) -> dict[str, Any]:
        """The Arrow types of the fields, if the input states them."""
        return {}

    def index_prefix(self) -> str:
        """What an exported index puts before each key."""
        return ""

    def check(self) -> None:
        super().check()
        for kind in KINDS.values():
            kind.check(self)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f'{self.where}.encoding = "{self.encoding}" is unknown. Try cp1251, shift_jis or gbk.'
            ) from None

    def decoding(self, run: RunOptions, draft: int | None = None) -> Decoding:
        return Decoding(self, run, draft, kind=self.kind)
