"""One self-contained HTML page about an output."""

import base64
import contextlib
import io
import itertools
import time
from collections import Counter, defaultdict
from html import escape
from importlib import resources
from typing import Any

import numpy as np
from PIL import Image

from shardencode.audit import charts
from shardencode.audit.status import status
from shardencode.audit.survey import STATES, Survey, spread
from shardencode.errors import BadSample, Error
from shardencode.ledger.records import Receipt
from shardencode.pixels import Pixels
from shardencode.run_options import RunOptions
from shardencode.sample import Record, Sample
from shardencode.text import count_text, printable, size_text, time_text

_MOST_RECEIPTS = 1000
_CODE_SHARDS, _CODE_SAMPLES = 4, 500
_PICTURES = 8
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STAGES = {
    "read": "reading",
    "prepare": "decoding and resizing, a worker",
    "encode": "encoders",
    "write": "serialising and sending",
    "commit": "committing",
}


def report(survey: Survey, label: str | None = None) -> str:
    manifest, state = survey.output.manifest, status(survey)
    receipts = survey.output.ledger.read_all([name.path for _, name in spread(survey.done, _MOST_RECEIPTS)], Receipt)
    samples = state["samples"]
    scale = samples["written"] / max(sum(receipt["written"] for receipt in receipts), 1)
    part = f"From {len(receipts):,} of {len(survey.done):,} receipts." if len(receipts) < len(survey.done) else ""
    size = sum(file["size"] for receipt in receipts for file in receipt["files"]) * scale
    figures = {
        "shards done": f"{len(survey.done):,} of {survey.total:,}",
        "samples written": f"{samples['written']:,}",
        "samples skipped": f"{samples['skipped']:,}",
        "stored": ("about " if part else "") + size_text(size),
    }
    if state["seconds_left"]:
        figures["left"] = time_text(state["seconds_left"])
    legend = "".join(
        f'<span><i class="{s}"></i>{survey.counts[s]:,} {s}</span>' for s in (*STATES, "missing") if survey.counts[s]
    )
    failures = "".join(f"<pre>{escape(failure['cause'])}</pre>" for failure in state["failures"][:20])
    field_bytes = sum((Counter(receipt.get("field_bytes", {})) for receipt in receipts), Counter[str]())
    skips = samples["skipped_by_reason"] | {f"kept: {note}": count for note, count in samples["notes"].items()}
    recipe = "".join(
        f"<tr><td>{escape(key)}</td><td>{escape(str(value))}</td></tr>"
        for key, value in manifest["recipe"].items()
        if value is not None
    )
    body = [
        f"<header><h1>{escape(manifest['job'])}</h1><p>{escape(survey.output.root)}</p></header>",
        f'<p class="label wide">{escape(label)}</p>' if label else "",
        '<div class="figures wide">' + "".join(f"<div><b>{v}</b>{k}</div>" for k, v in figures.items()) + "</div>",
        _section("Shards", f'<p class="legend">{legend}</p>{charts.shard_map(survey.states)}{failures}', wide=True),
        _section("Samples as the encoder saw them", _pictures(survey), wide=True),
        _section("Throughput over time", _over_time(survey, receipts)),
        _section("Throughput by rank", _by_rank(receipts), part),
        _section("Where the time went", _stages(receipts), f"Stages overlap, so the longest is the limit. {part}"),
        _section(
            "Skipped samples, and notes", charts.bars(skips, "{:,.0f}".format), "" if samples["exact"] else "Estimated."
        ),
        _section("Size by field", charts.bars({k: v * scale for k, v in field_bytes.most_common()}, size_text), part),
        _section("Kernels", _kernels(receipts), part),
        _section("Codebook usage", _codebooks(survey)),
        f'<details class="wide"><summary>Recipe</summary><table>{recipe}</table></details>',
    ]
    style = resources.files(__package__).joinpath("report.css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{escape(manifest['job'])}: shardencode report</title>"
        f"<style>{style}</style><main>{''.join(body)}</main></html>"
    )


def _section(title: str, content: str, note: str = "", wide: bool = False) -> str:
    inner = content + (f"<small>{note}</small>" if note else "") if content else "<small>None.</small>"
    return f'<section class="{"wide" if wide else ""}"><h2>{title}</h2>{inner}</section>'


def _over_time(survey: Survey, receipts: list[Receipt]) -> str:
    """Each shard's samples, spread over the time in which it was written."""
    timed = [r for r in receipts if "started" in r and r["finished"] > r["started"]]
    if not timed:
        return ""
    first, last = min(r["started"] for r in timed), max(r["finished"] for r in timed)
    edges = np.linspace(first, last, 61)
    if len(receipts) < len(survey.done):  # The listing has every shard's end, which is smoother than a sample.
        names = [name for _, name in survey.done]
        counts = np.histogram([name.modified for name in names], edges, weights=[name.written for name in names])[0]
    else:
        counts = np.diff([np.interp(edges, (r["started"], r["finished"]), (0, r["written"])) for r in timed]).sum(0)
    rates = counts / (edges[1] - edges[0])
    start = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(first))
    return charts.columns(rates, f"peak {rates.max():,.1f} samples/s", start, f"{time_text(last - first)} later")


def _by_rank(receipts: list[Receipt]) -> str:
    samples, seconds = Counter[str](), defaultdict[str, float](float)
    for receipt in receipts:
        if "seconds" in receipt:
            name = f"rank {receipt['rank'].rpartition('.')[2]} on {receipt['host']}"
            samples[name] += receipt["written"]
            seconds[name] += receipt["finished"] - receipt["started"]
    rates = dict(sorted(((name, samples[name] / max(seconds[name], 1e-6)) for name in samples), key=lambda x: x[1]))
    if len(rates) <= 12:
        return charts.bars(rates, "{:,.1f}/s".format)
    slowest, rate = next(iter(rates.items()))
    top = f"{len(rates)} ranks, up to {max(rates.values()):,.1f} samples/s"
    return charts.columns(list(rates.values()), top, f"slowest: {slowest}, {rate:,.1f}/s", "fastest")


def _stages(receipts: list[Receipt]) -> str:
    totals = defaultdict[str, float](float)
    for receipt in receipts:
        for stage, seconds in receipt.get("seconds", {}).items():
            totals[_STAGES.get(stage, stage)] += seconds / (max(receipt["workers"], 1) if stage == "prepare" else 1)
    ordered = {label: totals[label] for label in _STAGES.values() if label in totals}
    return charts.bars(ordered, lambda seconds: f"{seconds:.2f}s" if seconds < 60 else time_text(seconds))


def _kernels(receipts: list[Receipt]) -> str:
    """Receipts that name no kernels are from before the fused path, or adopted."""
    shards = Counter(f"{name}, {path}" for receipt in receipts for name, path in receipt.get("kernels", {}).items())
    checks = defaultdict[str, list[dict[str, Any]]](list)
    for receipt in receipts:
        for name, check in receipt.get("spot_checks", {}).items():
            checks[name].append(check)
    lines = [
        f"<p>{escape(name)}: {sum(check['samples'] for check in own):,} samples were spot-checked, and lay within "
        f"{max(check['distance'] for check in own):.2g} of the plain path.</p>"
        for name, own in checks.items()
    ]
    return charts.bars(dict(sorted(shards.items())), lambda count: count_text(int(count), "shard")) + "".join(lines)


def _codebooks(survey: Survey) -> str:
    output, used = survey.output, {}
    for field in output.fields:
        name, _, out = field.value.partition(".")
        if out == "codes" and (size := output.manifest["encoders"].get(name, {}).get("codebook_size")):
            used[field.name] = name, np.zeros(size, int)
    count = 0
    try:
        for shard, receipt in spread(survey.done, _CODE_SHARDS) if used else ():
            for _, row in itertools.islice(output.samples(shard, output.receipt(receipt)), _CODE_SAMPLES):
                count += 1
                for field_name, (_, counts) in used.items():
                    np.add.at(counts, row[field_name].astype(int), 1)
    except Exception as error:  # A report is most wanted when something is damaged.
        return f"<small>The codes could not be read: {escape(str(error))}</small>"
    parts = []
    for name, counts in used.values() if count else ():
        shares = counts[counts > 0] / counts.sum()
        top = f"{name}: {len(shares):,} of {len(counts):,} codes in {count:,} samples"
        top += f", perplexity {np.exp(-(shares * np.log(shares)).sum()):,.0f}"
        sums = [part.sum() for part in np.array_split(np.sort(counts)[::-1], min(len(counts), 64))]
        parts.append(charts.columns(sums, top, "most used", "least used", height=44))
    return "".join(parts)


def _pictures(survey: Survey) -> str:
    if not survey.done:
        return ""
    run, encoders = RunOptions(), survey.output.manifest["encoders"].values()
    pixels = next((Pixels(**facts["pixels"]) for facts in encoders if "pixels" in facts), None)
    decoding, cards = survey.source.decoding(run, pixels.short_side if pixels else None), []
    try:
        for shard, name in spread(survey.done, _PICTURES // 2):
            skipped = {key for key, _ in survey.output.receipt(name)["skipped"]}
            records = (r for r in survey.source.read(shard, run, Counter()) if isinstance(r, Record))
            for record in itertools.islice(
                (r for r in records if r.key not in skipped), _PICTURES // min(len(survey.done), 4)
            ):
                cards.append(_card(Sample(record, decoding), pixels))
    except Error as error:
        return f"<small>The input could not be read: {escape(str(error))}</small>"
    return f'<div class="pictures">{"".join(cards)}</div>' if any(cards) else ""


def _card(sample: Sample, pixels: Pixels | None) -> str:
    picture = caption = ""
    with contextlib.suppress(BadSample):
        caption = printable(sample.text[:200])
    with contextlib.suppress(BadSample):
        array: Any = sample.pixels(pixels) if pixels else np.asarray(sample.image)
        image = Image.fromarray((array * 255).round().astype(np.uint8) if array.dtype.kind == "f" else array)
        image.thumbnail((256, 256))
        image.save(buffer := io.BytesIO(), "JPEG", quality=88)
        picture = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    key = escape(printable(sample.key[:200]))
    figure = f"<figure>{picture}<figcaption><code>{key}</code>{escape(caption)}</figcaption></figure>"
    return figure if picture or caption else ""
