"""Validating a job file, and building a `Job` of it."""

import copy
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib import import_module
from types import MappingProxyType, ModuleType
from typing import Any

from shardencode import encoders, sinks, sources
from shardencode.encoders.contract import EncoderSettings
from shardencode.encoders.user import user_settings
from shardencode.errors import UsageError
from shardencode.job.fields import parse_fields
from shardencode.job.file import SAME_AS_INPUT, JobFile
from shardencode.job.filters import parse_filters
from shardencode.job.job import Job
from shardencode.options import RunOptions, UnknownKey, build, keys_of, show
from shardencode.sinks.base import Schema, Sink
from shardencode.sinks.fields import Field, is_output
from shardencode.sinks.members import WITHOUT_BFLOAT16, file_name, format_of
from shardencode.sinks.selection import SelectionSink
from shardencode.sources.base import Source
from shardencode.sources.join.tables import JoinOptions
from shardencode.storage import Location, absolute
from shardencode.wording import suggest

_TABLES = ("input", "filters", "encoders", "output", "run", "slurm")
_OF_ANY_OUTPUT = ("fields", "per_encoder", "extends")
_RESERVED = ("input", "job", "encoder")


def build_job(file: JobFile, findings: Mapping[str, Any] | None = None) -> Job:
    """`findings` has what each encoder that `must_discover` has found, once that is known."""
    file = copy.deepcopy(file)
    for name in file.table.keys() - set(_TABLES):
        raise UsageError(f"unknown table {name} in {file.name}. {suggest(name, _TABLES)}")
    source, sink = build_source(file), build_sink(file)
    built = {name: _build_encoder(file, name) for name in file.section("encoders")}
    built |= {name: replace(built[name], findings=found) for name, found in (findings or {}).items()}
    built = {name: encoder.beside(built.values()) for name, encoder in built.items()}
    filters = tuple(parse_filters(file.section("filters")))
    reads = [read for each in built.values() for read in each.reads()] + [r for each in filters for r in each.reads]
    source = replace(source, reads=tuple(reads))  # So far as they decide the kind of a sample's own file.
    built = {name: encoder.for_input(source, source.kind) for name, encoder in built.items()}
    built = {name: _with_leader(encoder, built) for name, encoder in built.items()}
    join, extends = build_join(file), extends_of(file)
    if extends and filters and not (built or file.section("output").get("fields")):
        fields, sink = [], build(SelectionSink, sink.access(), "output")
    else:
        fields = [_with_format(field, built, sink) for field in _fields(file.section("output"), built)]
    built = {name: _with_dtype(name, encoder, fields) for name, encoder in built.items()}
    sink = sink.bound_to(Schema(fields, source.unique_keys, source.encoding))
    run = build(RunOptions, file.section("run"), "run")
    job = Job(file.name, file, source, MappingProxyType(built), sink, tuple(fields), run, filters, join, extends)
    _check_references(job)
    return replace(job, source=replace(source, reads=job.reads, run=run, has_join=bool(join.join)))


def build_source(file: JobFile) -> Source:
    table = {key: value for key, value in file.section("input").items() if key not in keys_of(JoinOptions)}
    return _build_part(sources, table, "input", file.droppable.get("input", ()))


def build_join(file: JobFile) -> JoinOptions:
    return build(JoinOptions, {k: v for k, v in file.section("input").items() if k in keys_of(JoinOptions)}, "input")


def extends_of(file: JobFile) -> str | None:
    path = file.section("output").get("extends")
    return None if path is None else absolute(build(Location, {"path": path}, "output.extends").path)


def build_sink(file: JobFile) -> Sink:
    table = {key: value for key, value in file.section("output").items() if key not in _OF_ANY_OUTPUT}
    if table.get("path") == SAME_AS_INPUT:
        table["path"] = build_source(file).store.root
    return _build_part(sinks, table, "output", file.droppable.get("output", ()))


def _build_part(package: ModuleType, table: dict[str, Any], where: str, droppable: Collection[str]) -> Any:
    kind = str(table.get("type", "webdataset"))
    if kind not in package.TYPES:
        raise UsageError(f'{where}.type = "{kind}" is unknown. {suggest(kind, package.TYPES)}')
    keys = {key: value for key, value in table.items() if key != "type"}
    if getattr(part := class_of(package, kind), "takes_any_key", False):
        others = {key: keys.pop(key) for key in sorted(keys.keys() - keys_of(part).keys() - set(droppable))}
        return replace(build(part, keys, where, droppable), other_keys=others)
    try:
        return build(part, keys, where, droppable)
    except UnknownKey:
        fitting = [other for other in package.TYPES if keys.keys() <= keys_of(class_of(package, other)).keys()]
        if "type" in table or not fitting:
            raise
        foreign = next(key for key in keys if key not in keys_of(class_of(package, kind)))
        raise UsageError(
            f'{where}.type is not set, so it is "{kind}", which has no key {foreign}.\n'
            f"Set {where}.type = {' or '.join(map(show, fitting))}."
        ) from None


def class_of(package: ModuleType, kind: str) -> Any:
    module, _, name = package.TYPES[kind].partition(":")
    return getattr(import_module(f"{package.__name__}.{module}"), name)


def _build_encoder(file: JobFile, name: str) -> EncoderSettings:
    table, where = file.section("encoders")[name], f"encoders.{name}"
    if not re.fullmatch(r"[A-Za-z]\w*(-\w+)*", name, re.ASCII) or name in _RESERVED:
        raise UsageError(f"an encoder cannot be named {name!r}. Use letters, digits and _, and not input or job.")
    if not isinstance(table, dict) or "type" not in table:
        others = [other for other in file.section("encoders") if other != name]
        raise UsageError(
            f"{where} has no type. A new encoder needs one of {', '.join(encoders.TYPES)}, or my_file.py:MyEncoder."
            + (f"\nIf it is one of the job's: {suggest(name, others)}" if others else "")
        )
    droppable = file.droppable.get(where, ())
    if ":" not in str(table["type"]):
        return _build_part(encoders, table, where, droppable)
    if ".py:" in table["type"]:
        table["type"] = os.path.abspath(os.path.expanduser(table["type"]))
    return user_settings(table, file.code, where, droppable)


def _with_leader(encoder: EncoderSettings, built: dict[str, EncoderSettings]) -> EncoderSettings:
    if not (name := encoder.leader):
        return encoder
    if str(name) not in built or built[name].leader:
        cause = "has same_view_as itself" if str(name) in built else "is no encoder of this job"
        choices = [other for other, settings in built.items() if not settings.leader]
        raise UsageError(f"{encoder.where}.same_view_as names {name}, which {cause}. {suggest(str(name), choices)}")
    return encoder.led_by(built[name])


def _fields(output: dict[str, Any], built: dict[str, EncoderSettings]) -> list[Field]:
    table = output.get("fields") or {f"{name}.*": f"{name}.*" for name in built}
    if not isinstance(table, dict) or not table:
        raise UsageError(
            "the job stores nothing. Add an [encoders.NAME] table, or list what to store in [output.fields]."
        )
    fields = list(parse_fields(dict(each for entry in table.items() for each in _expanded(*entry, built))))
    if output.get("per_encoder", False) is False or not output.get("fields"):
        return fields
    if output["per_encoder"] is not True:
        raise UsageError("output.per_encoder must be true or false.")
    return [
        replace(field, name=f"{name}/{field.name}", value=re.sub(r"^encoder\.", f"{name}.", field.value))
        for name in built
        for field in fields
    ]


def _expanded(name: str, value: Any, built: dict[str, EncoderSettings]) -> list[tuple[str, Any]]:
    """ENCODER.* stands for its usual outputs, each under its own name."""
    encoder, _, rest = name.partition(".")
    if not (rest == "*" and value == name and encoder in built):
        return [(name, value)]
    return [(f"{encoder}.{out}",) * 2 for out in built[encoder].usual_outputs()]


def _with_dtype(name: str, encoder: EncoderSettings, fields: list[Field]) -> EncoderSettings:
    """Where a file cannot hold bfloat16, float32 holds the same values."""
    own = (field for field in fields if field.value.partition(".")[0] == name and is_output(field.value))
    holds_any = all(field.format or format_of(field.name) in ("pth", "pt") for field in own)
    return replace(encoder, dtype="float32") if encoder.keeps_dtype and not (encoder.dtype or holds_any) else encoder


def _with_format(field: Field, built: dict[str, EncoderSettings], sink: Sink) -> Field:
    name, _, out = field.value.partition(".")
    is_bfloat16 = is_output(field.value) and name in built and built[name].dtype == "bfloat16"
    is_bfloat16 = is_bfloat16 and out not in built[name].integer_outputs
    form = format_of(field.name) if sink.has_file_formats else None
    if is_bfloat16 and form in (None, *WITHOUT_BFLOAT16):
        raise UsageError(
            f"encoders.{name}.dtype is bfloat16, which {field.name if form else 'this output.type'} cannot hold.\n"
            'Store it as .safetensors or .pth, with output.type = "webdataset" or "files", or choose float16.'
        )
    is_as_computed = is_output(field.value) and name in built and built[name].keeps_dtype and not built[name].dtype
    is_bfloat16 = is_bfloat16 or (is_as_computed and form not in (None, *WITHOUT_BFLOAT16))
    is_safetensors = form == "safetensors" or (is_bfloat16 and form not in ("pth", "pt"))
    return replace(field, format="safetensors") if field.is_array and is_safetensors else field


def _check_references(job: Job) -> None:
    if ranking := next((each for each in job.filters if each.top and not job.extends), None):
        raise UsageError(
            f"{ranking.where}.top is a share of a finished output, and this job has no output.extends.\n"
            f"Store {ranking.field} with a first job and extend that output, or use min."
        )
    known = {"job.created"}
    for name, encoder in job.encoders.items():
        known |= {f"{name}.{out}" for out in (*encoder.outputs, *keys_of(encoder.table).keys() & {"model"})}
    undiscovered = [name for name, encoder in job.encoders.items() if encoder.must_discover and not encoder.findings]
    for reference in job.references:
        owner, _, rest = reference.partition(".")
        if reference not in known and not (rest and owner in ("input", *undiscovered)):
            raise UsageError(
                f'output.fields names "{reference}", which is neither an encoder\'s output nor input.FIELD. '
                + suggest(reference, known)
            )
    for name, encoder in job.encoders.items():
        if not job.stored(name):
            example = f"{name}.{encoder.outputs[0]}"
            raise UsageError(f'nothing of encoders.{name} is stored. Add "{example}" = "{example}" to [output.fields].')
        if (varying := job.stored(name) & encoder.varying_axes().keys()) and not job.sink.takes_shapes:
            raise UsageError(
                f"{name}.{min(varying)} has a shape that differs from sample to sample, as with trim, buckets or "
                "all_captions, and this output.type cannot hold that.\n"
                'Use output.type = "webdataset", "parquet" or "files". `export` then makes .npy files of it.'
            )
    if len({file_name(field).lower() for field in job.fields}) < len(job.fields):
        raise UsageError("two of output.fields would get the same file name. Rename one.")
