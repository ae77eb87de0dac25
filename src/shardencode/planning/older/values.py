"""Whether an output of an older format can go on, which it does if today's code gives the values that it holds."""

import contextlib
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from shardencode.encoders.contract import Facts
from shardencode.errors import BadSample, ShardFailed, UsageError, first_line
from shardencode.job import Job
from shardencode.ledger.records import Manifest, Receipt
from shardencode.ledger.state import FORMAT, Receipts
from shardencode.media.colour import OTHER_PROFILE
from shardencode.output import Output, migration
from shardencode.planning.changes import Comparison, compare
from shardencode.planning.input import Input
from shardencode.planning.recipe import check_recipe, other_recipe
from shardencode.planning.refiltering import with_filters_of
from shardencode.sample import Record, Sample, passed_through
from shardencode.shard import Shard
from shardencode.sources.base import Records, Restart
from shardencode.storage import in_parallel
from shardencode.wording import count_text, some

log = logging.getLogger(__name__)


_MOST_BYTES = 256 << 20  # Of finished shards' input, which is read again. It is at least one shard.


def carried_over(
    job: Job, encoders: Mapping[str, Facts], ours: Manifest, input: Input, comparison: Comparison, receipts: Receipts
) -> Manifest:
    """Its manifest in today's format, or a refusal. Nothing is written."""
    output = Output(job.sink)
    stored = with_filters_of(job, output.manifest)
    names = [name.path for names in receipts.by_number.values() for name in names if name.written]
    log.info("checking whether this release gives the values of shardencode %s, which began it", stored["version"])
    sound = filter(None, in_parallel(lambda path: output.ledger.read_if_sound(path, Receipt), names))
    recipe = migration.recipe_that_ran(stored, sound, ours)
    for key, pin in stored["models"].items():
        _, name, part = key.split(".")
        if (files := name in encoders and encoders[name].files.get(part)) and files.has_content_of(pin):
            recipe[key] = ours["recipe"][key]
    if job.source.apply_icc and not recipe["input.apply_icc"] and _has_no_profiles(job, input, comparison, receipts):
        recipe["input.apply_icc"] = True
    check_recipe(stored | {"recipe": recipe}, job, encoders)

    ran = {key: recipe[key] for name in encoders if recipe[key := f"encoders.{name}.precision"] != "auto"}
    for difference in migration.other_values(stored, _configs(encoders)) if names else ():
        raise _refusal(output, difference)
    published = {name: each | {"model": stored["encoders"][name]["model"]} for name, each in ours["encoders"].items()}
    kept: Any = {key: value for key, value in stored.items() if key in ("created", "version", "input", "index_prefix")}
    return ours | kept | {"recipe": ours["recipe"] | ran, "encoders": published}


def refuse_other_precision(job: Job, encoders: Mapping[str, Facts], stored: Manifest, *, is_rank: bool) -> None:
    """A rank would refuse too, but only once the manifest is one that the older release cannot go on with."""
    device_type = _device_type(job, is_rank=is_rank)
    for facts in encoders.values():
        key = f"{facts.settings.where}.precision"
        if stored["recipe"][key] not in ("auto", facts.settings.precision):
            possible = [facts.precision_on(device_type)] if device_type else [facts.gpu_precision, "fp32"]
            if stored["recipe"][key] not in possible:
                raise other_recipe(job.sink.store.root, [key], stored["recipe"], {key: possible[0]})


def _device_type(job: Job, *, is_rank: bool) -> str | None:
    """None where it is left to other machines, as on a login node."""
    if not job.needs_gpu or job.run.device != "auto":
        return "cuda" if job.needs_gpu and "cuda" in job.run.device else "cpu"
    if not is_rank:
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _has_no_profiles(job: Job, input: Input, comparison: Comparison, receipts: Receipts) -> bool:
    """Whether all of the finished shards' pictures are seen to be sRGB. A large output is not read."""
    shards = [comparison.touched.get(shard.number, shard) for shard in comparison.plan if receipts.has_samples(shard)]
    if sum(shard.size for shard in shards) > _MOST_BYTES or comparison.unreachable or any(s.absent for s in shards):
        return False
    decoding = replace(job.source, apply_icc=False).decoding(job.run)
    with contextlib.suppress(ShardFailed):
        for record in (each for shard in shards for each in input.read(shard, job.run, Counter())):
            if isinstance(record, Record):
                sample = Sample(record, decoding)
                with contextlib.suppress(BadSample):
                    if sample.image and OTHER_PROFILE in sample.notes:
                        return False
        return True
    return False


def refuse_other_samples(
    job: Job, encoders: Mapping[str, Facts], input: Input, comparison: Comparison, receipts: Receipts
) -> None:
    """Compare the splits of all shards with a new output's, and read an even spread of the finished ones again."""
    output, source = Output(job.sink), job.source
    present = [shard for shard in comparison.plan if not shard.absent and shard.number not in comparison.unreachable]
    splits: dict[str, set[str]] = defaultdict(set)  # By file.
    for shard in compare([], input.plan([], output.root), Receipts()).plan if present and not input.base else ():
        for file in source.files_of(shard) if not shard.absent else ():
            splits[file.entry.name].add(shard.split)
    planned = [comparison.before[shard.number] for shard in present if shard.number in comparison.before]
    for shard in planned if len({*(shard.split for shard in planned), *chain(*splits.values())}) > 1 else ():
        for name in (file.entry.name for file in source.files_of(shard)):
            if shard.split not in splits.get(name, {shard.split}):
                raise _refusal(output, f"{name} was of the split {shard.split}, and not of {some(splits[name])}")

    finished = [shard for shard in present if receipts.has_samples(shard) and shard.number not in comparison.touched]
    for shard in finished[:: 1 + sum(shard.size for shard in finished) // _MOST_BYTES]:
        receipt = output.ledger.read_if_sound(receipts.of(shard)[0].path, Receipt)
        if not receipt or receipt.get("adopted"):
            continue
        with contextlib.suppress(ShardFailed):  # A damaged shard is for `verify`, and tells nothing of the others.
            records = _checked(job, input.read(shard, job.run, Counter()), output, _configs(encoders))
            if not receipts.current(shard):  # Its input has changed, so other samples prove nothing.
                deque(records, 0)
            elif difference := _difference(job, records, output, shard, receipt):
                raise _refusal(output, difference)


@contextlib.contextmanager
def naming_the_release(stored: Manifest | None) -> Iterator[None]:
    """For a refusal of the input, whose cause may be that we read it otherwise."""
    try:
        yield
    except UsageError as error:
        if stored is None or stored["format"] == FORMAT:
            raise
        hint = f"If the input is as it was, shardencode {stored['version']} read it otherwise, and only that can go on."
        raise UsageError(f"{error}\n{hint}") from None


def _refusal(output: Output, difference: str) -> UsageError:
    return UsageError(
        f"{output.root} was begun by shardencode {output.manifest['version']}, in which {difference}.\n"
        "Going on would mix two kinds of values. Use another --output, or finish it with that release."
    )


def _configs(encoders: Mapping[str, Facts]) -> migration.Configs:
    names = {"model": "config.json", "tokenizer": "tokenizer_config.json"}
    return {
        name: {key: facts.files[key].config(names[key]) for key in names if key in facts.files}
        for name, facts in encoders.items()
    }


def _checked(job: Job, records: Records, output: Output, configs: migration.Configs) -> Records:
    """Refuse at a sample that was misread, or of whose two captions one was taken unasked."""
    captions, decoding = [read.fields for read in job.reads if read.kind == "text"], job.source.decoding(job.run)
    for record in records:
        if isinstance(record, Record):
            if fault := migration.misread(output.manifest, record.fields, configs):
                raise _refusal(output, f"{fault}, as in {record.key}")
            sample = Sample(record, decoding)
            try:
                with contextlib.suppress(BadSample):
                    _ = [sample.decoder("text", fields).value for fields in captions]
            except UsageError as error:
                raise _refusal(output, f"a choice was made unasked: {first_line(error).rstrip('.')}") from None
        yield record


def _difference(job: Job, records: Records, output: Output, shard: Shard, receipt: Receipt) -> str | None:
    """Between today's reading and the shard's keys, with the text and the numbers that it took from the input."""
    fields = [field for field in job.fields if field.value.startswith("input.") and not field.add]
    fields = [field for field in fields if field.dtype or receipt["fields"][field.name]["kind"] == "text"]
    stored = list(output.samples(shard, receipt, [field.name for field in fields]))
    left_out = output.left_out(receipt) - {key for key, _ in stored}
    today: list[tuple[str, list[Any]]] = []
    decoding = job.source.decoding(job.run)
    for record in records:
        if isinstance(record, Restart):
            today.clear()
        elif record.key not in left_out and not record.problem and not record.filtered:
            sample = Sample(record, decoding)
            try:
                today.append((record.key, [passed_through(sample, f.value, f.dtype, f.default) for f in fields]))
            except BadSample as bad:
                return f"{record.key} was stored, which is now a bad sample ({bad})"
    if len(today) != len(stored):
        return f"the shard {shard.name} had {count_text(len(stored), 'sample')}, and not {len(today):,}"
    for (key, values), (old_key, row) in zip(today, stored, strict=True):
        if key != old_key and job.sink.stores_keys():
            return f"{old_key} was stored in the place of {key}"
        for field, value in zip(fields, values, strict=True):
            if isinstance(value, str | np.ndarray) and not _is_equal(value, row[field.name]):
                return f"{field.name} of {key} was {str(row[field.name])[:80]!r}, and not {str(value)[:80]!r}"
    return None


def _is_equal(now: str | np.ndarray, was: Any) -> bool:
    if isinstance(now, str):
        return now.encode("utf-8", "replace") == (
            was if isinstance(was, bytes) else str(was).encode("utf-8", "replace")
        )
    return np.array_equal(now, was, equal_nan=True)
