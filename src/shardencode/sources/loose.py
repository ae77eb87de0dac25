"""Inputs whose samples are separate files. The plan fixes which of them make a shard."""

import contextlib
import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from shardencode.errors import UsageError
from shardencode.media.containers import is_base64_image, without_compression
from shardencode.media.fields import JSON_NAMES, Decoding
from shardencode.media.reads import ANYTHING
from shardencode.options import RunOptions, option
from shardencode.reasons import over_limit
from shardencode.sample import Record
from shardencode.shard import Shard, digest, fingerprint
from shardencode.sources.base import FILE_KINDS, InputFile, Listing, NoInput, Sieve, Source
from shardencode.sources.fetching import fetched, is_left_in_place
from shardencode.sources.files import extension, is_behind
from shardencode.sources.loose_rows import FURTHER, LooseRow, unpack
from shardencode.sources.paths import Paths
from shardencode.sources.rows import NOT_IN_METADATA
from shardencode.storage import Entry, Store, absolute, in_parallel, split


class LooseSource(Source):
    """A subclass writes `rows`."""

    shard_size: int = option(default=1000, recipe=False, minimum=1)  # Samples in a new shard.

    def rows(self, without_outputs: Sieve) -> Iterator[LooseRow | Entry]:
        """Every sample, and every broken link, which may stand for many. Then NoInput, if no file is there."""
        raise NotImplementedError

    @property
    def files(self) -> Store:
        """Where the rows' files are."""
        return self.store

    def main_field(self, kind: str) -> str | None:
        """Here [input] names a column of paths, which stays as it is."""
        return kind if getattr(self, kind) in (None, kind) else f"{getattr(self, kind)} file"

    def decoding(self, run: RunOptions, draft: int | None = None) -> Decoding:
        renamed = {kind: name for kind in self.file_kinds if (name := self.main_field(kind))}
        return replace(super().decoding(run, draft), renamed=renamed)

    def plan(self, planned: list[Shard], without_outputs: Sieve) -> Listing:
        homes = {row.key: shard.name for shard in planned for row in unpack(shard.part)}
        members: dict[str, list[str]] = defaultdict(list, {shard.name: [] for shard in planned})
        has_moved = any(not shard.was_at(self._place) for shard in planned)
        traits = {row.key: row.traits() for shard in planned for row in unpack(shard.part)} if has_moved else {}
        before, kept, sizes = len(homes), 0, Counter[str]()
        splits, filling = {shard.name: shard.split for shard in planned}, dict[str, str]()  # A shard has one split.
        links, lacking, nothing_there = set[str](), set[str](), None
        try:
            for row in self.rows(without_outputs):
                if isinstance(row, Entry):
                    links.add(row.name)
                    continue
                if row.key in homes:
                    kept += not has_moved or not row.traits().isdisjoint(traits.get(row.key, ()))
                    if row.lacks_image:
                        lacking.add(row.key)
                else:
                    if sizes[row.split] % self.shard_size == 0:
                        filling[row.split] = f"{len(splits):05d}"
                        splits[filling[row.split]] = row.split
                    homes[row.key] = filling[row.split]
                    sizes[row.split] += 1
                members[homes[row.key]].append(row.packed())
        except NoInput as error:
            nothing_there = error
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
        listed = defaultdict[str, deque[dict[str, Any]]](deque)  # Faulty rows may share a key.
        with contextlib.suppress(UsageError):
            for each in (row for row in self.rows(list) if isinstance(row, LooseRow)):
                listed[each.key].append(each.fields)
        paths, listing = cache(lambda store: Paths(store, (), lists=True)), Listing([])

        def find(old: Entry) -> Entry | None:
            store, inner = self._located(old)
            entry = paths(store).stat(inner.name)
            return entry and entry._replace(name=old.name)

        for shard in planned:
            rows, had, has = [], 0, 0
            for row in unpack(shard.part):
                files = {name: entry for name, old in row.files.items() if (entry := find(old))}
                now = listed[row.key].popleft() if listed.get(row.key) else {}
                fields = {name: now.get(name, value) for name, value in row.fields.items()}
                rows.append(replace(row, fields=fields, files=files).packed())
                had += sum(not entry.is_broken_link for entry in row.files.values())
                has += sum(not entry.is_broken_link for entry in files.values())
                if lost := [e.name for name, e in row.files.items() if name not in files or files[name].is_broken_link]:
                    is_named = row.key in listed and files.keys().isdisjoint(FILE_KINDS)
                    if not row.problem and (is_named or any(entry.is_broken_link for entry in files.values())):
                        listing.unreachable.setdefault(shard.name, self.files.url(lost[0]))
            if has or not had:
                listing.shards.append(self._shard(shard.name, "\n".join(rows), shard.split))
        return listing

    def files_of(self, shard: Shard) -> list[InputFile]:
        rows = (row for row in unpack(shard.part) if not self._is_left_out(row))
        files = ((row.key, role, entry) for row in rows for role, entry in row.files.items())
        return [InputFile(*self._located(entry), key, self._field(role)) for key, role, entry in files]

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record]:
        rows = list(unpack(shard.part))
        records = in_parallel(lambda row: self.record(row, run), rows, 16 if self.files.remote else 1)
        for done, record in enumerate(records, 1):
            record.position = done / len(rows)
            yield record

    def read_some(
        self, shard: Shard, run: RunOptions, notes: Counter[str], wants: Callable[[str], bool]
    ) -> Iterator[Record]:
        part = "\n".join(row.packed() for row in unpack(shard.part) if wants(row.key))
        return self.read(replace(shard, part=part), run, notes)

    def sample_count(self, shard: Shard) -> int:
        return len(shard.part.splitlines())

    @property
    def _place(self) -> str:
        return f"{absolute(self.path)} {self.files.root}"

    def _unreachable(self, planned: list[Shard], links: set[str], lacking: set[str]) -> dict[str, str]:
        """`lacking` has the keys of rows without their image."""
        found: dict[str, str] = {}
        for shard in planned:
            for row in unpack(shard.part):
                for entry in row.files.values():
                    if not entry.is_broken_link and (row.key in lacking or is_behind(entry.name, links)):
                        found.setdefault(shard.name, self.files.url(entry.name))
        return found

    def record(self, row: LooseRow, run: RunOptions) -> Record:
        if row.filtered and self._is_left_out(row):
            return Record(row.key, row.fields, filtered=row.filtered)
        files = self._needed(row)
        if (
            size := sum(e.size for e in files.values() if not is_left_in_place(self, e, run))
        ) > run.max_sample_mb << 20:
            problem = over_limit("max_sample_mb", f"sample too large: its {size:,} bytes are over")
            return Record(row.key, {}, problem=problem)
        fields = dict(row.fields)
        for name, (store, entry) in zip(files, map(self._located, files.values()), strict=True):
            fields[name] = fetched(self, store, entry, run)
        if not (fields.keys() & JSON_NAMES or any(without_compression(name) == "json" for name in row.files)):
            inline = {self._field(kind) for kind in self.file_kinds} | self.file_fields.keys()
            fields["meta"] = {n: v for n, v in row.fields.items() if n not in inline or not is_base64_image(str(v))}
        for kind in self.file_kinds - self.file_fields.keys() if ANYTHING in self.reads else ():
            if self._field(kind) in fields:  # Where a user's encoder looks for it.
                fields[kind] = fields[self._field(kind)]
        return Record(row.key, fields, problem=row.problem, filtered=row.filtered)

    def _needed(self, row: LooseRow) -> dict[str, Entry]:
        """By field. If a caption is lacking, the small files are read too, for the reason to name their fields."""
        files = {self._field(role): entry for role, entry in row.files.items()}
        for kind in self.file_kinds[1:] if self.kind in row.files else ():  # A picture among videos is one too.
            if extension(row.files[self.kind].name) in FILE_KINDS[kind].extensions and self.wants(self._field(kind)):
                files[self._field(kind)] = row.files[self.kind]
        if all(map(self.wants, files)):
            return files
        names = [*row.fields, *files, "meta"]
        is_lacking = any(not any(map(read.covers, names)) for read in self.reads if read.kind)
        return {n: e for n, e in files.items() if self.wants(n) or (is_lacking and not self.kind_of(e.name))}

    def _field(self, role: str) -> str:
        return (self.main_field(role) or role) if role in FILE_KINDS else role.removeprefix(FURTHER)

    def _is_left_out(self, row: LooseRow) -> bool:
        """A joined table may have the caption that the metadata lacks."""
        return bool(row.problem or (row.filtered and not (self.has_join and row.filtered == NOT_IN_METADATA)))

    def _located(self, entry: Entry) -> tuple[Store, Entry]:
        """For a file that may be named by its whole path, on other storage."""
        if "://" not in entry.name and not (self.files.remote and entry.name.startswith("/")):
            return self.files, entry
        folder, name = split(entry.name)
        return self._other_store(folder), entry._replace(name=name)

    @cached_property
    def _other_store(self) -> Callable[[str], Store]:
        return cache(self.open_store)

    def _shard(self, name: str, part: str, split: str) -> Shard:
        content, versions, size = [], [], 0
        for row in unpack(part):
            sizes = [[role, entry.size] for role, entry in row.files.items()]
            content.append(digest([row.key, json.dumps(row.fields, sort_keys=True), sizes, self._is_left_out(row)]))
            versions += [entry.version for entry in row.files.values()]
            size += sum(entry.size for entry in row.files.values())
        identity = fingerprint(self._place, [name, *content], versions)
        size = size or len(part)  # Text alone has no files.
        return Shard(name=name, size=size, fingerprint=identity, part=part, split=split)
