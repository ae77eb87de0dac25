"""The commands and their flags."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import shardencode
from shardencode.wording import suggest

_JOB = "a shipped job's name or a TOML file"
_JOB_OR_OUTPUT = f"{_JOB}, or an output's location"
_STRAY_WORD = "Locations go after --input and --output, and a pattern needs quotes."


class _Parser(argparse.ArgumentParser):
    """argparse's, with short errors and no abbreviations."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    # Command lines written for pre_encode_shards.py have underscores.
    words = [re.sub(r"^--\w[\w-]*", lambda flag: flag[0].replace("_", "-"), word) for word in arguments]
    parser, commands = build_parser()
    if not words or words[0] in ("-h", "--help", "--version"):
        parser.parse_args(words or ["--help"])
    if words[0].startswith("--") and any(word.startswith("--dataset") for word in words):
        words.insert(0, "run")
    if words[0] not in commands:
        parser.error(f"{words[0]} is no command. {suggest(words[0], commands)}")
    command = commands[words[0]]
    parsed, unknown = command.parse_known_intermixed_args(words[1:])
    if unknown:
        flags = [flag for action in command._actions for flag in action.option_strings]
        hint = suggest(unknown[0].partition("=")[0], flags) if unknown[0].startswith("-") else _STRAY_WORD
        if unknown[0] == "--dry-run" and "--skip-upload" in flags:
            hint = "A dry run is --skip-upload."
        command.error(f"{unknown[0]} is not understood. {hint}")
    if "dataset" in parsed:
        if parsed.dataset and "file" in parsed and not parsed.file:
            parsed.job, parsed.file = None, parsed.job
        if bool(parsed.job) == bool(parsed.dataset):
            what = "one job" if parsed.handler.startswith(("running", "launching")) else "one job or output"
            command.error(f"give {what}, first or as --dataset. `shardencode jobs` lists the shipped jobs.")
        parsed.job = parsed.job or parsed.dataset
    return parsed


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(
        prog="shardencode",
        description="Run frozen encoders over a dataset once, and keep the results for training.",
        epilog="example:\n  shardencode demo",
    )
    parser.add_argument("--version", action="version", version=f"shardencode {shardencode.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, handler: str, about: str, example: str, job: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=about, description=about, epilog=f"example:\n  shardencode {name} {example}"
        )
        sub.set_defaults(handler=handler)
        if job:
            sub.add_argument("job", nargs="?", metavar="JOB", help=job)
            sub.add_argument("--dataset", metavar="JOB", help="the job, in place of the first argument")
            sub.add_argument("--input", metavar="LOCATION", help="a path, s3:// or any fsspec URL")
            sub.add_argument("--output", metavar="LOCATION", help="a folder, s3:// or any fsspec URL")
            sub.add_argument("--model", metavar="NAME", help="a Hub id or a folder, in place of the encoders' model")
            sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any key of the job file")
        return sub

    command("demo", "demo:demo", "encode a few bundled photographs into ./shardencode-demo", "")
    jobs = command("jobs", "inspecting:jobs", "list the shipped jobs, or print one to start from", "sdxl > mine.toml")
    jobs.add_argument("name", nargs="?", metavar="NAME")
    command(
        "pipelines",
        "inspecting:pipelines",
        "list the diffusers pipelines that can be cached, and why not the others",
        "",
    )
    command("prepare", "running:prepare", "check everything, fetch the models and write the plan", "coyo", _JOB)

    run = command("run", "running:run", "encode in this process", "coyo --input shards/ --output encoded/", _JOB)
    _add_run_flags(run)
    run.add_argument("--slurm", action="store_true", help="fail unless this is a task of a Slurm job")
    run.add_argument("--rank", metavar="I/N", help="part I (from 0) of N, for other schedulers, after prepare")

    launch = command(
        "launch", "launching:launch", "start ranks on Slurm, or one for each local GPU", "laion_5 --nodes 8", _JOB
    )
    _add_run_flags(launch)
    launch.add_argument("--nodes", type=int, metavar="N", help="submit to this many Slurm nodes")
    launch.add_argument("--gpus-per-node", type=int, metavar="N", help="and so ranks a node (8); 0 asks for no GPU")
    launch.add_argument("--partition", metavar="NAME")
    launch.add_argument("--account", metavar="NAME")
    launch.add_argument("--time", metavar="LIMIT", help="as sbatch takes it; for others, --set slurm.OPTION=VALUE")
    launch.add_argument("--wait", action="store_true", help="wait for the job, and exit 0 only if all is done")
    launch.add_argument("--dry-run", action="store_true", help="print the submission and the split, and start nothing")

    status = command("status", "inspecting:status", "show how far a job is", "encoded/ --json", _JOB_OR_OUTPUT)
    form = status.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--skipped", action="store_true", help="print shard, key and reason of each skipped sample")
    form.add_argument("--filtered", action="store_true", help="print shard, key and filter of each filtered sample")

    verify = command("verify", "inspecting:verify", "prove that an output is whole", "encoded/ --deep", _JOB_OR_OUTPUT)
    verify.add_argument("--deep", action="store_true", help="read every file: checksums, counts and finiteness")
    verify.add_argument("--repair", action="store_true", help="mark damaged shards pending, abort abandoned uploads")
    verify.add_argument("--adopt", action="store_true", help="take over the tars of an earlier script")

    export = command(
        "export",
        "inspecting:export",
        "join an output into .npy files or a Hub dataset",
        "encoded/ arrays/",
        _JOB_OR_OUTPUT,
    )
    export.add_argument("file", nargs="?", metavar="DEST", help="a local folder, or hf://datasets/OWNER/NAME")
    dedup = command(
        "dedup", "inspecting:dedup", "write a table of an output's duplicates", "encoded/ copies.csv", _JOB_OR_OUTPUT
    )
    dedup.add_argument("file", nargs="?", metavar="TABLE", help="a .csv, .tsv, .jsonl or .parquet file, for input.join")
    dedup.add_argument("--field", metavar="NAME", help="the stored vector to compare, if there are several")
    dedup.add_argument(
        "--threshold", type=float, metavar="COSINE", help="from which on two are duplicates (0.9 to 0.98)"
    )
    dedup.add_argument("--device", help="cpu, cuda or cuda:N")
    report = command("report", "inspecting:report", "write one HTML page about an output", "encoded/", _JOB_OR_OUTPUT)
    report.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="where to write it; a report of another output is never replaced unasked",
    )
    report.add_argument("--decode", action="store_true", help="also decode a few stored latents, to check them by eye")
    return parser, dict(commands.choices)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--start-shard", type=int, metavar="N", help="the first shard; alone, the only one")
    parser.add_argument("--end-shard", type=int, metavar="N", help="the last shard, inclusive")
    parser.add_argument("--batch-size", type=int, metavar="N")
    parser.add_argument("--resolution", type=int, metavar="PIXELS", help="of every image encoder")
    parser.add_argument("--num-writing-threads", type=int, metavar="N", help="threads that send to storage")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; for a local launch, a list with commas")
    parser.add_argument(
        "--skip-upload",
        action="store_true",
        help="encode one shard, store nothing, and price the job; --set run.sample_limit=500 is quicker",
    )
