"""A Hugging Face dataset's card: its configs, and the files that they name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from shardencode.errors import UsageError, first_line
from shardencode.storage import Store
from shardencode.wording import some, suggest

_NAMES = ("README.md", ".huggingface.yaml")
_FRONT_MATTER = re.compile(r"\s*---[\r\n](.*?)[\r\n]---", re.DOTALL)
_MOST_REPEATED = 100_000  # Values that YAML's aliases may stand for.


class _SplitFiles(msgspec.Struct):
    """An entry of `data_files`."""

    split: str | int  # Its name.
    path: str | list[str]  # Globs.


class Config(msgspec.Struct):
    """An entry of `configs`."""

    config_name: str | int | float = "default"  # YAML takes a name such as 2020 for a number.
    default: bool = False  # It is the one to read if the job names none.
    data_dir: str | None = None  # Where the globs start.
    data_files: str | list[str | _SplitFiles] | None = None  # Globs.
    metadata_filenames: list[str] | None = None  # In place of metadata.csv and its kin.

    @property
    def prefix(self) -> str:
        folder = posixpath.normpath(self.data_dir or ".")
        return "" if folder == "." else f"{folder}/"

    def splits(self, names: list[str]) -> dict[str, list[str]]:
        """For the files that `data_files` matches."""
        from fsspec.utils import glob_translate

        splits = defaultdict[str, list[str]](list)
        for entry in _as_list(self.data_files or []):
            split, paths = ("train", entry) if isinstance(entry, str) else (str(entry.split), entry.path)
            for glob in (posixpath.normpath(self.prefix + path) for path in _as_list(paths)):
                for name in filter(re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", glob))).match, names):
                    if count_special(name) == count_special(glob) and split not in splits[name]:
                        splits[name].append(split)
        return dict(splits)


def read_config(store: Store, listed: Collection[str], chosen: str | None, *, must_choose: bool) -> Config:
    """The one that `input.config` names, or the default. `listed` has the folder's files."""
    configs = {str(config.config_name): config for name in _NAMES if name in listed for config in _read(store, name)}
    defaults = [c for name, c in configs.items() if len(configs) == 1 or name == "default" or c.default]
    if chosen in configs:
        return configs[chosen]
    if chosen and (configs or chosen != "default"):
        raise UsageError(f"{store.root} has no config {chosen}, which input.config names. {suggest(chosen, configs)}")
    if len(defaults) == 1:
        return defaults[0]
    if configs and (must_choose or any(config.metadata_filenames for config in configs.values())):
        raise UsageError(f"{store.root} has the configs {some(configs)}, and no default. Set input.config to one.")
    return Config()


def count_special(path: str) -> int:
    """Hidden files, and folders such as __pycache__, are read only through a glob that spells them out."""
    return len(re.findall(r"(?:^|/)(?:\.|__[^/]*(?=/))", path))


def _read(store: Store, name: str) -> list[Config]:
    text = (store.read(name) or b"").decode("utf-8-sig", "replace")
    if name.endswith(".md"):
        text = found[1] if (found := _FRONT_MATTER.match(text)) else ""
    if "configs" not in text:
        return []
    import yaml

    try:
        _refuse_expansion(yaml.parse(text, yaml.SafeLoader))
        card = yaml.safe_load(text)
        configs = msgspec.convert((isinstance(card, dict) and card.get("configs")) or [], list[Config | str])
        return [config for config in configs if isinstance(config, Config)]  # Old cards list only names.
    except (yaml.YAMLError, RecursionError, ValueError, msgspec.ValidationError) as error:
        raise UsageError(
            f"the configs in {store.url(name)} cannot be read: its YAML is not valid ({first_line(error)}).\n"
            "Correct the file, or remove it."
        ) from None


def _refuse_expansion(events: Iterable[Any]) -> None:
    """Aliases of aliases let a few lines stand for billions of values."""
    import yaml

    sizes, opened, count, repeated = dict[str, int](), [], 0, 0
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[str(anchor)] = count - start
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(str(event.anchor), 1)
            count, repeated = count + size, repeated + size
            if repeated > _MOST_REPEATED:
                raise ValueError(f"its aliases stand for over {_MOST_REPEATED:,} values")
        count += 1


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
