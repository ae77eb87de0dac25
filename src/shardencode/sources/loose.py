"""Inputs whose samples are separate files. The plan fixes which of them make a shard."""

import contextlib
import json
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from shardencode.errors import UsageError
from shardencode.media.containers import is_base64_image, without_compression
from shardencode.options import RunOptions, option
from shardencode.sample import META_NAMES, Record
from shardencode.shard import Shard, digest, fingerprint
from shardencode.sources.base import InputFile, Listing, NoInput, Sieve, Source
from shardencode.sources.files import finder, is_behind
from shardencode.storage import Entry, Store, absolute, in_parallel


@dataclass
class Row:
    """One sample, as the plan lists it."""

    key: str  # Unique in the input.
    fields: dict[str, Any] = field(default_factory=dict)  # Those that the list itself holds.
    files: dict[str, Entry] = field(default_factory=dict)  # Fields that are read from files.
    problem: str | None = None  # Why it is known to be bad.
    lacks_image: bool = False  # A list names one that is not there. The plan does not hold this.
    filtered: str | None = None  # The name under which it is left out on purpose.
    split: str = "train"  # The plan holds this for its shard.

    def traits(self) -> set[int | str | None]:
        """What may survive a move. A row that has its key and one of these is taken for the same sample."""
        size = self.files["image"].size if "image" in self.files else None
        return {size, digest(json.dumps(self.fields, sort_keys=True)) if self.fields else None} - {None}

    def packed(self) -> str:
        files = {name: entry[:3] for name, entry in self.files.items()}
        parts = [self.key, self.fields, files, self.problem, *([self.filtered] if self.filtered else [])]
        return json.dumps(parts, separators=(",", ":"))


def _unpack(part: str) -> Iterator[Row]:
    for line in part.splitlines():
        key, fields, files, problem, *filtered = json.loads(line)
        entries = {name: Entry(*entry) for name, entry in files.items()}
        yield Row(key, fields, entries, problem, filtered=filtered[0] if filtered else None)


class LooseSource(Source):
    """A subclass writes `rows`."""

    shard_size: int = option(default=1000, recipe=False, minimum=1)  # Samples in a new shard.

    def rows(self, without_outputs: Sieve) -> Iterator[Row | Entry]:
        """Every sample, and every broken link, which may stand for many. Then NoInput, if no file is there."""
        raise NotImplementedError

    @property
    def files(self) -> Store:
        """Where the rows' files are."""
        return self.store

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        homes = {row.key: shard.name for shard in planned for row in _unpack(shard.part)}
        members: dict[str, list[str]] = defaultdict(list, {shard.name: [] for shard in planned})
        has_moved = any(not shard.was_at(self._place) for shard in planned)
        traits = {row.key: row.traits() for shard in planned for row in _unpack(shard.part)} if has_moved else {}
        before, kept, sizes = len(homes), 0, Counter[str]()
        splits, filling = {shard.name: shard.split for shard in planned}, dict[str, str]()  # A shard has one split.
        links, lacking, nothing_there = set[str](), set[str](), None
        added, kept_splits = list[tuple[str, str, str]](), dict[tuple[str, str], str]()
        try:
            for row in self.rows(without_outputs):
                if isinstance(row, Entry):
                    links.add(row.name)
                    continue
                if row.key in homes:
                    kept += not has_moved or not row.traits().isdisjoint(traits.get(row.key, ()))
                    if row.lacks_image:
                        lacking.add(row.key)
                    members[homes[row.key]].append(row.packed())
                    kept_splits[posixpath.dirname(row.key), row.split] = splits[homes[row.key]]
                else:
                    added.append((row.key, row.split, row.packed()))
        except NoInput as error:
            nothing_there = error
        for key, its_split, packed in added:
            its_split = kept_splits.get((posixpath.dirname(key), its_split), its_split)  # That of its neighbours.
            if key not in homes:
                if sizes[its_split] % self.shard_size == 0:
                    filling[its_split] = f"{len(splits):05d}"
                    splits[filling[its_split]] = its_split
                homes[key] = filling[its_split]
                sizes[its_split] += 1
            members[homes[key]].append(packed)
        unreachable = self._unreachable(planned, links, lacking) if links or lacking else {}
        if nothing_there and (has_moved or not unreachable):
            raise nothing_there
        if before and (kept < before / 2 if has_moved else sizes and not kept and not unreachable):
            raise UsageError(
                f"{self.path} lacks {before - kept:,} of the {before:,} samples that this output was made from, "
                "so a run would erase them.\n"
                "Correct --input, or use another --output."
            )
        shards = [self._shard(name, "\n".join(members.pop(name)), splits[name]) for name in list(members)]
        return Listing(shards, [], unreachable, nothing_there)

    def look(self, planned: list[Shard]) -> Listing:
        """Another release may have planned other rows and fields than `rows` gives, so only the planned ones count."""
        listed: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(UsageError):
            listed = {row.key: row.fields for row in self.rows(list) if isinstance(row, Row)}
        find, listing = finder(self.files), Listing([])
        for shard in planned:
            rows, had, has = [], 0, 0
            for row in _unpack(shard.part):
                files = {name: entry for name, old in row.files.items() if (entry := find(old.name))}
                fields = {name: listed.get(row.key, {}).get(name, value) for name, value in row.fields.items()}
                rows.append(replace(row, fields=fields, files=files).packed())
                had += sum(not entry.is_broken_link for entry in row.files.values())
                has += sum(not entry.is_broken_link for entry in files.values())
                if lost := [e.name for name, e in row.files.items() if name not in files or files[name].is_broken_link]:
                    is_named = row.key in listed and "image" not in files
                    if not row.problem and (is_named or any(entry.is_broken_link for entry in files.values())):
                        listing.unreachable.setdefault(shard.name, self.files.url(lost[0]))
            if has or not had:
                listing.shards.append(self._shard(shard.name, "\n".join(rows), shard.split))
        return listing

    def files_of(self, shard: Shard) -> list[InputFile]:
        rows = (row for row in _unpack(shard.part) if not row.problem and not row.filtered)
        return [InputFile(self.files, entry, row.key, name) for row in rows for name, entry in row.files.items()]

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record]:
        rows = list(_unpack(shard.part))
        records = in_parallel(lambda row: self._record(row, run), rows, 16 if self.files.remote else 1)
        for done, record in enumerate(records, 1):
            record.position = done / len(rows)
            yield record

    def sample_count(self, shard: Shard) -> int:
        return len(shard.part.splitlines())

    @property
    def _place(self) -> str:
        return f"{absolute(self.path)} {self.files.root}"

    def _unreachable(self, planned: list[Shard], links: set[str], lacking: set[str]) -> dict[str, str]:
        """`lacking` has the keys of rows without their image."""
        found: dict[str, str] = {}
        for shard in planned:
            for row in _unpack(shard.part):
                for entry in row.files.values():
                    if not entry.is_broken_link and (row.key in lacking or is_behind(entry.name, links)):
                        found.setdefault(shard.name, self.files.url(entry.name))
        return found

    def _record(self, row: Row, run: RunOptions) -> Record:
        if row.filtered:
            return Record(row.key, row.fields, filtered=row.filtered)
        size = sum(entry.size for entry in row.files.values())
        if size > run.max_sample_mb << 20:
            return Record(row.key, {}, problem=f"sample too large: its {size:,} bytes are over run.max_sample_mb")
        fields = row.fields | {name: b"".join(self.files.blocks(entry)) for name, entry in row.files.items()}
        if not (fields.keys() & META_NAMES or any(without_compression(name) == "json" for name in row.files)):
            is_inline = isinstance(image := fields.get("image"), str) and is_base64_image(image)
            fields["meta"] = {name: value for name, value in row.fields.items() if not is_inline or name != "image"}
        return Record(row.key, fields, problem=row.problem)

    def _shard(self, name: str, part: str, split: str) -> Shard:
        content, versions, size = [], [], 0
        for row in _unpack(part):
            sizes = [[role, entry.size] for role, entry in row.files.items()]
            is_left_out = bool(row.problem or row.filtered)
            content.append(digest([row.key, json.dumps(row.fields, sort_keys=True), sizes, is_left_out]))
            versions += [entry.version for entry in row.files.values()]
            size += sum(entry.size for entry in row.files.values())
        identity = fingerprint(self._place, [name, *content], versions)
        size = size or len(part)  # Text alone has no files.
        return Shard(name=name, size=size, fingerprint=identity, part=part, split=split)
