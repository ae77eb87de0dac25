"""Where an export's files go in a Hub dataset, no folder of which may have more than 10,000 entries."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from shardencode.shard import digest

MOST_IN_A_FOLDER = 10_000
_SPLIT_FILE = re.compile(r"data/(?:(\w+)/\d{3,}/\1|([^/]+))-(\d{5,})-of-\d{5,}\.(?:parquet|tar)")
_SUBFOLDER = re.compile(r"/_[0-9a-f]{2}(?=/)")


def split_of(path: str) -> str | None:
    found = _SPLIT_FILE.fullmatch(path)
    return (found[1] or found[2]) if found else None


def split_globs(split: str) -> tuple[str, str]:
    """For files directly in data/, and for those in subfolders."""
    return f"data/{split}-*", f"data/{split}/*/{split}-*"


def glob_of(path: str) -> str:
    """That of the split which this file is in."""
    return split_globs(str(split_of(path)))[path.count("/") > 1]


def within_limit(paths: Collection[str], there: Collection[str]) -> list[str]:
    """The paths in their order, with subfolders where there would be too many. `there` has the dataset's files."""
    splits = {split_of(path) for path in paths}
    if splits == {None}:
        crowded = _crowded(paths)
        return [_spread(path, crowded) for path in paths]
    # An earlier export's files go only after the new ones have come, so both count.
    if not _crowded([*paths, *there]) and not any(split_of(p) in splits and p.count("/") > 1 for p in there):
        return list(paths)
    matches = filter(None, map(_SPLIT_FILE.fullmatch, paths))
    return [f"data/{m[2]}/{int(m[3]) // (MOST_IN_A_FOLDER // 2):03d}/{m[0].removeprefix('data/')}" for m in matches]


def moved(there: Iterable[str], paths: Collection[str]) -> set[str]:
    """Files of the dataset that are now to be in another subfolder, or in none."""
    plain = {_SUBFOLDER.sub("", path) for path in paths}
    return {path for path in there if path not in paths and _SUBFOLDER.sub("", path) in plain}


def _steps(path: str) -> Iterator[tuple[str, str]]:
    """Each folder on the way, and the entry in it."""
    parts = path.split("/")
    return (("/".join(parts[:at]), part) for at, part in enumerate(parts))


def _crowded(paths: Iterable[str]) -> set[str]:
    entries = defaultdict(set)
    for path in paths:
        for folder, entry in _steps(path):
            entries[folder].add(entry)
    return {folder for folder, inside in entries.items() if len(inside) > MOST_IN_A_FOLDER}


def _spread(path: str, crowded: set[str]) -> str:
    """By the name before its first dot, so that the files of one shard or sample stay together."""
    return "/".join(
        f"_{digest(entry.partition('.')[0], 1)}/{entry}" if folder in crowded else entry
        for folder, entry in _steps(path)
    )
