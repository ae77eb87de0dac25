"""Corrections that change values. A new output gets them, and an older one goes on as it began."""

import logging
from dataclasses import replace

from shardencode.job import Job
from shardencode.ledger.records import Manifest

log = logging.getLogger(__name__)


class Corrections:
    """Those of one output. Its manifest lists the ones that it was begun with."""

    def __init__(self, stored: Manifest | None) -> None:
        self._begun_with = None if stored is None else stored.get("corrections", [])
        self.made: set[str] = set()
        self._withheld: set[str] = set()

    def make(self, name: str, fault: str) -> bool:
        """Whether to give the right values. Ask only where the job is one that an earlier release got wrong.

        `name` is stored, and must never change. `fault` completes "This output was begun by a release in which".
        """
        if self._begun_with is None or name in self._begun_with:
            self.made.add(name)
            return True
        if fault not in self._withheld:
            self._withheld.add(fault)
            log.warning(
                "this output was begun by a release in which %s, and it goes on that way. A new --output does not",
                fault,
            )
        return False


def as_begun(job: Job, corrections: Corrections) -> Job:
    """The job, less those corrections outside its encoders that the output does not get."""
    named = [field for field in job.fields if field.format and field.name.lower().endswith(".safetensors")]
    if not named or corrections.make("safetensors", f"{named[0].name} is stored as an .npy file"):
        return job
    fields = [replace(field, format=None) for field in job.fields]
    return replace(job, fields=tuple(fields), sink=job.sink.bound_to(replace(job.sink.schema, fields=fields)))
