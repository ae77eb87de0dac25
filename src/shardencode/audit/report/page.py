"""One self-contained HTML page about an output. `templates/report.html` lays out what is gathered here."""

import re
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from shardencode.audit.buckets import bucket_use
from shardencode.audit.report import charts
from shardencode.audit.report.clips import strips
from shardencode.audit.report.duplicates import duplicates
from shardencode.audit.report.latents import open_decoder
from shardencode.audit.report.samples import cards, codebooks
from shardencode.audit.report.scores import scores
from shardencode.audit.status import status
from shardencode.audit.survey import STATES, Survey
from shardencode.ledger.records import Receipt
from shardencode.output import Output
from shardencode.pipeline.bottleneck import WAITS, bottleneck, shares, totals
from shardencode.secrecy import shown
from shardencode.shard import digest
from shardencode.wording import count_text, size_text, spread, time_text

_MOST_RECEIPTS = 1000
_STAGES = {
    "read": "reading",
    "prepare": "decoding and resizing, a worker",
    "encode": "encoders",
    "write": "serialising and sending",
    "commit": "committing",
}


def report(survey: Survey, label: str | None = None, *, decode: bool = False) -> str:
    manifest, state = survey.output.manifest, status(survey)
    samples, size, field_bytes = state["samples"], 0.0, defaultdict[str, float](float)
    chained = [(each, _some_receipts(each)) for each in survey.chained()]
    for each, receipts in chained:
        scale = sum(name.written for _, name in each.done) / max(sum(receipt["written"] for receipt in receipts), 1)
        size += sum(file["size"] for receipt in receipts for file in receipt["files"]) * scale
        for name, count in totals(receipt.get("field_bytes", {}) for receipt in receipts).items():
            field_bytes[name] = count * scale
    receipts = chained[-1][1]
    part = f"From {len(receipts):,} of {len(survey.done):,} receipts." if len(receipts) < len(survey.done) else ""
    figures = {
        "shards done": f"{len(survey.done):,} of {survey.total:,}",
        "samples written": f"{samples['written']:,}",
        "samples skipped": f"{samples['skipped']:,}",
        **({"samples filtered": f"{samples['filtered']:,}"} if samples["filtered"] else {}),
        "stored": ("about " if part else "") + size_text(size),
    }
    figures |= {words: f"{amount:,.1f}" for words, amount in sorted(samples["amounts"].items())}
    if state["seconds_left"]:
        figures["left"] = time_text(state["seconds_left"])
    skips = samples["skipped_by_reason"] | {f"filtered: {n}": count for n, count in samples["filtered_by_name"].items()}
    skips |= {f"kept: {note}": count for note, count in samples["notes"].items()}
    decoder = open_decoder(_with_latents(survey)) if decode else None
    clips = strips(survey, [receipt for _, own in chained for receipt in own], decoder)
    return charts.TEMPLATES.get_template("report.html").render(
        job=manifest["job"],
        label=label,
        part=part,
        figures=figures,
        legend={name: survey.counts[name] for name in (*STATES, "missing") if survey.counts[name]},
        shard_map=charts.shard_map(survey.states),
        failures=[failure["cause"] for failure in state["failures"][:20]],
        strips=clips,
        cards=cards(survey, decoder) if clips is None else None,
        mark=digest(survey.output.root),
        scores=scores(survey),
        duplicates=duplicates(survey),
        codebooks=codebooks(survey),
        skips=charts.bars(skips, "{:,.0f}".format),
        skips_are_exact=samples["exact"],
        sizes=charts.bars(dict(sorted(field_bytes.items(), key=lambda item: -item[1])), size_text),
        buckets=[
            (
                name,
                f"{use.axes_text().capitalize()}. {use.cropped_text()}",
                charts.bars(use.tallest_first(), "{:,.0f}".format, most=64),
            )
            for _, own in chained
            for name, use in bucket_use((r.get("buckets", {}), r.get("cropped", {})) for r in own).items()
        ],
        recipes={output.root: shown(output.manifest["recipe"]) for output in reversed(survey.chain.outputs)},
        **_speed(survey, receipts),
    )


def usual_path(root: str) -> Path:
    """The first output that is reported on in a folder gets the plain name, and every other one a name of its own."""
    plain, mark = Path("shardencode-report.html"), digest(root)
    own = plain.with_stem(f"{plain.stem}-{re.sub(r'[^A-Za-z0-9_-]', '_', root.rpartition('/')[2][:40])}-{mark[:6]}")
    is_taken = plain.is_file() and f'<meta name="output" content="{mark}">'.encode() not in plain.read_bytes()
    return own if is_taken or own.exists() else plain


def _some_receipts(survey: Survey) -> list[Receipt]:
    return survey.output.ledger.read_all([name.path for _, name in spread(survey.done, _MOST_RECEIPTS)], Receipt)


def _with_latents(survey: Survey) -> Output:
    """The newest output of the chain that has a VAE."""
    outputs = reversed(survey.chain.outputs)
    return next((output for output in outputs if "vae" in output.manifest["recipe"].values()), survey.output)


def _speed(survey: Survey, receipts: list[Receipt]) -> dict[str, Any]:
    """Adopted shards have none of these figures, and those of format 1 only some."""
    waits = totals(receipt.get("waits", {}) for receipt in receipts)
    ran = Counter(f"{name}, {path}" for receipt in receipts for name, path in receipt.get("kernels", {}).items())
    spot_checks = defaultdict(list)
    for receipt in receipts:
        for name, check in receipt.get("spot_checks", {}).items():
            spot_checks[name].append(check)
    return {
        "over_time": _over_time(survey, receipts),
        "by_rank": _by_rank(receipts),
        "stages": _time_bars(_stage_seconds(receipts)),
        "encoders": _time_bars(totals(receipt.get("encoder_seconds", {}) for receipt in receipts)),
        "bottleneck": waits and bottleneck(waits),
        "waits": charts.bars({WAITS[name]: share for name, share in shares(waits).items()}, "{:.0%}".format, top=1),
        "kernels": charts.bars(dict(sorted(ran.items())), lambda count: count_text(int(count), "shard")),
        "spot_checks": spot_checks,
    }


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


def _stage_seconds(receipts: list[Receipt]) -> dict[str, float]:
    seconds = totals(receipt.get("seconds", {}) for receipt in receipts)
    if "prepare" in seconds:
        seconds["prepare"] = sum(r.get("seconds", {}).get("prepare", 0) / max(r.get("workers", 0), 1) for r in receipts)
    return {label: seconds[stage] for stage, label in _STAGES.items() if stage in seconds}


def _time_bars(seconds: dict[str, float]) -> Markup:
    return charts.bars(seconds, lambda spent: f"{spent:.2f}s" if spent < 60 else time_text(spent))
