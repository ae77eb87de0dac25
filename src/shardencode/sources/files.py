"""Finding input files: a folder, one file, a glob or a brace range."""

import fnmatch
import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import ClassVar

from braceexpand import braceexpand

from shardencode.errors import ShardFailed, UsageError
from shardencode.media.containers import ARCHIVE_EXTENSIONS
from shardencode.shard import Shard, fingerprint
from shardencode.sources.base import InputFile, Listing, Sieve, Source
from shardencode.sources.card import read_config
from shardencode.sources.pieces import whole_name
from shardencode.sources.splits import Splits, split_by_name
from shardencode.storage import AccessDenied, Entry, Store, absolute, in_parallel, split
from shardencode.storage.base import STATE_FOLDER
from shardencode.wording import some

log = logging.getLogger(__name__)


_MAX_NAMES = 2_000_000
_PART = re.compile(r"\.t(ar|gz)\b.*?[._-](part[-_.]?)?(\d+|a[a-z]{1,2})$", re.IGNORECASE)
_NUMBER = re.compile(r"(\d{1,15})(?:-of-\d+[^/]*|[^\d/]*)$")


def visible(entries: Iterable[Entry]) -> list[Entry]:
    """In path order, less hidden files, and what an aborted Spark job leaves."""
    hidden = re.compile(rf"(?:^|/)(?:\._|(?:\.[^/]*|__MACOSX|@eaDir|_temporary|{STATE_FOLDER})/)")
    return sorted(
        (entry for entry in entries if not hidden.search(entry.name)), key=lambda entry: entry.name.split("/")
    )


def extension(name: str) -> str:
    base = name.rpartition("/")[2]
    return base.rpartition(".")[2].lower() if "." in base else ""


def mention_broken_links(entries: Iterable[Entry]) -> None:
    if names := [entry.name for entry in entries if entry.is_broken_link]:
        log.warning("left out, as links to nothing: %s. If that is a folder of input, mount it", some(names, 3))


def is_behind(name: str, broken_links: Collection[str]) -> bool:
    """Whether the name, or a folder on the way to it, is one of these links."""
    return bool(broken_links) and any(
        part in broken_links for part in itertools.accumulate(name.split("/"), "{}/{}".format)
    )


def contents_text(entries: Iterable[Entry]) -> str:
    names = [entry.name for entry in entries]
    kinds = Counter(extension(name) or "(no extension)" for name in names)
    if not kinds:
        return "It is empty or does not exist."
    holds = f"It holds {some((f'{count:,} .{kind}' for kind, count in kinds.most_common()), 6)}."
    if any(_PART.search(name) for name in names):
        return f"{holds} If those are the parts of an archive, first join them with `cat`."
    packed = [kind for kind in kinds if kind in ARCHIVE_EXTENSIONS and not kind.startswith("t")]
    return f"{holds} A .{packed[0]} file is not read in place, so unpack it first." if packed else holds


class FileSource(Source):
    """An input in which each file is a shard."""

    suffixes: ClassVar[tuple[str, ...]]  # Of the files that are shards.

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        entries, missing, listed = self._find(without_outputs)
        links = {entry.name for entry in listed if entry.is_broken_link}
        unreachable = {s.name: self.url(s) for s in planned if is_behind(s.part[0], links) and self.covers(s)}
        nothing_there = None if entries else self._nothing_found(listed)
        if nothing_there and not unreachable:
            raise nothing_there
        shards = self._shards([*entries, *(Entry(name, 0, "") for name in missing)], listed, planned)
        if len({shard.name for shard in shards}) < len(shards):
            name = Counter(shard.name for shard in shards).most_common(1)[0][0]
            twins = some(shard.part[0] for shard in shards if shard.name == name)
            raise UsageError(f"{twins} in {self.store.root} would share one output. Rename one, or narrow --input.")
        numbers = {shard.number for shard in shards}
        if len(numbers) < len(shards) or -1 in numbers:
            for shard in shards:
                shard.number = -1
        absent = set(missing)
        present, lacking = ([s for s in shards if (s.part[0] in absent) == lacks] for lacks in (False, True))
        return Listing(present, lacking, unreachable, nothing_there)

    def look(self, planned: list[Shard]) -> Listing:
        root = self.store.root
        asked = [shard for shard in planned if self.covers(shard) or shard.was_at(root)]
        found = {e.name: e for e in self._named([shard.part[0] for shard in asked]) if not e.is_broken_link}
        return Listing([self._shard(found[s.part[0]], s.name, s.split) for s in asked if s.part[0] in found])

    def files_of(self, shard: Shard) -> list[InputFile]:
        return [InputFile(self.store, self.entry(shard))]

    def key_prefixes(self, shard: Shard) -> list[str]:
        return [f"{whole_name(shard.name)}/"]

    def splits_of(self, entries: list[Entry], listed: list[Entry]) -> Splits:
        """A file that is in none is left out. `listed` has the other files of the input's folder too."""
        names = [entry.name for entry in entries]
        config = read_config(self.store, {e.name for e in listed if self.is_folder}, None, must_choose=False)
        in_card = config.splits(names)
        return {n: in_card[n] if len(in_card.get(n, ())) == 1 else [split_by_name(self.stem(n))] for n in names}

    def stem(self, name: str) -> str:
        suffix = next((suffix for suffix in self.suffixes if name.lower().endswith(suffix)), "")
        return name[: len(name) - len(suffix)]

    @property
    def is_folder(self) -> bool:
        """Whether the path is a whole folder, and not a file, a glob or a brace range."""
        return not self._pattern[1]

    def named_count(self) -> int:
        return 0 if self._pattern[2] else len(self._pattern[1])

    def covers(self, shard: Shard) -> bool:
        return self._wanted(shard.part[0])

    def has_lost(self, absent: list[Shard]) -> bool:
        # A shorter set of files lacks the last, which spares a request for each.
        return any(map(self.covers, absent)) or any(not self.store.stat(shard.part[0]) for shard in absent[-1:])

    def would_read(self, names: Iterable[str]) -> bool:
        return any(map(self._wanted, names))

    def entry(self, shard: Shard) -> Entry:
        entry = Entry(shard.part[0], shard.size, shard.part[1])
        if entry.is_broken_link:
            raise ShardFailed(f"{self.url(shard)} is a link to nothing. Mount its disk, or remove the link.")
        return entry

    def url(self, shard: Shard) -> str:
        return self.store.url(shard.part[0])

    @cached_property
    def store(self) -> Store:
        return self.open_store(self._pattern[0])

    @cached_property
    def _pattern(self) -> tuple[str, list[str], bool]:
        """The root, the names or globs below it (none for a whole folder), and whether they are globs."""
        path = absolute(self.path)
        special = None if os.path.exists(path) else re.search(r"[*?\[{]", path)
        if not special:
            is_file = path.lower().endswith(self.suffixes) and not os.path.isdir(path)
            root, name = split(path)
            return (root, [name], False) if name and (is_file or os.path.isfile(path)) else (path, [], True)
        root, _, _ = path[: special.start()].rpartition("/")
        rest = path[len(root) + 1 :]
        try:
            names = list(itertools.islice(braceexpand(rest), _MAX_NAMES + 1))
        except ValueError:
            raise UsageError(f"{self.path} has an unmatched brace. A range looks like {{00000..00099}}.") from None
        if len(names) > _MAX_NAMES or root.endswith(":/"):
            raise UsageError(f"{self.path} spans buckets or over {_MAX_NAMES:,} names. Give a folder or a prefix.")
        return root or "/", list(dict.fromkeys(names)), bool(re.search(r"[*?\[]", rest))

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self._pattern[1])

    def _wanted(self, name: str) -> bool:
        _, patterns, are_globs = self._pattern
        if not are_globs:
            return name in self._names
        has_suffix = name.lower().endswith(self.suffixes)
        if not patterns:
            return has_suffix
        parts = name.split("/")
        return any((has_suffix or not glob.endswith("*")) and _matches(parts, glob.split("/")) for glob in patterns)

    def _find(self, without_outputs: Sieve) -> tuple[list[Entry], list[str], list[Entry]]:
        """The input's files, the names that it lacks, and all that was listed."""
        _, patterns, are_globs = self._pattern
        if are_globs:
            is_deep = not patterns or any("/" in pattern or "**" in pattern for pattern in patterns)
            listed = visible(without_outputs(list(self.store.list(recursive=is_deep))))
            mention_broken_links(entry for entry in listed if is_deep and not self._wanted(entry.name))
            return [entry for entry in listed if self._wanted(entry.name)], [], listed
        listed = list(self._named(patterns))
        named = {entry.name: entry for entry in listed}
        return [named[n] for n in patterns if n in named], [name for name in patterns if name not in named], listed

    def _nothing_found(self, listed: list[Entry]) -> UsageError:
        if not self._pattern[2]:
            return UsageError(f"nothing is at {self.path}.\nCorrect --input.")
        return UsageError(
            f"no {self.suffixes[0]} file at {self.path}. {contents_text(listed)}\n"
            "Correct --input, or --set input.type= one of webdataset, parquet, folder, manifest, csv."
        )

    def _named(self, names: list[str]) -> Iterator[Entry]:
        if len(names) > 1 and self.store.can_list:
            try:
                return iter(list(self.store.list(recursive=any("/" in name for name in names))))
            except AccessDenied:  # Public buckets often allow reading and not listing.
                pass
        return filter(None, in_parallel(self.store.stat, names))

    def _shards(self, entries: list[Entry], listed: list[Entry], planned: list[Shard]) -> list[Shard]:
        """One for each file and split. A planned shard keeps its split, which its output may be named after."""
        splits, before = self.splits_of(entries, listed), defaultdict[str, dict[str, str]](dict)
        for shard in planned:
            before[shard.part[0]][shard.name] = shard.split
        shards, kept = [], []
        for entry in entries:
            stem, had = self.stem(entry.name), before.get(entry.name, {})
            now = {f"{stem}.{its}" if at else stem: its for at, its in enumerate(splits.get(entry.name, ()))}
            shards += [self._shard(entry, name, its) for name, its in (had or now).items()]
            kept += [stem] if had and set(had.values()) != set(now.values()) else []
        if kept:
            log.warning("the input's splits have changed. This output keeps those that it had for %s", some(kept, 3))
        return shards

    def _shard(self, entry: Entry, name: str, its_split: str) -> Shard:
        number = _NUMBER.search(name)
        return Shard(
            name=name,
            number=int(number[1]) if number else -1,
            size=entry.size,
            fingerprint=fingerprint(self.store.root, [name, entry.size], entry.version),
            part=[entry.name, entry.version],
            split=its_split,
        )


def _matches(parts: list[str], globs: list[str]) -> bool:
    if not parts or not globs:
        return not parts and not globs
    if globs[0] == "**":
        return len(globs) == 1 or any(_matches(parts[at:], globs[1:]) for at in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], globs[0]) and _matches(parts[1:], globs[1:])
