"""A job file as validated parts."""

import os
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any

from shardencode import encoders, sinks, sources
from shardencode.encoders.base import Encoder
from shardencode.encoders.custom import load_class
from shardencode.errors import UsageError, suggest
from shardencode.fields import Field, is_output, parse_fields
from shardencode.jobfile import SAME_AS_INPUT, JobFile
from shardencode.options import build, keys_of, recipe_of
from shardencode.run_options import RunOptions
from shardencode.sinks.base import Schema, Sink
from shardencode.sinks.members import file_name
from shardencode.sources.base import Source

_TABLES = ("input", "encoders", "output", "run", "slurm")
_RESERVED = ("input", "job", "encoder")


@dataclass(frozen=True)
class Job:
    file: JobFile
    source: Source
    encoders: dict[str, Encoder]
    sink: Sink
    fields: list[Field]
    run: RunOptions
    code_hashes: dict[str, str]

    @property
    def references(self) -> list[str]:
        return list(dict.fromkeys(reference for field in self.fields for reference in field.references))

    @property
    def needs_gpu(self) -> bool:
        return any(encoder._needs_gpu for encoder in self.encoders.values())

    def wanted(self, encoder: str) -> set[str]:
        """The outputs of this encoder that are stored."""
        return {r.partition(".")[2] for r in self.references if is_output(r) and r.partition(".")[0] == encoder}

    def recipe(self, *, defaults: bool = False) -> dict[str, Any]:
        """The settings that change values. The hashes of the models are added when those are fetched."""
        parts = {"input": self.source, **{f"encoders.{n}": e for n, e in self.encoders.items()}, "output": self.sink}
        recipe: dict[str, Any] = {}
        for where, part in parts.items():
            if not defaults:
                recipe[f"{where}.type"] = self.type_of(where)
            recipe |= recipe_of(part, where, defaults=defaults)
        if not defaults:
            recipe |= {f"encoders.{name}.code_hash": code for name, code in self.code_hashes.items()}
            for field in self.fields:
                entry = {
                    key: value for key, value in asdict(field).items() if key != "name" and value not in (None, {})
                }
                recipe[f'output.fields."{field.name}"'] = entry if len(entry) > 1 else field.value
        return recipe

    def type_of(self, where: str) -> str:
        section, _, name = where.partition(".")
        table = self.file.section(section)
        # Of a user's encoder only the class name counts, because its file may move.
        return str((table[name] if name else table).get("type", "webdataset")).rpartition(":")[2]


def build_job(file: JobFile) -> Job:
    for name in file.table.keys() - set(_TABLES):
        raise UsageError(f"unknown table {name} in {file.name}. {suggest(name, _TABLES)}")
    source, sink = build_source(file), build_sink(file)
    built, code_hashes = {}, {}
    for name in file.section("encoders"):
        built[name], code_hash = _build_encoder(file, name)
        if code_hash:
            code_hashes[name] = code_hash
    fields = _fields(file.section("output"), built)
    sink.bind(Schema(fields, source.unique_keys))
    job = Job(file, source, built, sink, fields, build(RunOptions, file.section("run"), "run"), code_hashes)
    _check_references(job)
    return job


def build_source(file: JobFile) -> Source:
    return _build_part(sources, file.section("input"), "input", file.droppable.get("input", ()))


def build_sink(file: JobFile) -> Sink:
    table = {key: value for key, value in file.section("output").items() if key not in ("fields", "per_encoder")}
    if table.get("path") == SAME_AS_INPUT:
        table["path"] = build_source(file).store.root
    return _build_part(sinks, table, "output", file.droppable.get("output", ()))


def _build_part(package: ModuleType, table: dict[str, Any], where: str, droppable: Collection[str]) -> Any:
    kind = str(table.get("type", "webdataset"))
    if kind not in package.TYPES:
        raise UsageError(f'{where}.type = "{kind}" is unknown. {suggest(kind, package.TYPES)}')
    module, _, name = package.TYPES[kind].partition(":")
    part = getattr(import_module(f"{package.__name__}.{module}"), name)
    return build(part, {key: value for key, value in table.items() if key != "type"}, where, droppable)


def _build_encoder(file: JobFile, name: str) -> tuple[Encoder, str | None]:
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
        return _build_part(encoders, table, where, droppable), None
    if ".py:" in table["type"]:
        table["type"] = os.path.abspath(os.path.expanduser(table["type"]))
    encoder, code_hash = load_class(table["type"], file.code, where)
    settings = {key: value for key, value in table.items() if key not in ("type", "code_hash")}
    return build(encoder, settings, where, droppable), str(table.get("code_hash", code_hash))


def _fields(output: dict[str, Any], built: dict[str, Encoder]) -> list[Field]:
    table = output.get("fields") or {
        f"{name}.{out}": f"{name}.{out}" for name, encoder in built.items() for out in encoder._usual_outputs()
    }
    if not isinstance(table, dict) or not table:
        raise UsageError(
            "the job stores nothing. Add an [encoders.NAME] table, or list what to store in [output.fields]."
        )
    fields = list(parse_fields(table))
    if output.get("per_encoder", False) is False or not output.get("fields"):
        return fields
    if output["per_encoder"] is not True:
        raise UsageError("output.per_encoder must be true or false.")
    return [
        replace(field, name=f"{name}/{field.name}", value=re.sub(r"^encoder\.", f"{name}.", field.value))
        for name in built
        for field in fields
    ]


def _check_references(job: Job) -> None:
    known = {"job.created"}
    for name, encoder in job.encoders.items():
        known |= {f"{name}.{out}" for out in (*encoder.outputs, *keys_of(encoder).keys() & {"model"})}
    for reference in job.references:
        if reference not in known and not re.fullmatch(r"input\..+", reference):
            raise UsageError(
                f'output.fields names "{reference}", which is neither an encoder\'s output nor input.FIELD. '
                + suggest(reference, known)
            )
    for name, encoder in job.encoders.items():
        if not job.wanted(name):
            example = f"{name}.{encoder.outputs[0]}"
            raise UsageError(f'nothing of encoders.{name} is stored. Add "{example}" = "{example}" to [output.fields].')
        if job.wanted(name) & encoder._row_counts().keys() and not job.sink.takes_trimmed:
            raise UsageError(
                f"encoders.{name}.trim gives rows of different lengths, which this output.type cannot hold."
            )
    if len({file_name(field).lower() for field in job.fields}) < len(job.fields):
        raise UsageError("two of output.fields would get the same file name. Rename one.")
