"""Which split a file is in, by the words in its path, in any letter case."""

import json
import re
from collections.abc import Collection

from shardencode.errors import UsageError
from shardencode.sources.card import count_special, read_config
from shardencode.storage import Store

Splits = dict[str, list[str]]  # By a file's name. Only a card can put a file in several.

_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_IN_DATA = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
_ONE_OF_MANY = re.compile(r"(?:^|/)(?!data-)([A-Za-z]\w*)-\d{5}-of-\d{5}")
_NO_SPLITS = ("part", "shard", "chunk", "file", "batch")


def split_of_pictures(folder: str) -> str:
    """A class may be called `test tube` or `4_test`, so the word must be a folder's whole name, but for a year."""
    names = (re.sub(r"[-_ ]?(19|20)\d\d$", "", part) for part in folder.lower().split("/"))
    return next((_BY_WORD[name] for name in names if name in _BY_WORD), "train")


def split_by_name(name: str) -> str:
    """For a file that is read whatever else is there."""
    if not _IN_DATA.fullmatch(name) and (split := _by_folder(name)):
        return split
    if (sharded := _ONE_OF_MANY.search(name)) and sharded[1].lower() not in _NO_SPLITS:
        return _spelled(sharded[1])
    return _by_file(name) or "train"


def dataset_splits(store: Store, names: list[str], listed: Collection[str], chosen: str | None) -> tuple[Splits, bool]:
    """The splits of the data files `names`, and whether a card chose them. `listed` has all the folder's files."""
    if "dataset_dict.json" in listed and not chosen and (saved := _saved_splits(store)):
        return {name: [name.partition("/")[0]] for name in names if name.partition("/")[0] in saved}, False
    config = read_config(store, listed, chosen, must_choose=True)
    if config.data_files is None:
        inside = _by_layout([name.removeprefix(config.prefix) for name in names if name.startswith(config.prefix)])
        splits = {config.prefix + name: [split] for name, split in inside.items()}
    else:
        splits = config.splits(names)
    has_card = bool(config.data_files or config.prefix)
    if has_card and not splits:
        raise UsageError(
            f"the config {config.config_name} in {store.url('README.md')} names none of the files there, such as "
            f"{names[0]}.\nDownload its files, set input.config to another, or give a glob as --input."
        )
    return splits, has_card


def _saved_splits(store: Store) -> list[str]:
    """Those of `save_to_disk`, each of which has a folder."""
    try:
        return list(json.loads(store.read("dataset_dict.json") or b"")["splits"])
    except (ValueError, TypeError, KeyError):
        return []


def _by_layout(names: list[str]) -> dict[str, str]:
    """The first rule to find a split has all of its files, since `train.parquet` beside `train/` is likely a copy."""
    names = [name for name in names if not count_special(name)]
    if sharded := {name: _spelled(found[1]) for name in names if (found := _IN_DATA.fullmatch(name))}:
        return sharded
    splits: dict[str, str] = {}
    for rule in (_by_folder, _by_file, lambda _: "train"):
        found_by_rule, taken = {name: split for name in names if (split := rule(name))}, set(splits.values())
        splits |= {name: split for name, split in found_by_rule.items() if split not in taken}
        names = [name for name in names if name not in found_by_rule]
    return splits


def _by_folder(name: str) -> str | None:
    """That of the outermost folder which is named for one, or else has the word of just one."""
    parts = name.lower().split("/")[:-1]
    exact = (_BY_WORD[part] for part in parts if part in _BY_WORD)
    return next(exact, None) or next((found[0] for found in map(_splits_in, parts) if len(found) == 1), None)


def _by_file(name: str) -> str | None:
    return next(reversed(_splits_in(name.rpartition("/")[2])), None)


def _splits_in(text: str) -> list[str]:
    return list(dict.fromkeys(_BY_WORD[word] for word in re.findall("[a-z]+", text.lower()) if word in _BY_WORD))


def _spelled(split: str) -> str:
    return split.lower() if split.lower() in _BY_WORD else split
