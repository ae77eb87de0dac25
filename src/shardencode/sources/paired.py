"""`input.folders`: files in other folders, which are fields of the samples that have their names."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from shardencode.errors import UsageError
from shardencode.media.containers import without_compression
from shardencode.sources.base import Source
from shardencode.sources.files import extension, visible
from shardencode.sources.loose_rows import FURTHER, LooseRow
from shardencode.sources.paths import composed, tidy
from shardencode.storage import Entry, absolute, join, split
from shardencode.wording import some


class PairedFolder:
    """One entry of `input.folders`. Folders of its name inside the input count first, then one beside the input.

    A file outside the input has its whole path for a name.
    """

    def __init__(self, source: Source, field: str, folder: str, entries: list[Entry]) -> None:
        self.field, self._source, self._folder = field, source, tidy(folder).rstrip("/")
        # By the folder that holds this one, and the path below this one without the extension.
        self._files = defaultdict[tuple[str, str], list[Entry]](list)
        self._owners: dict[str, str] = {}
        self._root = ""
        for entry in entries:
            above, found, below = f"/{entry.name}".partition(f"/{self._folder}/")
            if found:
                self._add(above.lstrip("/"), below, entry)
        self.inside = {entry.name for files in self._files.values() for entry in files}
        if not self.inside:
            self._add_outside()

    def add_to(self, row: LooseRow) -> None:
        """Give it its file, or say what is wrong."""
        files = self._fitting(self._files_of(composed(row.key)))
        for entry in files:
            other = self._owners.setdefault(entry.name, row.key)
            if posixpath.dirname(other) != posixpath.dirname(row.key):
                raise UsageError(
                    f"{entry.name} fits both {other} and {row.key} in {self._source.path}.\n"
                    "Give the folder of the samples' own pictures as --input, or add the other to input.folders."
                )
        kind = self._source.file_fields.get(self.field)
        if len(files) > 1:
            row.problem = f"two files for {self.field}: {some(entry.name for entry in files)}; remove all but one"
        elif files and not files[0].is_broken_link:
            row.files.pop(self.field, None)  # One beside the picture.
            row.files[FURTHER + self.field] = files[0]
        elif kind or files:
            row.problem = f"missing {kind or 'field'} {self.field}: {self._folder} has no file for {row.key}"
            row.lacks_image = bool(files)

    def _files_of(self, name: str) -> list[Entry]:
        parts = name.split("/")
        for depth in reversed(range(len(parts))):
            above = "/".join(parts[:depth])
            # In the input, this folder may stand beside the sample's own.
            for below in ("/".join(parts[at:]) for at in ((depth, depth + 1) if self.inside else (depth,))):
                if files := self._files.get((above, below)) or self._files.get((above, below.rpartition(".")[0])):
                    return files
        return []

    def unpaired(self) -> Iterator[tuple[str, str]]:
        """The key and the problem of each picture that no sample has taken."""
        is_read = self.field in self._source.file_fields
        for files in self._files.values():
            for entry in files:
                if entry.name not in self._owners and is_read and (kind := self._source.kind_of(entry.name)):
                    key = entry.name if self.inside else f"..{entry.name.removeprefix(self._root)}"
                    yield key, f"missing {kind}: {self._source.path} has no other half for {key}"

    def _add(self, above: str, below: str, entry: Entry) -> None:
        self._files[composed(above), composed(without_compression(below).rpartition(".")[0])].append(entry)

    def _add_outside(self) -> None:
        place, places = absolute(self._source.path), []
        if self._folder.startswith(("/", "~")) or "://" in self._folder:
            places.append(absolute(self._folder))
        for _ in () if places else self._folder.split("/"):  # `data/control` may start where `data/target` does.
            place = split(place)[0]
            places.append(join(place, self._folder.replace("../", "")))
        for place in places:
            store = self._source.open_store(place)
            self._root = store.root.rpartition("/")[0]
            for entry in visible(store.list()):
                self._add("", entry.name, entry._replace(name=store.url(entry.name)))
            if self._files:
                return
        raise UsageError(
            f"input.folders.{self.field} names {self._folder}, and no such folder with files is in {self._source.path}"
            f" or at {' or '.join(places)}. Correct it."
        )

    def _fitting(self, files: list[Entry]) -> list[Entry]:
        """A folder of pictures may have captions too, and the other way round."""
        named = [entry for entry in files if extension(without_compression(entry.name)) == self.field.lower()]
        media = [entry for entry in files if self._source.kind_of(entry.name)]
        if self.field in self._source.file_fields:
            return media
        if any(read.kind and read.covers(self.field) for read in self._source.reads):  # As text or JSON.
            return named or [entry for entry in files if entry not in media]
        return named or media or files
