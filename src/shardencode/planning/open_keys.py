"""Keys of [input] that a job leaves to its model, or to the output that it extends, such as the length of clips."""

from dataclasses import replace
from typing import Any

from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.job.building import build_job
from shardencode.ledger.records import Manifest
from shardencode.media.kinds import KINDS, MediaKeys
from shardencode.options import as_json, keys_of, show
from shardencode.planning.examining import examine_encoders, with_findings
from shardencode.planning.extending import open_base


def with_keys_settled(job: Job, stored: Manifest | None) -> Job:
    """The job as it runs. Only one that has such keys open needs its models' files for that."""
    job = with_findings(_with(job, _of_the_base(job)), stored)
    has_frames = KINDS[job.source.kind].has_frames
    unset = [key for key in ("fps", "frames") if getattr(job.source, key) in (None, "auto")]
    if unset and (has_frames or job.source.frames == "auto"):
        usual = _of_the_models(job, stored)
        job = _with(job, {key: usual.get(key) for key in unset})
    if job.fields:
        KINDS[job.source.kind].require_library()
    return job


def _of_the_base(job: Job) -> dict[str, Any]:
    """Where a file was cut into several samples, KEY#2 must be the same one in both outputs."""
    if not (base := open_base(job)):
        return {}
    written, keys = base.newest.manifest["input"], dict[str, Any]()
    theirs = MediaKeys(**{key: value for key, value in written.items() if key in keys_of(MediaKeys)})
    for name, kind in KINDS.items():
        for key in keys_of(kind.keys).keys() - {name} if kind.splits(theirs) else ():
            ours, keys[key] = as_json(job.file.section("input").get(key, "auto")), written.get(key)
            if ours not in ("auto", keys[key]):
                raise UsageError(
                    f"{base.root} was cut into samples with input.{key} = {show(keys[key])}, and this job has "
                    f"{show(ours)}, so their keys would name other clips.\nLeave input.{key} out, or set it as there."
                )
    return keys


def _of_the_models(job: Job, stored: Manifest | None) -> dict[str, Any]:
    names = {n for name, each in job.encoders.items() if each.may_settle_input for n in (name, each.leader) if n}
    examined = examine_encoders(replace(job, encoders={n: e for n, e in job.encoders.items() if n in names}), stored)
    usual = {name: dict(facts.usual_input) for name, facts in examined.items() if facts.usual_input}
    for name, keys in usual.items():
        if keys != usual[first := next(iter(usual))]:
            raise UsageError(
                f"encoders.{first} and encoders.{name} are trained on different clips. Set input.fps and input.frames."
            )
    return next(iter(usual.values()), {})


def _with(job: Job, keys: dict[str, Any]) -> Job:
    if all(getattr(job.source, key) == value for key, value in keys.items()):
        return job
    file = job.file
    file.table["input"] = {key: value for key, value in (file.section("input") | keys).items() if value is not None}
    return build_job(file, {name: each.findings for name, each in job.encoders.items() if each.must_discover})
