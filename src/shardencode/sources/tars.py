"""WebDataset tar shards."""

import contextlib
import io
import json
import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

from shardencode.errors import ShardFailed
from shardencode.media.containers import decompressor, is_archive
from shardencode.media.kinds import KINDS
from shardencode.media.reads import Read
from shardencode.media.tarstream import DamagedTar, Member, NotATar, TarStream, TarTooLarge
from shardencode.options import RunOptions, option
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import FILE_KINDS, Restart
from shardencode.sources.files import FileSource
from shardencode.sources.rows import AdjacentRepeats
from shardencode.sources.tar_groups import Scattered, adjacent_groups, gathered_groups, records_of
from shardencode.storage import AccessDenied
from shardencode.storage.local import explained
from shardencode.wording import some

_ARCHIVES_TO_BE_SURE = 2  # After so many, the rest of a large tar of tars is not waited for.


class TarSource(FileSource):
    """`type = "webdataset"`."""

    salvage: bool = option(default=False, recipe=False)  # Keep what can be read of a damaged tar.

    suffixes: ClassVar = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.zstd")
    unique_keys: ClassVar = False

    def read(self, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Record | Restart]:
        try:
            file = self.store.stream(self.entry(shard))
            adjacent = adjacent_groups(self._members(file, shard, run, notes), run.max_sample_mb << 20)
            yield from self._records(shard, ((*group, file.tell() / shard.size) for group in adjacent), notes)
        except Scattered:
            yield Restart()
            notes.clear()
            members = self._members(self.store.stream(self.entry(shard)), shard, run, notes)
            with explained("sort a tar in", tempfile.gettempdir()), tempfile.TemporaryFile() as spool:
                groups = gathered_groups(members, spool, run.max_sample_mb << 20, self.kind)
                yield from self._records(shard, groups, notes)

    def _records(
        self, shard: Shard, groups: Iterable[tuple[str, dict[str, Member], float]], notes: Counter[str]
    ) -> Iterator[Record]:
        images, texts = [name for kind in self.file_kinds for name in self.named(kind)], self.named("text")
        count, archives, repeats = 0, list[str](), AdjacentRepeats(self)
        for key, members, position in groups:
            before = count
            for record in records_of(key, members, self.kind, images, texts, notes):
                record.position, record.key = position, repeats.key_for(record)
                if self.file_fields and not record.problem:
                    record.problem = self._lone_half(record)
                count += 1
                yield record
            if count == before:
                archives += [member.name for member in members.values() if is_archive(member.name)]
                if len(archives) > count + _ARCHIVES_TO_BE_SURE:
                    break
        if len(archives) > count:
            raise ShardFailed(
                f"{self.url(shard)} holds other archives, such as {archives[0]}, and those are not read in place.\n"
                "First unpack it with `tar xf`, and give the folder of the inner tars as --input. Unpack zip files too."
            )
        if archives:
            notes["archive inside the tar, which is not read; unpack it to encode its samples"] += len(archives)
        if not count and notes["stray file"]:
            raise ShardFailed(
                f"{self.url(shard)} holds files, but no image or caption by a usual name.\n"
                "Set input.image and input.text to the members' extensions."
            )
        promised = self._promised(shard)
        if count < promised:
            cause = f"it holds {count:,} samples, and the _stats.json beside it says {promised:,}"
            self._damaged(shard, cause, notes)

    def _members(self, file: io.BufferedReader, shard: Shard, run: RunOptions, notes: Counter[str]) -> Iterator[Member]:
        tar = TarStream(file, shard.size, max_member=run.max_sample_mb << 20, max_expansion=run.max_expansion)
        try:
            members = tar.members((lambda cause: self._damaged(shard, cause, notes)) if self.salvage else None)
            yield from map(self._as_field, members) if self.file_fields else members
        except NotATar as kind:
            raise ShardFailed(f"{self.url(shard)} is {kind}.") from None
        except DamagedTar as error:
            self._damaged(shard, str(error), notes)
        except TarTooLarge as error:
            raise ShardFailed(
                f"{self.url(shard)} is refused: {error}. If that is its true size, raise run.max_expansion."
            ) from None

    def _damaged(self, shard: Shard, cause: str, notes: Counter[str]) -> None:
        if not self.salvage:
            if parts := self._parts(shard):
                raise ShardFailed(
                    f"{self.url(shard)} is not a whole tar: {parts[0]} starts as one, and {parts[1]} does not.\n"
                    "If they are parts of one archive, join all its parts with `cat`. Otherwise replace the file."
                )
            raise ShardFailed(
                f"{self.url(shard)} is damaged: {cause}.\n"
                "Replace the file, or keep what can be read of it with --set input.salvage=true."
            )
        notes["damage passed over by input.salvage"] += 1

    def _parts(self, shard: Shard) -> list[str]:
        """The first two files of the shard's series, if they look like the start of one archive that was cut up."""
        series, folder = re.sub(r"\d+", "", shard.part[0]), posixpath.dirname(shard.part[0])
        with contextlib.suppress(AccessDenied):
            listed = self.store.list(folder, recursive=False) if self.store.can_list else ()
            entries = sorted(entry for entry in listed if re.sub(r"\d+", "", entry.name) == series and entry.size)
            starts = [self.store.read_range(entry, 0, min(entry.size, 512)) for entry in entries[:3]]
            are_tars = [bool(decompressor(start)) or start[257:262] == b"ustar" for start in starts]
            if len(starts) > 1 and are_tars[0] and not any(are_tars[1:]) and entries[1].size <= entries[0].size + 1:
                return [entry.name for entry in entries[:2]]
        return []

    def _as_field(self, member: Member) -> Member:
        """`0001/source.png` is a field of the sample `0001`, if the job reads `source`."""
        folder, _, base = member.name.rpartition("/")
        stem = base.lower().partition(".")[0]
        is_field = (
            folder.strip("./") and "." in base and (stem in self.named_fields or stem in KINDS["text"].usual_names)
        )
        return replace(member, name=f"{folder}.{base}") if is_field else member

    def _lone_half(self, record: Record) -> str | None:
        """An encoder that names no field would take a lone `source.png` for the sample's own picture."""
        for read in (read for read in self.reads if read.kind in FILE_KINDS and not read.fields):
            further = Read(read.kind, tuple(self.file_fields))
            found = list(filter(read.covers, record.fields))
            if found and all("." in name and further.covers(name) for name in found):
                return f"missing {read.kind}: it has only {some(found)}; input.{read.kind} names the sample's own"
        return None

    def _promised(self, shard: Shard) -> int:
        """The count that img2dataset wrote beside the tar, or 0."""
        with contextlib.suppress(AccessDenied, ValueError, TypeError, KeyError):
            return int(json.loads(self.store.read(f"{shard.name}_stats.json") or b"")["successes"])
        return 0
