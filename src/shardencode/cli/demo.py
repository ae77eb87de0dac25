"""The command `demo`: the main job on a few bundled photographs."""

import argparse
import io
import json
import logging
import tarfile
from importlib import resources
from pathlib import Path

from shardencode.audit.report.page import report
from shardencode.audit.survey import Survey
from shardencode.cli import running
from shardencode.cluster.roles import alone
from shardencode.encoders.model_files import ModelUnavailable
from shardencode.errors import first_line
from shardencode.job import Job
from shardencode.job.building import build_job
from shardencode.job.file import read_job_file
from shardencode.ledger.plan import Range
from shardencode.output import Chain
from shardencode.planning.setup import set_up
from shardencode.storage.local import explained

log = logging.getLogger(__name__)

_FOLDER = Path("shardencode-demo")
_UNTRAINED = (
    "These are small UNTRAINED models of the same architectures, because the published ones could not be fetched. "
    "The files have the real form, and their values mean nothing."
)


def demo(parsed: argparse.Namespace) -> int:
    with explained("write", str(_FOLDER)):
        _write_input(_FOLDER / "input")
    label = None
    try:
        setup = set_up(_job("output", {}), Range())
    except ModelUnavailable as error:
        from shardencode.demo.untrained import write_small_models

        log.warning("%s", first_line(error))
        print(label := _UNTRAINED)
        models = write_small_models(_FOLDER / "untrained-models")
        setup = set_up(_job("output-untrained", models), Range())
    running.as_rank(setup.job, Range(), alone())

    survey, out = Survey(Chain(setup.job.sink), {}), setup.job.sink.path
    shard, receipt = survey.done[0]
    key, row = next(survey.output.samples(shard, survey.output.receipt(receipt)))
    print(f"\nThe first sample in {out}/{shard.name}.tar:")
    for name, value in row.items():
        print(
            f"  {key}.{name}\n      {json.dumps(value) if isinstance(value, dict) else f'{value.dtype} {value.shape}'}"
        )
    (_FOLDER / "report.html").write_text(report(survey, label), "utf-8")
    print(f"\nOpen {_FOLDER / 'report.html'} to see the run. Next, with the environment active (. .venv/bin/activate):")
    print(f"  shardencode verify {out} --deep")
    print("  shardencode jobs                    what else is shipped")
    print("  shardencode jobs sdxl > mine.toml   a job to edit for your own pictures")
    return 0


def _job(output: str, models: dict[str, Path]) -> Job:
    file = read_job_file("coyo")
    file.name = "demo"
    file.set(["input", "path"], str(_FOLDER / "input"))
    file.set(["output", "path"], str(_FOLDER / output))
    for name, folder in models.items():
        file.set(["encoders", name, "model"], str(folder))
    return build_job(file)


def _write_input(folder: Path) -> None:
    photos = resources.files("shardencode.demo")
    captions = list(json.loads(photos.joinpath("captions.json").read_text()).items())
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate((captions[:3], captions[3:])):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
            for name, caption in part:
                members = {"jpg": photos.joinpath(name).read_bytes(), "txt": caption.encode()}
                for extension, data in (members | {"json": json.dumps({"caption": caption}).encode()}).items():
                    info = tarfile.TarInfo(f"{Path(name).stem}.{extension}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
        path = folder / f"{number:05d}.tar"
        if not path.exists() or path.read_bytes() != buffer.getvalue():  # A new mtime would make the shard stale.
            path.write_bytes(buffer.getvalue())
