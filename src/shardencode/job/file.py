"""A job file and the command line's changes to it, as one table."""

import copy
import glob
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardencode.errors import UsageError
from shardencode.media.text import decode
from shardencode.wording import suggest

SAME_AS_INPUT = "{input}"


@dataclass
class JobFile:
    """A job file as it was read, and as the command line changes it. `build_job` makes a Job of it."""

    name: str  # The file's stem.
    table: dict[str, Any]  # Its TOML.
    is_shipped: bool = False  # It is one of jobs/.
    # By table, the keys that were written for a type that the command line has replaced.
    droppable: dict[str, list[str]] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)  # The text of the user's encoder files, once read.
    set_filters: list[str] = field(default_factory=list)  # The names of those that the command line has changed.

    def set(self, path: list[str], value: Any) -> None:
        if path[0] == "filters":
            self.set_filters = sorted({*self.set_filters, *path[1:2]})
        table = self.table
        for depth, key in enumerate(path[:-1], 1):
            table = table.setdefault(key, {})
            if not isinstance(table, dict):
                raise UsageError(f"cannot set {'.'.join(path)}: {'.'.join(path[:depth])} is a value, not a table.")
        where = ".".join(path[:-1])
        if path[-1] == "type" and table.get("type") != value:
            self.droppable.setdefault(where, list(table))
        elif path[-1] in self.droppable.get(where, ()):
            self.droppable[where].remove(path[-1])
        table[path[-1]] = copy.deepcopy(value)

    def replace_model(self, model: str) -> None:
        tables = [table for table in self.section("encoders").values() if isinstance(table, dict) and "model" in table]
        if (count := len({str(table["model"]) for table in tables})) != 1:
            raise UsageError(
                f"--model is for a job whose encoders share one model, and {self.name} names {count}.\n"
                "Give each its own with --set encoders.NAME.model=..."
            )
        for table in tables:
            table["model"] = model

    def section(self, name: str) -> dict[str, Any]:
        table = self.table.get(name, {})
        if not isinstance(table, dict):
            raise UsageError(f"{name} in {self.name} must be a table: write [{name}] above its keys.")
        return table


def shipped_jobs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "jobs" if (package / "jobs").is_dir() else package.parents[1] / "jobs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def is_job(name: str) -> bool:
    return name in shipped_jobs() or name.lower().endswith(".toml") or os.path.isfile(name)


def read_job_file(name: str) -> JobFile:
    shipped = shipped_jobs()
    path = shipped.get(name, Path(name))
    if not is_job(name):
        known = [f"{name}.toml"] if os.path.isfile(f"{name}.toml") else [*shipped, *glob.glob("*.toml")]
        raise UsageError(f"{name} is neither a shipped job nor a job file. {suggest(name, known)}")
    try:
        text = decode(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
        table = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}. `shardencode jobs` lists the shipped jobs.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8, as a job file must be. Save it in that encoding.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid TOML: {error}.\n{_toml_hint(text, error)}") from None
    job = JobFile(path.stem, table, is_shipped=path.resolve() in {file.resolve() for file in shipped.values()})
    for encoder in job.section("encoders").values():
        if isinstance(encoder, dict) and ".py:" in str(encoder.get("type")):
            beside = path.parent / encoder["type"]
            if os.path.exists(str(beside).rpartition(":")[0]):
                encoder["type"] = str(beside.absolute())
    return job


def _toml_hint(text: str, error: Exception) -> str:
    """What a copy from a web page or a chat brings along, on the line where parsing stopped."""
    at = re.search(r"at line (\d+)", str(error))  # tomllib gives the number as an attribute only from Python 3.14.
    line = text.split("\n")[int(at[1]) - 1] if at else ""
    if line.lstrip().startswith(("```", "~~~")):
        return "That line is a Markdown fence. Delete it, and the one that closes it."
    for character in line:
        if character != " " and unicodedata.category(character) in ("Zs", "Cf"):
            name = unicodedata.name(character).lower()
            return f"That line has a {name} (U+{ord(character):04X}). Delete it, or type a plain space in its place."
    return "Text needs straight quotes, and a path with backslashes needs single ones."


def parse_settings(settings: Iterable[str]) -> list[tuple[list[str], Any]]:
    """Each KEY=VALUE of --set as a path and a value. A change of type comes first, so that order does not matter."""
    return sorted(map(_parse_setting, settings), key=lambda setting: setting[0][-1] != "type")


def _parse_setting(setting: str) -> tuple[list[str], Any]:
    for at in (at for at, character in enumerate(setting) if character == "="):
        try:
            nested = tomllib.loads(f"{setting[:at]} = 0")
        except tomllib.TOMLDecodeError:
            continue
        path = []
        while isinstance(nested, dict) and len(nested) == 1:
            ((key, nested),) = nested.items()
            path.append(key)
        if len(path) < 2:
            break
        return path, parse_value(setting[at + 1 :])
    raise UsageError(f"--set {setting!r} is not TABLE.KEY=VALUE, as in --set run.batch_size=32.")


def parse_value(text: str) -> Any:
    try:
        parsed = tomllib.loads(f"value = {text}")
    except tomllib.TOMLDecodeError:
        return text
    # 12:00:00 is a time limit here, 2026-01-05 a folder, and the # in a#b starts no comment.
    is_plain = isinstance(parsed["value"], str | list | dict) or (
        isinstance(parsed["value"], int | float) and "#" not in text
    )
    return parsed["value"] if len(parsed) == 1 and is_plain else text
