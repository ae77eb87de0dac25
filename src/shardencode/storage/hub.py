"""Reading from the Hugging Face Hub, at one commit."""

import threading
from typing import Any, NoReturn

from huggingface_hub import HfApi

from shardencode.errors import UsageError
from shardencode.storage.base import Entry
from shardencode.storage.fsspec import FsspecStore


class HubStore(FsspecStore):
    """A branch may move between two ranges of a file, and nothing in the answers would show it."""

    def __init__(self, root: str, retries: int) -> None:
        super().__init__(root, retries)
        self._commits: dict[tuple[str, ...], str] = {}  # By repository and revision. The root may be above those.
        self._lock = threading.Lock()

    def require_writable(self) -> NoReturn:
        raise UsageError(
            f"cannot write to {self.root}: each file would be a commit, and the Hub allows only some hundred an hour.\n"
            "Encode into a folder or a bucket, and then run `shardencode export OUTPUT hf://datasets/OWNER/NAME`."
        )

    def delete(self, name: str) -> NoReturn:
        self.require_writable()

    def move(self, old: str, new: str) -> NoReturn:
        self.require_writable()

    def _parts(self, name: str) -> NoReturn:
        self.require_writable()

    def _path(self, name: str) -> str:
        return self._try("read", name, lambda: self._pinned(self._base + name)) or self._base + name

    def _pinned(self, path: str) -> str:
        with self._lock:
            place: Any = self._files.resolve_path(path.rstrip("/"))
            if not hasattr(place, "repo_id"):  # A bucket has no commits.
                return path
            repository = (place.repo_type, place.repo_id, place.revision)
            if repository not in self._commits:
                only: Any = ["sha"]  # Or the answer would list every file.
                about = HfApi().repo_info(
                    place.repo_id, repo_type=place.repo_type, revision=place.revision, expand=only
                )
                self._commits[repository] = str(about.sha)
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"{kind}{place.repo_id}@{self._commits[repository]}/{place.path_in_repo}"

    def _fetch(self, entry: Entry, start: int, end: int) -> bytes:
        # The driver opens a file for each range. That would list its folder for the size, and read 5 MB ahead.
        return self._files.cat_file(self._path(entry.name), start=start, end=end, cache_type="none", size=entry.size)
