"""From parsed flags to a job, a range of shards, or an output."""

import argparse
import os
from typing import Any

from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.job.building import build_job, build_sink, extends_of
from shardencode.job.file import SAME_AS_INPUT, JobFile, is_job, parse_settings, read_job_file, shipped_jobs
from shardencode.ledger.plan import Range
from shardencode.options import build, keys_of
from shardencode.planning.extending import take_input_of
from shardencode.storage import Location
from shardencode.storage.base import STATE_FOLDER

_FLAG_KEYS = {
    "input": "input.path",
    "output": "output.path",
    "batch_size": "run.batch_size",
    "num_writing_threads": "run.writing_threads",
    "device": "run.device",
    "nodes": "slurm.nodes",
    "partition": "slurm.partition",
    "account": "slurm.account",
    "time": "slurm.time",
}


def job_of(parsed: argparse.Namespace) -> Job:
    file, is_dry = job_file_of(parsed), getattr(parsed, "skip_upload", False)
    if is_dry and "path" not in file.section("output"):
        file.set(["output", "path"], "unused")
    job = build_job(file)
    if getattr(parsed, "resolution", None) is not None:
        names = [name for name, encoder in job.encoders.items() if "resolution" in keys_of(encoder.table)]
        if not names:
            raise UsageError(f"--resolution was given, and {file.name} has no image encoder. Leave it out.")
        for name in names:
            file.set(["encoders", name, "resolution"], parsed.resolution)
        job = build_job(file)
    if job.run.sample_limit and not is_dry and hasattr(parsed, "skip_upload"):
        raise UsageError("run.sample_limit would store a part of a shard as the whole. Use it with --skip-upload only.")
    return job


def job_file_of(parsed: argparse.Namespace) -> JobFile:
    file = read_job_file(parsed.job)
    own = {name: file.section(name).get("path") for name in ("input", "output")}
    if parsed.model:
        file.replace_model(parsed.model)
    changes = _changes(parsed)
    for path, value in changes:
        file.set(path, value)
    if extended := extends_of(file):
        take_input_of(extended, file)
    has_own_output = own["output"] not in (None, SAME_AS_INPUT) and all(p != ["output", "path"] for p, _ in changes)
    has_other_input = file.section("input").get("path") != own["input"]
    if file.is_shipped and has_other_input and has_own_output and not getattr(parsed, "skip_upload", False):
        raise UsageError(f"{file.name} with another --input needs --output too, or it would write to {own['output']}.")
    return file


def range_of(parsed: argparse.Namespace, ranks: int = 1) -> Range:
    start, end = parsed.start_shard, parsed.end_shard
    if start is not None and end is None:
        if ranks > 1:
            raise UsageError(f"--start-shard alone is one shard, and there are {ranks} ranks. Give --end-shard too.")
        end = start
    if end is not None and not 0 <= (start or 0) <= end:
        raise UsageError(f"shards {start or 0} to {end} are no range. Count from 0, with --end-shard the last one.")
    return Range(start, end)


def output_of(parsed: argparse.Namespace) -> tuple[Location, dict[str, Any]]:
    """Where the output is, and the keys of [input] that are to replace those in its manifest."""
    given = JobFile(parsed.job, {"output": {"path": parsed.job}})
    for path, value in _changes(parsed):
        given.set(path, value)
    # An output may be named as its job is.
    if not is_job(parsed.job) or (os.path.isdir(f"{parsed.job}/{STATE_FOLDER}") and not parsed.output):
        access = {key: value for key, value in given.section("output").items() if key in keys_of(Location)}
        return build(Location, access, "output"), given.section("input")
    file = job_file_of(parsed)
    # A shipped job's own input is only a default, and the output may come from another.
    table = (given if parsed.job in shipped_jobs() else file).section("input")
    return build_sink(file), {key: value for key, value in table.items() if key not in file.droppable.get("input", ())}


def _changes(parsed: argparse.Namespace) -> list[tuple[list[str], Any]]:
    flags = {key: getattr(parsed, flag, None) for flag, key in _FLAG_KEYS.items()}
    if gpus := getattr(parsed, "gpus_per_node", None):
        flags["slurm.ntasks-per-node"] = gpus
    elif gpus == 0:
        flags["slurm.gpus-per-task"] = False
    return parse_settings(parsed.set) + [(key.split("."), value) for key, value in flags.items() if value is not None]
