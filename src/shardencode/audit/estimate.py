"""The price of a whole job, from a dry run of a part of it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardencode.pipeline.rank import Outcome
from shardencode.planning.preparation import Prepared
from shardencode.text import count_text, size_text, time_text

_STAGES = {
    "read": "reading the input",
    "prepare": "decoding and resizing",
    "encode": "the encoders",
    "write": "serialising",
}


def price_lines(prepared: Prepared, outcome: Outcome, nodes: int, ranks: int) -> Iterator[str]:
    runs = outcome.runs
    measured = sum(run.position * run.shard.size for run in runs)
    scale = sum(shard.size for shard in prepared.plan) / measured if measured else 1
    samples = outcome.written * scale
    rate = outcome.steady_rate or outcome.written / outcome.seconds
    seconds, on_cpu = samples / rate, outcome.device == "cpu"
    rounds = -(-len(prepared.plan) // ranks)

    yield f"The whole job, from {count_text(outcome.written, 'sample')} at {rate:,.1f} samples/s on {outcome.device}:"
    yield f"  samples    about {samples:,.0f} in {count_text(len(prepared.plan), 'shard')}"
    yield f"  compute    {seconds / 3600:,.{2 if seconds < 36_000 else 0}f} GPU-hours" + (
        ", with this CPU in place of each GPU" if on_cpu else ""
    )
    wall = time_text(seconds / len(prepared.plan) * rounds)
    yield f"  wall time  {wall} on {count_text(nodes, 'node')} ({count_text(ranks, 'rank')})"
    total = outcome.stored_bytes * scale
    yield f"  output     {size_text(total)}" + (f" ({total / 1e12:.2g} TB)" if total < 1e12 else "")
    by_field = sum((run.field_bytes for run in runs), Counter[str]())
    for name, size in by_field.most_common():
        yield f"    {size_text(size * scale):>9}  {name}"
    if (rest := outcome.stored_bytes - by_field.total()) > 0:
        yield f"    {size_text(rest * scale):>9}  headers, padding and formatting"

    busy = {stage: sum(run.seconds[stage] for run in runs) for stage in _STAGES}
    busy["prepare"] /= max(outcome.workers, 1)
    shares = ", ".join(f"{stage} {min(spent / outcome.seconds, 1):.0%}" for stage, spent in busy.items())
    yield f"  limit      {_STAGES[max(busy, key=busy.__getitem__)]} (time busy: {shares})"
    paths = {
        name: " and ".join(sorted({run.kernels["kernels"][name] for run in runs if run.written}))
        for name in prepared.job.encoders
    }
    if paths:
        yield "  kernels    " + ", ".join(f"{name} {path}" for name, path in paths.items())
    yield from _compact_lines(prepared, outcome, by_field, scale)
    unmeasured = ["uploading", "many ranks sharing the network and the disk", "time in the queue", "loading the models"]
    if on_cpu:
        unmeasured.append("a GPU")
    if not outcome.steady_rate:
        unmeasured.append("the rate after warm-up (one batch only)")
    yield f"Not measured: {', '.join(unmeasured)}."


def _compact_lines(prepared: Prepared, outcome: Outcome, by_field: Counter[str], scale: float) -> Iterator[str]:
    job, saved, settings = prepared.job, 0.0, []
    forms = next(run.forms for run in outcome.runs if run.written)
    for field in job.fields:
        name, _, out = field.value.partition(".")
        if not field.is_array or name not in job.encoders:
            continue
        shape, item = forms[field.name]["shape"], np.dtype(forms[field.name]["dtype"]).itemsize
        tokens = sum(run.tokens[name] for run in outcome.runs)
        fits_16_bits = prepared.manifest["encoders"][name].get("codebook_size", 1 << 16) <= 1 << 15
        if out == "states" and tokens and shape[0] > 0 and job.sink.takes_trimmed:
            saved += by_field[field.name] - tokens * shape[-1] * 2
            settings += [f"encoders.{name}.trim=true", f"encoders.{name}.dtype=float16"]
        elif out == "codes" and item > 2 and fits_16_bits:
            saved += by_field[field.name] * (1 - 2 / item)
            settings.append(f"encoders.{name}.dtype=int16")
    if settings:
        compact = outcome.stored_bytes - saved
        yield (
            f"  compact    {size_text(compact * scale)}, {outcome.stored_bytes / compact:.1f} times smaller, saving "
            f"{size_text(saved * scale)}, with"
        )
        yield "             " + " ".join(f"--set {setting}" for setting in settings)
