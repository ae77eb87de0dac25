"""The manifest that a job would write, and whether it has the recipe of a stored one."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import shardencode
from shardencode.encoders.contract import Facts
from shardencode.encoders.model_files import ModelFiles
from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.records import Manifest
from shardencode.ledger.state import FORMAT
from shardencode.options import as_json, keys_of, show
from shardencode.output import Chain, link_to
from shardencode.secrecy import hashed, is_hashed, without_credentials
from shardencode.storage import Location, absolute
from shardencode.wording import some


def describe(job: Job, encoders: Mapping[str, Facts], base: Chain | None) -> Manifest:
    """The manifest that this job would start an output with."""
    sink = {key: getattr(job.sink, key) for key in keys_of(job.sink) if key not in keys_of(Location)}
    manifest: Manifest = {
        "format": FORMAT,
        "created": datetime.now(UTC).isoformat(timespec="microseconds"),
        "job": job.name,
        "version": shardencode.__version__,
        "recipe": _recipe(job, encoders),
        "encoders": {name: {"model": _model_of(facts), **facts.published} for name, facts in encoders.items()},
        "models": {key: files.pin() for key, files in _files(encoders).items()},
        "fields": [field.to_json() for field in job.fields],
        "reads": [[kind, list(fields)] for kind, fields in job.reads],
        "unique_keys": job.source.unique_keys,
        "index_prefix": job.source.index_prefix(),
        "input": input_table(job),
        "output": _table(job.type_of("output"), sink),
        "set_filters": job.set_filters,
    }
    if base:
        manifest["extends"] = link_to(base, job.sink.store.root)
    return manifest


def input_table(job: Job) -> dict[str, Any]:
    """The job's [input], valid from any working folder."""
    keys = {key: getattr(job.source, key) for key in keys_of(job.source)}
    keys |= {key: absolute(keys[key]) for key in job.source.location_keys if keys[key]}
    keys |= {"join": job.join.join and absolute(job.join.join), "join_key": job.join.join_key}
    return _table(job.type_of("input"), keys)


def updated(stored: Manifest, ours: Manifest) -> Manifest:
    """The stored manifest, with the places where the input and the models are now."""
    has_moved = stored["input"]["path"] != ours["input"]["path"]
    prefix = (ours if has_moved else stored)["index_prefix"]
    manifest = stored | {
        "models": ours["models"],
        "reads": ours["reads"],
        "input": ours["input"],
        "output": ours["output"],
        "set_filters": ours["set_filters"],
    }
    manifest["index_prefix"] = prefix
    manifest["recipe"] = stored["recipe"] | {key: v for key, v in ours["recipe"].items() if not _is_open(key, v)}
    if "extends" in ours:
        manifest["extends"] = ours["extends"]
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
    root, ours = job.sink.store.root, _recipe(job, encoders or {})
    theirs = job.recipe(defaults=True) | stored["recipe"]  # It may be older than a key.

    def differs(key: str) -> bool:
        now, was = ours.get(key), theirs.get(key)
        if is_decided_by_rank(key) and (_is_open(key, now) or _is_open(key, was)):
            return False
        if key.endswith(".sha256") and None in (now, was):  # Then the path counts.
            return False
        if f"{key}.sha256" in theirs and (encoders is None or f"{key}.sha256" in ours):  # Then the content does.
            return False
        return not _same(key, now, was) and not (encoders is None and now is None and key.startswith("encoders."))

    if differing := sorted(
        filter(differs, ours | theirs), key=lambda key: key.endswith(".probe") - key.endswith(".type")
    ):
        pins = {key: files.pin() for key, files in _files(encoders or {}).items()}
        was = {key: value for key, value in theirs.items() if key in ours or key in stored["recipe"]}
        raise other_recipe(root, differing, was | _named(stored["models"]), ours | _named(pins))
    for name, facts in (encoders or {}).items():
        before, now = stored["encoders"][name].get("pixels", {}), facts.published.get("pixels", {})
        if key := next((key for key in before if before[key] != now.get(key, before[key])), None):
            fit = f", or leave encoders.{name}.fit out, for the model's own margin" if key == "short_side" else ""
            raise UsageError(
                f"in {root}, encoders.{name} saw pictures that were resized with {key} = {show(before[key])}, "
                f"and this run has {show(now[key])}.\nUse another --output{fit}."
            )


def is_decided_by_rank(key: str) -> bool:
    """An encoder's precision, and the files that a user's encoder downloads."""
    return bool(re.fullmatch(r"encoders\.[^.]+\.(precision|model/.+)", key))


def other_recipe(root: str, keys: list[str], theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> UsageError:
    """The refusal of a run that differs in these keys."""
    key, *others = keys
    was, now = theirs.get(key), ours.get(key)
    difference, way_out = f"{key} = {show(was)}, and this run has {show(now)}", "the same setting"
    if is_hashed(was) or is_hashed(now):
        difference = f"another {key} than this run has. Its text is compared by a hash, and is not stored"
    elif isinstance(was, _Content) and isinstance(now, _Content):
        difference = f"{key} = {was}, and this run has {now}"
    elif key.endswith(".code_hash") and was:
        way_out = f"say that the edit to its code keeps the values: --set {key}={was}"
    elif key.endswith(".sha256"):
        difference = f"other content in {key.removesuffix('.sha256')} than it has now"
        way_out = "restore those files. If they decide no value, as in a cache or a log, declare that key as str"
    elif key.endswith(".probe") and was and now:
        difference = f"a pipeline that gave other values for {key.removesuffix('.probe')} than it gives now"
        way_out = "the same model, settings and version of diffusers. The manifest has that version"
    elif ".model/" in key:
        difference = f"other weights than the Hub's cache now has for {key}"
        way_out = "load the revision that it began with"
    elif key.endswith((".precision", ".apply_icc", ".encoding")) and was is not None:
        way_out += f": --set {key}={was if isinstance(was, str) else show(was)}"
    also = f" It also differs in {some(others, 5)}." if others else ""
    stop = "" if "--set" in way_out else "."  # So that the flag can be copied.
    return UsageError(f"{root} was encoded with {difference}.{also}\nUse another --output, or {way_out}{stop}")


class _Content(str):
    """A model, as a message names it."""


def _named(pins: Mapping[str, Any]) -> dict[str, _Content]:
    return {key: _Content(f"{pin['name']} (content {pin['sha256'][:12]})") for key, pin in pins.items()}


def _is_open(key: str, value: Any) -> bool:
    return is_decided_by_rank(key) and value in (None, "auto")


def _model_of(facts: Facts) -> Any:
    model = as_json(getattr(facts.settings.table, "model", None))
    return without_credentials(model) if isinstance(model, str) else model


def _recipe(job: Job, encoders: Mapping[str, Facts]) -> dict[str, Any]:
    recipe = job.recipe()
    for facts in encoders.values():
        recipe |= {f"{facts.settings.where}.{key}": value for key, value in facts.decided.items()}
    recipe |= {"input.join": True} if job.join.join else {}  # Its place may change, and its content is input.
    return recipe | {key: f"sha256:{files.sha256}" for key, files in _files(encoders).items()}


def _files(encoders: Mapping[str, Facts]) -> dict[str, ModelFiles]:
    """By the key that names them."""
    return {f"{facts.settings.where}.{key}": files for facts in encoders.values() for key, files in facts.files.items()}


def _same(key: str, ours: Any, theirs: Any) -> bool:
    """1 equals 1.0 only as a value, and NaN equals itself only as text."""
    if is_hashed(ours) != is_hashed(theirs):
        return hashed(key, theirs) == ours if is_hashed(ours) else hashed(key, ours) == theirs
    return bool(ours == theirs) or json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)


def _table(kind: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {"type": kind} | {key: as_json(value) for key, value in keys.items() if value is not None}
