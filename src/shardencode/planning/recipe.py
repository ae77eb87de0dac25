"""The manifest that a job would write, and whether it has the recipe of a stored one."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import shardencode
from shardencode.encoders.contract import Facts
from shardencode.encoders.model_files import ModelFiles
from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.records import Manifest
from shardencode.ledger.state import NEWEST_FORMAT
from shardencode.options import Options, keys_of, show
from shardencode.output import Chain, link_to
from shardencode.planning.formats import format_of, has_new_keys, is_new, without_unused_keys
from shardencode.storage import Location, absolute
from shardencode.wording import some


def describe(job: Job, encoders: Mapping[str, Facts], base: Chain | None) -> Manifest:
    """The manifest that this job would start an output with."""
    sink = {key: getattr(job.sink, key) for key in keys_of(job.sink) if key not in keys_of(Location)}
    manifest: Manifest = {
        "created": datetime.now(UTC).isoformat(timespec="microseconds"),
        "job": job.name,
        "version": shardencode.__version__,
        "recipe": without_unused_keys(_recipe(job, encoders), job),
        "encoders": {
            name: {"model": getattr(facts.settings.table, "model", None), **facts.published}
            for name, facts in encoders.items()
        },
        "models": {key: files.pin() for key, files in _files(encoders).items()},
        "fields": [field.to_json() for field in job.fields],
        "unique_keys": job.source.unique_keys,
        "index_prefix": job.source.index_prefix(),
        "input": input_table(job),
        "output": _table(job.type_of("output"), "output", sink, job.sink),
    }
    if base:
        manifest["extends"] = link_to(base, job.sink.store.root)
    return manifest | {"format": format_of(manifest, job)}


def input_table(job: Job) -> dict[str, Any]:
    """The job's [input], valid from any working folder."""
    keys = {key: getattr(job.source, key) for key in keys_of(job.source)}
    keys |= {key: absolute(keys[key]) for key in job.source.location_keys if keys[key]}
    keys |= {"join": job.join.join and absolute(job.join.join), "join_key": job.join.join_key}
    return _table(job.type_of("input"), "input", keys, job.source)


def updated(stored: Manifest, ours: Manifest) -> Manifest:
    """The stored manifest, with the places where the input and the models are now."""
    has_moved = stored["input"]["path"] != ours["input"]["path"]
    prefix = (ours if has_moved else stored)["index_prefix"]
    manifest = stored | {"models": ours["models"], "input": ours["input"], "output": ours["output"]}
    manifest["index_prefix"] = prefix
    if "extends" in ours:
        manifest["extends"] = ours["extends"]
    if has_new_keys(ours):
        manifest["format"] = NEWEST_FORMAT
    return manifest


def has_base(stored: Manifest, base: Chain | None) -> bool:
    was = stored["extends"]["created"] if "extends" in stored else None
    return was == (base.newest.manifest["created"] if base else None)


def check_base(stored: Manifest, job: Job, base: Chain | None) -> None:
    if not has_base(stored, base):
        was = (
            f"extends the output that was at {stored['extends']['path']}" if "extends" in stored else "extends nothing"
        )
        now = f"names one that was made at another time, at {base.root}" if base else "has no output.extends"
        raise UsageError(
            f"{job.sink.store.root} {was}, and this run {now}.\nUse another --output, or correct output.extends."
        )


def check_recipe(stored: Manifest, job: Job, encoders: Mapping[str, Facts] | None) -> None:
    """Compare key by key. Without `encoders`, what their files decide is left out: hashes, and keys left unset."""
    theirs = job.recipe(defaults=True) | stored["recipe"]  # An older release did not know every key.
    ours, models = _recipe(job, encoders or {}), _files(encoders or {})
    for settings in job.encoders.values():
        ours |= {key: theirs[key] for key, values in settings.also_matches().items() if theirs.get(key) in values}
    keys = sorted(dict.fromkeys([*ours, *theirs]), key=lambda key: not key.endswith(".type"))
    differing = [key for key in keys if not _same(ours.get(key), theirs.get(key))]
    if encoders is None:
        differing = [key for key in differing if ours.get(key) is not None or not key.startswith("encoders.")]
    if not differing:
        return
    key, *others = differing
    was, now = (show(stored["recipe"].get(key, theirs.get(key) if key in ours else None)), show(ours.get(key)))
    way_out = "Use another --output, or the same setting."
    if key in models and key in stored["models"]:
        was, now = (
            f"{pin['name']} (content {pin['sha256'][:12]})" for pin in (stored["models"][key], models[key].pin())
        )
    elif key.endswith(".code_hash") and key in theirs:
        way_out = (
            f"Its code has changed. Use another --output or, if its values are the same, --set {key}={theirs[key]}"
        )
    also = f" It also differs in {some(others, 5)}." if others else ""
    raise UsageError(f"{job.sink.store.root} was encoded with {key} = {was}, and this run has {now}.{also}\n{way_out}")


def _recipe(job: Job, encoders: Mapping[str, Facts]) -> dict[str, Any]:
    recipe = job.recipe()
    for facts in encoders.values():
        recipe |= {f"{facts.settings.where}.{key}": value for key, value in facts.decided.items()}
    recipe |= {"input.join": True} if job.join.join else {}  # Its place may change, and its content is input.
    return recipe | {key: f"sha256:{files.sha256}" for key, files in _files(encoders).items()}


def _files(encoders: Mapping[str, Facts]) -> dict[str, ModelFiles]:
    """By the key that names them."""
    return {f"{facts.settings.where}.{key}": files for facts in encoders.values() for key, files in facts.files.items()}


def _same(ours: Any, theirs: Any) -> bool:
    """1 equals 1.0 only as a value, and NaN equals itself only as text."""
    return bool(ours == theirs) or json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)


def _table(kind: str, where: str, keys: dict[str, Any], options: Options) -> dict[str, Any]:
    unused = {key for key, field in keys_of(options).items() if is_new(where, key) and keys.get(key) == field.default}
    return {"type": kind} | {key: value for key, value in keys.items() if value is not None and key not in unused}
