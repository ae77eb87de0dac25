"""Changing a Hub dataset in few commits, because the Hub allows 128 to 320 of them an hour."""

import logging
import math
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from shardencode.export.hub_files import HubFile
from shardencode.wording import time_text

log = logging.getLogger(__name__)

T = TypeVar("T")

COMMITS_AN_HOUR = 100
FILES_AT_ONCE, _BYTES_AT_ONCE = 50, 8 << 30  # They may be copies on this disk.
_MOST_FILES_A_COMMIT, _MOST_BYTES_A_COMMIT = 1000, 256 << 20  # The bytes of small files, which travel in the commit.
_HOUR, _USUAL_WAIT, _MOST_WAITS = 3600, 300, 24


class Repository:
    """A dataset on the Hub. Every request waits when the Hub says so."""

    def __init__(self, name: str) -> None:
        self._name, self._api = name, hub.HfApi()
        self._times: deque[float] = deque(maxlen=COMMITS_AN_HOUR)  # Of the latest commits.
        _patiently(lambda: self._api.create_repo(name, repo_type="dataset", private=True, exist_ok=True))

    def files(self) -> dict[str, str | None]:
        """With the SHA-256 of the large ones."""
        tree = _patiently(lambda: list(self._api.list_repo_tree(self._name, repo_type="dataset", recursive=True)))
        return {item.path: item.lfs.sha256 if item.lfs else None for item in tree if isinstance(item, hub.RepoFile)}

    def card(self) -> Any:
        path = _patiently(lambda: self._api.hf_hub_download(self._name, "README.md", repo_type="dataset"))
        return hub.DatasetCard.load(path)

    def add(self, uploads: Mapping[str, HubFile]) -> None:
        """Files are sent a few at a time, and committed many at a time. The Hub keeps those that it was sent."""
        each = min(max(math.ceil(len(uploads) / (COMMITS_AN_HOUR - 10)), FILES_AT_ONCE), _MOST_FILES_A_COMMIT)
        sent: list[Any] = []
        small_bytes = 0
        for count, add in enumerate(self._sent(uploads), 1):
            sent.append(add)
            small_bytes += len(add.path_or_fileobj)
            if len(sent) == each or small_bytes > _MOST_BYTES_A_COMMIT or count == len(uploads):
                self._commit(sent, f"Add {len(sent)} files")
                log.info("uploaded %s of %s files", f"{count:,}", f"{len(uploads):,}")
                sent, small_bytes = [], 0

    def set_card(self, card: Any, message: str, deleting: list[str]) -> None:
        """It changes together with the last of those that are deleted."""
        deletions: list[Any] = list(map(hub.CommitOperationDelete, deleting))
        while len(deletions) > _MOST_FILES_A_COMMIT:
            self._commit(deletions[:_MOST_FILES_A_COMMIT], "Remove an earlier export's files")
            del deletions[:_MOST_FILES_A_COMMIT]
        self._commit([hub.CommitOperationAdd("README.md", card.content.encode()), *deletions], message)

    def _sent(self, uploads: Mapping[str, HubFile]) -> Iterator[Any]:
        waiting = deque(uploads.items())
        while waiting:
            with tempfile.TemporaryDirectory(prefix="shardencode-") as folder:
                adds: list[Any] = []
                while waiting and len(adds) < FILES_AT_ONCE and sum(a.upload_info.size for a in adds) < _BYTES_AT_ONCE:
                    path, upload = waiting.popleft()
                    adds.append(hub.CommitOperationAdd(path, upload.make(Path(tempfile.mkdtemp(dir=folder)))))
                self._send(adds)
            yield from adds

    def _send(self, adds: list[Any]) -> None:
        _patiently(lambda: self._api.preupload_lfs_files(self._name, adds, repo_type="dataset"))
        for add in adds:
            if add.path_or_fileobj:  # It was too small to be sent ahead.
                add.path_or_fileobj = Path(add.path_or_fileobj).read_bytes()

    def _commit(self, operations: list[Any], message: str) -> None:
        if len(self._times) == COMMITS_AN_HOUR and (seconds := self._times[0] + _HOUR - time.monotonic()) > 0:
            _wait(seconds)
        _patiently(lambda: self._api.create_commit(self._name, operations, repo_type="dataset", commit_message=message))
        self._times.append(time.monotonic())


def _patiently(request: Callable[[], T]) -> T:
    for _ in range(_MOST_WAITS):
        try:
            return request()
        except HfHubHTTPError as error:
            if error.response.status_code != 429:
                raise
            after, limit = (
                error.response.headers.get("Retry-After", ""),
                parse_ratelimit_headers(error.response.headers),
            )
            is_spent = limit and not limit.remaining  # If not, the header is about another limit than that of commits.
            _wait(
                int(after) if after.isdecimal() else limit.reset_in_seconds + 1 if limit and is_spent else _USUAL_WAIT
            )
    return request()


def _wait(seconds: float) -> None:
    log.info("waiting %s for the Hub's rate limit", time_text(seconds))
    time.sleep(seconds)
