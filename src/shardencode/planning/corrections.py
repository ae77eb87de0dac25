"""Corrections that change values. A new output gets them, and an older one goes on as it began."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from shardencode.job import Job
from shardencode.ledger.records import Manifest
from shardencode.sources.base import Source

log = logging.getLogger(__name__)

_READING = "reading"  # One name for all corrections to how input is read.
_FIRST_RELEASE = "1.0.0"


class Corrections:
    """Those of one output. Its manifest lists the ones that it was begun with."""

    def __init__(self, stored: Manifest | None) -> None:
        self._begun_with = None if stored is None else stored.get("corrections", [])
        # Only reading all of an input shows whether it needs these, so the release that began the output decides.
        self.reads_rightly = stored is None or stored["version"] != _FIRST_RELEASE
        self.made: set[str] = set()
        self._withheld: set[str] = set()

    def make(self, name: str, fault: str) -> bool:
        """Whether to give the right values. Ask only where the job is one that an earlier release got wrong.

        `name` is stored, and must never change. `fault` completes "This output was begun by a release in which".
        With an empty `fault` it only records the name, for a fault that shows once a model is loaded.
        """
        if self._begun_with is None or name in self._begun_with or (name == _READING and self.reads_rightly):
            self.made.add(name)
            return True
        if fault and fault not in self._withheld:
            self._withheld.add(fault)
            log.warning(
                "this output was begun by a release in which %s, and it goes on that way. A new --output does not",
                fault,
            )
        return False


def as_begun(job: Job, corrections: Corrections) -> Job:
    """The job, less those corrections outside its encoders that the output does not get."""
    job = replace(job, source=source_as_begun(job.source, job.recipe(), corrections))
    named = [field for field in job.fields if field.format and field.name.lower().endswith(".safetensors")]
    if not named or corrections.make("safetensors", f"{named[0].name} is stored as an .npy file"):
        return job
    fields = [replace(field, format=None) for field in job.fields]
    return replace(job, fields=tuple(fields), sink=job.sink.bound_to(replace(job.sink.schema, fields=fields)))


def source_as_begun(source: Source, recipe: Mapping[str, Any], corrections: Corrections) -> Source:
    """The source, as it reads for the output of that recipe."""
    names = frozenset(name.lower().partition(".")[0] for name in named_fields(recipe))
    return source.for_output(names, corrections.reads_rightly, partial(corrections.make, _READING))


def named_fields(recipe: Mapping[str, Any]) -> Iterator[str]:
    """Those that the stored fields, the encoders and the filters name."""
    for key, value in recipe.items():
        if key.startswith("output.fields."):
            references = [value] if isinstance(value, str) else [value["value"], *value.get("add", {}).values()]
            yield from (each.removeprefix("input.") for each in references if each.startswith("input."))
        elif isinstance(value, str) and re.fullmatch(r"encoders\.[^.]+\.caption|filters\..+\.field", key):
            yield value
