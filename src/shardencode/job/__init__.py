"""A job file, from its text to a frozen `Job`."""

from shardencode.job.job import Job

__all__ = ["Job"]
