"""the main job with full-size models, beside the same with a filter that keeps a tenth, and beside an extension"""

from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.harness import alternate, in_child, judge, run_job

SAMPLES = 40


def seconds(job: list[Any], written: int) -> float:
    outcome = in_child(run_job, job)
    assert outcome.written == written
    return outcome.seconds


def run(folder: Path) -> bool:
    models, source = inputs.full_size_models(folder), inputs.write_shards(folder / "in", 1, SAMPLES)[0]
    whole = inputs.main_job(source, folder / "all", models, "run.batch_size=8")
    tenth = inputs.main_job(source, folder / "few", models, "run.batch_size=8")
    tenth += inputs.settings("filters.tenth.field=json.key", "filters.tenth.include=*3")
    (folder / "more.toml").write_text(f'[encoders.text]\ntype = "text"\nmodel = "{models["clip"]}"')
    more = [folder / "more.toml", "--output", folder / "more", *inputs.settings(f"output.extends={folder / 'all'}")]
    again, filtered, extended = alternate(
        lambda: seconds(whole, SAMPLES), lambda: seconds(tenth, SAMPLES // 10), lambda: seconds(more, SAMPLES)
    )
    judge(f"seconds for {SAMPLES} samples", again)
    holds = judge("times as fast with the filter", [a / b for a, b in zip(again, filtered, strict=True)], least=8)
    shares = [b / a for a, b in zip(again, extended, strict=True)]
    return judge("share of that time to add CLIP text", shares, most=1 / 6) and holds
