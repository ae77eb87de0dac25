"""Which split a file is in. For a whole dataset these are the rules of the `datasets` library."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shardencode.errors import UsageError, first_line
from shardencode.storage import Store
from shardencode.wording import some, suggest

Splits = dict[str, list[str]]  # By a file's name. Most files are in one split.

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_BY_WORD = {word: split for split, words in _WORDS.items() for word in words}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]")
_IN_DATA = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
_ONE_OF_MANY = re.compile(r"(?:^|/)(?!data-)([A-Za-z]\w*)-\d{5}-of-\d{5}")
_NO_SPLITS = ("part", "shard", "chunk", "file", "batch")
_CARDS = ("README.md", ".huggingface.yaml")
_FRONT_MATTER = re.compile(r"\s*---[\r\n]+(.*?)[\r\n]+---", re.DOTALL)


def split_by_name(name: str) -> str:
    """For a file that is read whatever else is there. Its folder counts first, and letter case does not."""
    folder, _, base = name.rpartition("/")
    if not _IN_DATA.fullmatch(name) and (split := split_of_folder(folder)):
        return split
    if (sharded := _ONE_OF_MANY.search(name)) and sharded[1] not in _NO_SPLITS:
        return sharded[1]
    return next(reversed(_splits_in(re.findall("[a-z]+", base.lower()))), "train")


def split_of_folder(folder: str, *, exactly: bool = False) -> str | None:
    """That of the outermost folder which is named for one. Without `exactly`, `train2017` will do if none is."""
    parts = folder.lower().split("/")
    loose = () if exactly else (_splits_in(re.findall("[a-z]+", part)) for part in parts)
    return next(iter(_splits_in(parts)), None) or next((found[0] for found in loose if len(found) == 1), None)


def dataset_splits(store: Store, names: list[str], listed: Collection[str], config: str | None) -> tuple[Splits, bool]:
    """The splits of the data files `names`, and whether a card gave them. `listed` has the folder's other files too."""
    if "dataset_dict.json" in listed and not config and (saved := _saved_splits(store)):
        return {name: [name.partition("/")[0]] for name in names if name.partition("/")[0] in saved}, False
    configs = read_configs(store, listed)
    if not configs and config in (None, "default"):
        return _by_layout(names), False
    chosen = config or default_config(configs)
    if chosen is None:
        raise UsageError(f"{store.root} has the configs {some(configs)}, and no default. Set input.config to one.")
    if chosen not in configs:
        raise UsageError(f"{store.root} has no config {chosen}, which input.config names. {suggest(chosen, configs)}")
    if not (splits := _by_config(store, configs[chosen], names)):
        raise UsageError(
            f"the config {chosen} in {store.url('README.md')} names none of the files there, such as {names[0]}.\n"
            f"Download its files, set input.config to one of {some(configs)}, or give a glob as --input."
        )
    return splits, True


def card_splits(store: Store, names: list[str], listed: Collection[str]) -> dict[str, str]:
    """The files that a card's default config lists in just one split. A card that cannot be read lists none."""
    try:
        configs = read_configs(store, listed)
        config = configs.get(default_config(configs) or "", {})
        splits = _by_config(store, config, names) if config.get("data_files") else {}
    except UsageError:
        return {}
    return {name: found[0] for name, found in splits.items() if len(found) == 1}


def read_configs(store: Store, listed: Collection[str]) -> dict[str, dict[str, Any]]:
    configs: Any = []
    for name in (name for name in _CARDS if name in listed):
        import yaml

        text = (store.read(name) or b"").decode("utf-8-sig", "replace")
        if name.endswith(".md"):
            text = found[1] if (found := _FRONT_MATTER.match(text)) else ""
        try:
            card = yaml.safe_load(text)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise _bad_card(store, name, f"its YAML is not valid ({first_line(error)})") from None
        configs = card.get("configs", configs) if isinstance(card, dict) else configs
    try:
        return {str(config["config_name"]): config for config in configs or ()}
    except (TypeError, KeyError):
        raise _bad_card(store, _CARDS[0], "`configs` is not a list of entries that each have a config_name") from None


def default_config(configs: Mapping[str, Mapping[str, Any]]) -> str | None:
    defaults = [name for name, c in configs.items() if len(configs) == 1 or name == "default" or c.get("default")]
    return defaults[0] if len(defaults) == 1 else None


def _bad_card(store: Store, name: str, cause: str) -> UsageError:
    return UsageError(
        f"the splits in {store.url(name)} cannot be read: {cause}.\nCorrect the file, or give a glob as --input."
    )


def _saved_splits(store: Store) -> list[str]:
    """Those of `save_to_disk`, each of which has a folder."""
    try:
        return list(json.loads(store.read("dataset_dict.json") or b"")["splits"])
    except (ValueError, TypeError, KeyError):
        return []


def _by_config(store: Store, config: Mapping[str, Any], names: list[str]) -> Splits:
    from fsspec.utils import glob_translate

    folder = posixpath.normpath(str(config.get("data_dir") or "."))
    prefix, entries = "" if folder == "." else f"{folder}/", config.get("data_files")
    if entries is None:
        inside = _by_layout([name.removeprefix(prefix) for name in names if name.startswith(prefix)])
        return {prefix + name: splits for name, splits in inside.items()}
    splits: Splits = defaultdict(list)
    try:
        for entry in _as_list(entries):
            split, paths = (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else ("train", entry)
            for glob in (posixpath.normpath(prefix + path) for path in _as_list(paths)):
                for name in filter(re.compile(glob_translate(glob)).match, names):
                    if split not in splits[name] and _count_special(name) == _count_special(glob):
                        splits[name].append(split)
    except (TypeError, KeyError, ValueError):
        raise _bad_card(store, _CARDS[0], "`data_files` is not a list of globs, or of splits with a path") from None
    return {name: found for name, found in splits.items() if found}


def _by_layout(names: list[str]) -> Splits:
    """The first of these to find any split decides: data/NAME-00000-of-00001, the folders, and the files' names."""
    names = [name for name in names if not _count_special(name)]
    if sharded := {name: [found[1]] for name in names if (found := _IN_DATA.fullmatch(name))}:
        return sharded
    for part in (0, 2):
        words = {name: set(_BETWEEN_WORDS.split(name.rpartition("/")[part])) for name in names}
        found_in = {name: [split for split in _WORDS if words[name].intersection(_WORDS[split])] for name in names}
        if any(found_in.values()):
            return {name: splits for name, splits in found_in.items() if splits}
    return {name: ["train"] for name in names}


def _count_special(path: str) -> int:
    """Hidden files, and folders such as __pycache__, are read only through a glob that spells them out."""
    return len(re.findall(r"(?:^|/)(?:\.|__[^/]*(?=/))", path))


def _splits_in(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(_BY_WORD[word] for word in words if word in _BY_WORD))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
