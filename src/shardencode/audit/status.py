"""How far a job is. However large it is, this takes listings and a bounded number of reads."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardencode.audit.survey import STATES, Survey
from shardencode.job.building import build_sink, build_source, extends_of
from shardencode.job.file import JobFile
from shardencode.ledger.heartbeats import read_heartbeats
from shardencode.ledger.records import Failure, Receipt, ReceiptName
from shardencode.ledger.state import FAILED_FOLDER, Ledger, Receipts, failure_path
from shardencode.output import beside
from shardencode.pipeline.bottleneck import totals
from shardencode.planning.changes import compare
from shardencode.planning.extending import open_extended
from shardencode.planning.input import Input
from shardencode.planning.setup import Setup
from shardencode.sample import reasons
from shardencode.shard import Shard
from shardencode.sources.join.tables import JoinOptions
from shardencode.storage import in_parallel
from shardencode.wording import amounts_text, count_text, printable, spread, time_text

MOST_READ = 200
_RANK_KEYS = ("attempt", "rank", "host", "state", "shard", "done", "shards", "rate", "cause")


def not_started(file: JobFile) -> dict[str, Any]:
    base = open_extended(beside(build_sink(file), path)) if (path := extends_of(file)) else None
    total = len(compare([], Input(build_source(file), JoinOptions(), base).plan([]), Receipts()).plan)
    return {
        "shards": {"total": total, **dict.fromkeys((*STATES, "missing"), 0), "pending": total},
        "samples": {"written": 0, "skipped": 0, "filtered": 0, "exact": True}
        | {"skipped_by_reason": {}, "filtered_by_name": {}, "notes": {}, "amounts": {}},
        "splits": {},
        "input": {"gone": 0, "unchecked": 0},
        "rate": None,
        "seconds_left": None,
        "ranks": [],
        "failures": [],
        "extends": None,
    }


def status(survey: Survey) -> dict[str, Any]:
    ledger, names = survey.output.ledger, [name for _, name in survey.done]
    kinds: dict[tuple[bool, bool], list[ReceiptName]] = {}  # So that a rare kind is read too.
    for name in names:
        kinds.setdefault((name.skipped > 0, name.filtered > 0), []).append(name)
    chosen = [name for kind in kinds.values() for name in spread(kind, MOST_READ)]
    receipts = ledger.read_all([name.path for name in chosen], Receipt)
    written, skipped = sum(name.written for name in names), sum(name.skipped for name in names)
    by_reason = sum((reasons(receipt["skipped"]) for receipt in receipts), Counter[str]())
    filtered = sum(name.filtered for name in names)
    by_name = sum((Counter(receipt.get("filtered", {})) for receipt in receipts), Counter[str]())
    notes = sum((Counter(receipt["notes"]) for receipt in receipts), Counter[str]())
    amounts = totals(receipt.get("amounts", {}) for receipt in receipts).items()
    samples_seen = sum(receipt["read"] for receipt in receipts)

    ranks = _ranks(ledger)
    rate = sum(rank["rate"] for rank in ranks if rank["state"] in ("running", "slow")) or None
    bytes_done = sum(shard.size for shard, _ in survey.done)
    bytes_left = sum(shard.size for shard in survey.plan if survey.states[shard.number] != "done")
    failed = [*survey.numbers("failed"), *(number for number in survey.numbers("stale") if number in survey.failed)]
    failures = ledger.read_all([failure_path(number) for number in failed[:MOST_READ]], Failure)
    return {
        "shards": {"total": survey.total, **{state: survey.counts[state] for state in (*STATES, "missing")}},
        "samples": {
            "written": written,
            "skipped": skipped,
            "filtered": filtered,
            "exact": len(receipts) == len(names),
            "skipped_by_reason": _scaled(by_reason, skipped, by_reason.total()),
            "filtered_by_name": _scaled(by_name, filtered, by_name.total()),
            "notes": _scaled(notes, written + skipped + filtered, samples_seen),
            "amounts": {words: amount * (written + skipped + filtered) / samples_seen for words, amount in amounts},
        },
        "splits": splits_of([s for s in survey.plan if survey.states[s.number] != "missing"], survey.receipts),
        "input": {"gone": len(survey.gone), "unchecked": len(survey.unchecked)},
        "rate": rate,
        "seconds_left": written * bytes_left / bytes_done / rate if rate and bytes_done else None,
        "ranks": ranks,
        "failures": [{"shard": failure["shard"], "cause": failure["cause"]} for failure in failures],
        "extends": survey.base and {"path": survey.base.output.root, **status(survey.base)},
    }


def status_lines(report: dict[str, Any]) -> Iterator[str]:
    shards, samples, ranks = report["shards"], report["samples"], report["ranks"]
    others = "".join(
        f", {shards[state]:,} {state}" for state in ("failed", "stale", "pending", "missing") if shards[state]
    )
    yield f"shards   {shards['done']:,} of {shards['total']:,} done{others}"
    yield f"samples  {samples['written']:,} written, {left_out_text(samples['skipped'], samples['filtered'])}"
    about = "" if samples["exact"] else "about "
    yield from (f"  skipped {about}{n:,}: {printable(reason)}" for reason, n in samples["skipped_by_reason"].items())
    yield from (f"  filtered {about}{n:,}: {printable(name)}" for name, n in samples["filtered_by_name"].items())
    yield from (f"  noted {about}{count:,}: {note}" for note, count in samples["notes"].items())
    if samples["amounts"]:
        yield f"  {about}{amounts_text(samples['amounts'])}"
    if not samples["exact"]:
        yield "  The counts by reason are estimates from a part of the receipts; `verify` gives exact ones."
    yield from overview_lines(report["splits"], **report["input"])
    if report["rate"]:
        left = f", about {time_text(report['seconds_left'])} left" if report["seconds_left"] else ""
        yield f"rate     {report['rate']:,.1f} samples/s{left}"
    if ranks and (shards["done"] < shards["total"] or report["rate"]):
        yield "ranks    " + ", ".join(f"{n} {state}" for state, n in Counter(r["state"] for r in ranks).most_common())
        for rank in ranks:
            if rank["state"] in ("slow", "silent") or rank["cause"]:
                doing = (
                    rank["cause"] or f"{rank['done']} of {rank['shards']} shards done, {rank['rate']:,.1f} samples/s"
                )
                yield f"  rank {rank['rank']} on {rank['host']} {rank['state']}: {_indented(doing)}"
    yield from (f"  {_indented(failure['cause'])}" for failure in report["failures"])
    if shards["failed"] > len(report["failures"]):
        yield f"  and {shards['failed'] - len(report['failures']):,} more failed shards, in {FAILED_FOLDER}/"
    if base := report["extends"]:
        yield f"extends  {printable(base['path'])}"
        yield from (f"  {line}" for line in status_lines(base))


def splits_of(plan: list[Shard], receipts: Receipts) -> dict[str, dict[str, int]]:
    splits: dict[str, dict[str, int]] = {}
    for shard in plan:
        counts, name = splits.setdefault(shard.split, {"shards": 0, "done": 0, "written": 0}), receipts.current(shard)
        counts["shards"] += 1
        counts["done"] += bool(name)
        counts["written"] += name.written if name else 0
    return splits


def summary_lines(setup: Setup) -> Iterator[str]:
    """About the whole output, after a run. Only one with splits has its receipts listed again."""
    plan = [shard for shard in setup.plan if not shard.absent or setup.receipts.current(shard)]
    has_splits = any(shard.split != "train" for shard in plan)
    gone = [shard for shard in plan if shard.absent]
    splits = splits_of(plan, setup.ledger.receipts()) if has_splits else {}
    return overview_lines(splits, len(gone) if setup.job.source.has_lost(gone) else 0)


def overview_lines(splits: dict[str, dict[str, int]], gone: int, unchecked: int = 0) -> Iterator[str]:
    for name, counts in splits.items() if splits.keys() - {"train"} else ():
        shards = f"{counts['done']:,} of {count_text(counts['shards'], 'shard')}"
        yield f"split    {printable(name)}: {count_text(counts['written'], 'sample')} in {shards}"
    if gone:
        yield f"input    is gone or out of reach for {count_text(gone, 'finished shard')}, whose samples stay stored"
    if unchecked:
        yield f"input    has moved or was touched for {count_text(unchecked, 'finished shard')}; `verify` compares it"


def left_out_text(skipped: int, filtered: int) -> str:
    return f"{skipped:,} skipped" + (f", {filtered:,} filtered" if filtered else "")


def skipped_lines(survey: Survey) -> Iterator[str]:
    for each in survey.chained():
        for receipt in in_parallel(each.output.receipt, (name for _, name in each.done if name.skipped)):
            yield from _key_lines(receipt["shard"], receipt["skipped"])


def filtered_lines(survey: Survey) -> Iterator[str]:
    for each in survey.chained():
        shards = [shard for shard, name in each.done if name.filtered]
        accounts = in_parallel(each.output.ledger.accounts, (shard.number for shard in shards))
        for shard, own in zip(shards, accounts, strict=True):
            yield from _key_lines(shard.name, own["filtered"])


def _key_lines(shard: str, samples: list[Any]) -> Iterator[str]:
    return ("\t".join(map(printable, (shard, key, reason))) for key, reason in samples)


def _ranks(ledger: Ledger) -> list[dict[str, Any]]:
    ranks = [{key: beat.get(key) for key in _RANK_KEYS} for beat in read_heartbeats(ledger)]
    working: list[dict[str, Any]] = [rank for rank in ranks if rank["state"] == "running" and rank["rate"]]
    usual = statistics.median(rank["rate"] for rank in working) if working else 0
    for rank in working:
        if rank["rate"] < usual / 2:
            rank["state"] = "slow"
    return ranks


def _scaled(counts: Counter[str], total: int, seen: int) -> dict[str, int]:
    return {name: round(count * total / max(seen, 1)) for name, count in counts.most_common()}


def _indented(text: str) -> str:
    return "\n    ".join(map(printable, text.splitlines()))
