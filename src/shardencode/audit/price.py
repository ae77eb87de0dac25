"""The price of a whole job, from a dry run of a part of it."""

import math
from collections import Counter
from collections.abc import Iterator

from shardencode.audit.buckets import bucket_use
from shardencode.encoders.offload import BATCH_BYTES
from shardencode.pipeline.bottleneck import WAITS, bottleneck, shares, totals
from shardencode.pipeline.outcome import Committed, Outcome
from shardencode.planning.setup import Setup
from shardencode.wording import amounts_text, count_text, printable, size_text, time_text


def price_lines(setup: Setup, outcome: Outcome, runs: list[Committed], nodes: int, ranks: int) -> Iterator[str]:
    measured = sum(run.position * run.shard.size for run in runs)
    scale = sum(shard.size for shard in setup.plan) / measured if measured else 1
    samples = outcome.written * scale
    rate = outcome.steady_rate or outcome.written / outcome.seconds
    seconds, on_cpu = samples / rate, outcome.device == "cpu"
    rounds = -(-len(setup.plan) // ranks)

    yield f"The whole job, from {count_text(outcome.written, 'sample')} at {rate:,.1f} samples/s on {outcome.device}:"
    yield f"  samples    about {samples:,.0f} in {count_text(len(setup.plan), 'shard')}"
    for name, count in outcome.filtered.most_common():
        share = count / sum(run.receipt["read"] for run in runs)
        yield f"    and about {count * scale:,.0f} filtered by {printable(name)}, which is {share:.1%} of the input"
    if not setup.job.fields:  # A selection costs nothing.
        return
    yield f"  compute    {seconds / 3600:,.{2 if seconds < 36_000 else 0}f} GPU-hours" + (
        ", with this CPU in place of each GPU" if on_cpu else ""
    )
    if outcome.amounts:
        yield f"    for about {amounts_text(outcome.amounts, scale)}"
        words, amount = min(outcome.amounts.items())
        yield f"    which is {amount * scale / seconds:,.2f} {words} in each second of compute"
    wall = time_text(seconds / len(setup.plan) * rounds)
    yield f"  wall time  {wall} on {count_text(nodes, 'node')} ({count_text(ranks, 'rank')})"
    total = outcome.stored_bytes * scale
    yield f"  output     {size_text(total)}"
    by_field = sum((Counter(run.receipt["field_bytes"]) for run in runs), Counter[str]())
    for name, size in by_field.most_common():
        errors = [error for run in runs if (error := run.receipt.get("q8_errors", {}).get(name)) is not None]
        lost = f", as q8 with a measured error of {sum(errors) / len(errors):.2%}" if errors else ""
        yield f"    {size_text(size * scale):>9}  {name}{lost}"
    if (rest := outcome.stored_bytes - by_field.total()) > 0:
        yield f"    {size_text(rest * scale):>9}  headers, padding and formatting"

    yield from _time_lines(setup, outcome, runs)
    yield from _memory_lines(setup, outcome)
    yield from _bucket_lines(setup, outcome, runs)
    yield from _compact_lines(setup, outcome, runs, by_field, scale)
    unmeasured = ["uploading", "many ranks sharing the network and the disk", "time in the queue", "loading the models"]
    if on_cpu:
        unmeasured.append("a GPU")
    if not outcome.steady_rate:
        unmeasured.append("the rate after warm-up (one batch only)")
    yield f"Not measured: {', '.join(unmeasured)}."


def _time_lines(setup: Setup, outcome: Outcome, runs: list[Committed]) -> Iterator[str]:
    waits = totals(run.receipt["waits"] for run in runs)
    waited = [f"{WAITS[name]} {share:.0%} of the time" for name, share in shares(waits).items() if share >= 0.01]
    yield f"  limit      {bottleneck(waits)}" + (f" ({'; '.join(waited)})" if waited else "")
    if not setup.encoders:
        return
    seconds = totals(run.receipt["encoder_seconds"] for run in runs)
    each = (f"{name} {1000 * spent / outcome.written:,.2f} ms" for name, spent in seconds.items())
    yield f"  encoders   {', '.join(each)} a sample"
    paths = {
        name: sorted({run.receipt["kernels"][name] for run in runs if run.receipt["written"]})
        for name in setup.encoders
    }
    yield "  kernels    " + ", ".join(f"{name} {' and '.join(ran)}" for name, ran in paths.items())


def _memory_lines(setup: Setup, outcome: Outcome) -> Iterator[str]:
    if outcome.device_bytes is not None:
        yield f"  GPU memory {size_text(outcome.device_bytes)} at most, measured, for weights and batches"
    elif weights := sum(facts.gpu_weight_bytes() for facts in setup.encoders.values()):
        own = [name for name, facts in setup.encoders.items() if facts.settings.is_opaque]
        unknown = " and ".join(["batches", *own])
        yield f"  GPU memory {size_text(weights)} for the weights, calculated, and more for {unknown}"
        if weights > BATCH_BYTES:
            yield f"             a card of under {size_text(weights + BATCH_BYTES)} needs offload, which is the default"


def _bucket_lines(setup: Setup, outcome: Outcome, runs: list[Committed]) -> Iterator[str]:
    use = bucket_use((run.receipt.get("buckets", {}), run.receipt.get("cropped", {})) for run in runs)
    for name, own in use.items():
        yield f"  buckets    {name}, as {own.axes_text()}; {own.cropped_text()}"
        for shape, count in own.tallest_first().items():
            yield f"    {count / outcome.written:>9.1%}  {shape}"
    if use:
        batches = sum(run.receipt.get("batches", 0) for run in runs)
        yield f"  batches    {outcome.written / batches / setup.job.run.batch_size:.0%} full"


def _compact_lines(
    setup: Setup, outcome: Outcome, runs: list[Committed], by_field: Counter[str], scale: float
) -> Iterator[str]:
    job, saved, settings = setup.job, 0.0, []
    forms = next(run.receipt["fields"] for run in runs if run.receipt["written"])
    for field in job.fields:
        name, _, out = field.value.partition(".")
        saving = setup.encoders[name].savings.get(out) if name in job.encoders else None
        if saving is None or (saving.row_count and not job.sink.takes_shapes) or forms[field.name].get("q8"):
            continue
        shape, rows = forms[field.name]["shape"], outcome.written
        if saving.row_count:
            shape, rows = shape[1:], sum(run.row_totals[f"{name}.{saving.row_count}"] for run in runs)
        if (less := by_field[field.name] - rows * math.prod(shape) * saving.item_bytes) > 0:
            saved += less
            settings += [f"encoders.{name}.{key}={value}" for key, value in saving.settings.items()]
    if settings:
        compact = outcome.stored_bytes - saved
        yield (
            f"  compact    {size_text(compact * scale)}, {outcome.stored_bytes / compact:.1f} times smaller, saving "
            f"{size_text(saved * scale)}, with"
        )
        yield "             " + " ".join(f"--set {setting}" for setting in settings)
