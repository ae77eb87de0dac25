"""The frozen `Job`."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from shardencode.encoders.contract import EncoderSettings
from shardencode.job.file import JobFile
from shardencode.job.filters import Filter
from shardencode.media.kinds import KINDS
from shardencode.media.reads import Read, reads_of_reference
from shardencode.options import RunOptions, recipe_of
from shardencode.sinks.base import Sink
from shardencode.sinks.fields import Field, is_output
from shardencode.sources.base import Source
from shardencode.sources.join.tables import JoinOptions


@dataclass(frozen=True)
class Job:
    """What to read, compute and store. Neither it nor its parts change once it is built."""

    name: str  # The job file's stem.
    _file: JobFile  # With the command line's changes.
    source: Source  # [input]
    encoders: Mapping[str, EncoderSettings]  # [encoders.NAME]
    sink: Sink  # [output]
    fields: tuple[Field, ...]  # [output.fields]
    run: RunOptions  # [run]
    filters: tuple[Filter, ...]  # [filters.NAME], in the order in which they judge.
    join: JoinOptions  # The part of [input] that names a table.
    extends: str | None  # The output that this one adds fields to.

    @property
    def file(self) -> JobFile:
        """A copy, from which another process can build the same job."""
        return copy.deepcopy(self._file)

    @property
    def set_filters(self) -> list[str]:
        """The names of those that --set has added, changed or removed."""
        return list(self._file.set_filters)

    @property
    def references(self) -> list[str]:
        return list(dict.fromkeys(reference for field in self.fields for reference in field.references))

    @property
    def needs_gpu(self) -> bool:
        return any(encoder.needs_gpu for encoder in self.encoders.values())

    def reads_of(self, encoder: str) -> tuple[Read, ...]:
        reads, kind = self._resolved(self.encoders[encoder].reads()), self.source.kind
        if KINDS[kind].has_frames and any(read.kind == kind for read in reads):
            (own,) = self._resolved([Read(kind)])  # A further video is cut where this one is, if the job has it.
            if own not in reads and any(own in self._resolved(each.reads()) for each in self.encoders.values()):
                return (*reads, own)
        return reads

    @property
    def filter_reads(self) -> tuple[Read, ...]:
        return self._resolved(read for each in self.filters for read in each.reads)

    @property
    def stored_reads(self) -> tuple[Read, ...]:
        """Of the input's fields that are stored."""
        passed = (reference for reference in self.references if reference.startswith("input."))
        return self._resolved(read for reference in passed for read in reads_of_reference(reference, self.source.kind))

    @property
    def reads(self) -> tuple[Read, ...]:
        """All of them. No other field of the input has a part in the output."""
        of_encoders = (read for name in self.encoders for read in self.reads_of(name))
        reads, kind = [*of_encoders, *self.filter_reads, *self.stored_reads], self.source.kind
        if KINDS[kind].splits(self.source) and all(read.kind != kind for read in reads):  # It decides the samples.
            reads += self._resolved([Read(kind)])
        return tuple(dict.fromkeys(reads))

    def _resolved(self, reads: Iterable[Read]) -> tuple[Read, ...]:
        decoding = self.source.decoding(self.run)
        return tuple(dict.fromkeys(read.resolved(decoding) for read in reads))

    def stored(self, encoder: str) -> frozenset[str]:
        """The outputs of this encoder that the fields name."""
        outputs = (reference.partition(".") for reference in self.references if is_output(reference))
        return frozenset(out for name, _, out in outputs if name == encoder)

    def recipe(self, *, defaults: bool = False) -> dict[str, Any]:
        """The settings that change values, without what the models' files decide."""
        parts = {
            "input": recipe_of(self.source, "input", defaults=defaults),
            **{encoder.where: encoder.recipe(defaults=defaults) for encoder in self.encoders.values()},
            "output": recipe_of(self.sink, "output", defaults=defaults),
        }
        recipe: dict[str, Any] = {}
        for where, keys in parts.items():
            recipe |= keys if defaults else {f"{where}.type": self.type_of(where)} | keys
        for options in (self.join, *self.filters):
            recipe |= recipe_of(options, options.where, defaults=defaults)
        for field in () if defaults else self.fields:
            entry = {
                key: value
                for key, value in asdict(field).items()
                if key not in ("name", "format") and value not in (None, {})
            }
            recipe[f'output.fields."{field.name}"'] = entry if len(entry) > 1 else field.value
        return recipe

    def type_of(self, where: str) -> str:
        if where == "output" and not self.fields:
            return "selection"
        section, _, name = where.partition(".")
        table = self._file.section(section)
        # Of a user's encoder only the class name counts, because its file may move.
        return str((table[name] if name else table).get("type", "webdataset")).rpartition(":")[2]
