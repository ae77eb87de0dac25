"""The commands that encode nothing: `jobs`, `status`, `verify`, `export`, `dedup` and `report`."""

import argparse
import json
from pathlib import Path

from shardencode.audit import status as statuses
from shardencode.audit import verify as checks
from shardencode.audit.adopt import adopt
from shardencode.audit.report.page import report as render_report
from shardencode.audit.report.page import usual_path
from shardencode.audit.survey import Survey
from shardencode.cli.arguments import job_file_of, job_of, output_of
from shardencode.cli.running import print_counts
from shardencode.errors import UsageError, need_extra
from shardencode.export.arrays import export_arrays
from shardencode.export.hub import PREFIX, export_to_hub
from shardencode.job.file import is_job, shipped_jobs
from shardencode.ledger.marks import finish_commits
from shardencode.ledger.plan import number_ranges
from shardencode.options import show
from shardencode.output import Chain, NoOutput
from shardencode.storage import absolute
from shardencode.storage.local import explained
from shardencode.wording import count_text, printable, size_text, suggest


def jobs(parsed: argparse.Namespace) -> int:
    shipped = shipped_jobs()
    if parsed.name is None:
        for name, path in shipped.items():
            print(f"{name:<14} {path.read_text().splitlines()[0].removeprefix('# ')}")
    elif parsed.name in shipped:
        print(shipped[parsed.name].read_text(), end="")
    else:
        raise UsageError(f"no shipped job is named {parsed.name}. {suggest(parsed.name, shipped)}")
    return 0


def pipelines(parsed: argparse.Namespace) -> int:
    need_extra("diffusers", "diffusers", "`shardencode pipelines`")
    from shardencode.encoders.pipelines.survey import judge, pipeline_classes

    verdicts = []
    for name, kind in pipeline_classes().items():
        verdicts.append(verdict := judge(name, kind))
        print(f"{verdict.status:<9}{name}{verdict.cause and ': '}{verdict.cause}", flush=True)
    from_text = [verdict for verdict in verdicts if verdict.needs_only_text]
    for what, own in (("pipelines", verdicts), ("that start from text alone", from_text)):
        tested, accepted, refused = (sum(v.status == word for v in own) for word in ("tested", "accepted", "refused"))
        print(f"Of {len(own)} {what}, {tested} are tested, {accepted} more are accepted, and {refused} are refused.")
    return 0


def status(parsed: argparse.Namespace) -> int:
    try:
        survey = _survey(parsed)
    except NoOutput:
        if not is_job(parsed.job):
            raise
        survey = None
    if parsed.skipped or parsed.filtered:
        lines = statuses.skipped_lines if parsed.skipped else statuses.filtered_lines
        for line in lines(survey) if survey else ():
            print(line)
        return 0
    state = statuses.status(survey) if survey else statuses.not_started(job_file_of(parsed))
    print(json.dumps(state, indent=1) if parsed.json else "\n".join(statuses.status_lines(state)))
    return 0


def verify(parsed: argparse.Namespace) -> int:
    if parsed.adopt:
        _adopt(parsed)
    location, input_changes = output_of(parsed)
    chain = Chain(location)
    if parsed.repair:
        finish_commits(chain.newest.ledger)
    *extended, survey = Survey(chain, input_changes, is_thorough=True).chained()
    unsound = []
    for each in extended:
        print(f"{each.output.root}, which is extended:")
        unsound += [each.output.root] if _print_findings(each, parsed.deep).damaged else []
    if extended:
        print(f"{survey.output.root}:")
    findings = _print_findings(survey, parsed.deep)
    if parsed.repair:
        released, aborted = checks.repair(survey, findings)
        print(f"Marked {count_text(released, 'shard')} pending, and aborted {count_text(aborted, 'abandoned upload')}.")
    checks.require_whole(survey, findings, unsound, was_repaired=parsed.repair)
    return 0


def _print_findings(survey: Survey, deep: bool) -> checks.Findings:
    findings = checks.verify(survey, deep=deep)
    for shard, problem in findings.damaged:
        print(f"shard {shard.number} is damaged: {printable(problem)}")
    for state in ("failed", "stale", "pending", "missing"):
        if numbers := survey.numbers(state):
            print(f"{count_text(len(numbers), 'shard')} {state}: {number_ranges(numbers)}")
    print(
        f"{len(survey.done) - len(findings.damaged):,} of {count_text(survey.total, 'shard')} sound by "
        f"{'checksum and content' if deep else 'size'}: {count_text(findings.written, 'sample')} written, "
        f"{statuses.left_out_text(findings.skipped.total(), findings.filtered.total())}, {size_text(findings.size)}"
    )
    print_counts(findings.skipped, findings.filtered, findings.notes)
    for line in statuses.overview_lines({}, len(survey.gone)):
        print(line)
    return findings


def export(parsed: argparse.Namespace) -> int:
    if not parsed.file or ("://" in parsed.file and not parsed.file.startswith((PREFIX, "file://"))):
        raise UsageError(f"export needs a destination after the job: a local folder, or {PREFIX}OWNER/NAME.")
    chain = Chain(output_of(parsed)[0])
    chain.require_finished("Run the job first.")
    if parsed.file.startswith(PREFIX):
        print(f"Pushed to {parsed.file}: {', '.join(export_to_hub(chain, parsed.file)) or 'data/'}")
    else:
        for path in export_arrays(chain, Path(absolute(parsed.file))):
            print(f"{size_text(path.stat().st_size):>9}  {path}")
    return 0


def dedup(parsed: argparse.Namespace) -> int:
    from shardencode.curate import dedup as duplicates  # It imports torch.

    if not parsed.file:
        raise UsageError(f"dedup needs a table to write, as in `shardencode dedup {parsed.job} duplicates.csv`.")
    chain = Chain(output_of(parsed)[0])
    found = duplicates.dedup(chain, parsed.file, parsed.field, parsed.threshold, parsed.device or "auto")
    print(
        f"{found['duplicates']:,} of {count_text(found['samples'], 'sample')} are duplicates, in "
        f"{count_text(found['groups'], 'group')}, by a cosine of {found['threshold']:g} or more in {found['field']}."
    )
    print(f"Look at them with `shardencode report {parsed.job}`. To leave them out, extend that output with:")
    print(f'  [input]\n  join = {show(parsed.file)}\n  [filters.unique]\n  field = "duplicate_of"\n  include = ""')
    return 0


def report(parsed: argparse.Namespace) -> int:
    if (parsed.output or "").lower().endswith((".html", ".htm")):
        raise UsageError(f"--output is the encoded data. Write `shardencode report {parsed.job} {parsed.output}`.")
    if parsed.file and (Path(parsed.file).suffix.lower() not in (".html", ".htm") or "://" in parsed.file):
        raise UsageError(f"the report cannot go to {parsed.file}. Give a local name that ends in .html.")
    page = render_report(survey := _survey(parsed), decode=parsed.decode)
    with explained("read", "the earlier report"):
        path = Path(parsed.file) if parsed.file else usual_path(survey.output.root)
    with explained("write", str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, "utf-8", "replace")
    print(path.absolute())
    return 0


def _survey(parsed: argparse.Namespace) -> Survey:
    location, input_changes = output_of(parsed)
    return Survey(Chain(location), input_changes)


def _adopt(parsed: argparse.Namespace) -> None:
    if not is_job(parsed.job):
        raise UsageError(f"--adopt needs the job, as in `shardencode verify coyo --output {parsed.job} --adopt`.")
    adoption = adopt(job_of(parsed))
    for refusal in adoption.refused:
        print(f"not adopted: {printable(refusal)}")
    print(f"Adopted {count_text(adoption.adopted, 'tar')}.")
    if adoption.refused and not parsed.repair:
        print("`verify --repair` releases the short and damaged ones to be encoded again.")
