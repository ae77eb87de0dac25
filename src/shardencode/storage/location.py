"""Paths and URLs, and the keys that say how to reach them."""

import functools
import os
import re
from typing import Any

from shardencode.errors import UsageError
from shardencode.options import Options, keys_of, option
from shardencode.secrecy import texts_in, without_credentials
from shardencode.storage.base import Store


class Location(Options):
    """The keys that [input] and [output] share."""

    path: str = option(recipe=False)  # A path or a URL.
    endpoint_url: str | None = option(default=None, recipe=False)  # Of an S3-compatible store.
    profile: str | None = option(default=None, recipe=False)  # AWS's, for the credentials.
    region: str | None = option(default=None, recipe=False)  # AWS's.
    anonymous: bool = option(default=False, recipe=False)  # Send no credentials.
    requester_pays: bool = option(default=False, recipe=False)  # Accept the bucket's charges.
    retries: int = option(default=10, recipe=False, minimum=0)  # Of one request.
    timeout_seconds: float = option(default=60.0, recipe=False, minimum=0.1)  # Of silence.

    def check(self) -> None:
        for key in keys_of(self):
            texts = texts_in(getattr(self, key))
            if any(without_credentials(text) != text or (key == "endpoint_url" and "@" in text) for text in texts):
                raise UsageError(
                    f"{self.where}.{key} holds a password, token or user name, which would be stored with the output.\n"
                    "Give credentials through the environment or a profile."
                )
        if not self.path or re.search(r"[\x00-\x1f]", self.path) or self.path.startswith("pipe:"):
            raise UsageError(
                f"{self.where}.path must be a path or a URL, such as s3://bucket/prefix, not {self.path!r}."
            )

    def access(self) -> dict[str, Any]:
        """These keys alone, without those that a source or sink adds."""
        return {key: value for key in keys_of(Location) if (value := getattr(self, key)) is not None}

    def open_store(self, root: str | None = None) -> Store:
        root = absolute(self.path if root is None else root)
        if root.startswith("s3://"):
            from shardencode.storage.s3 import S3Store
            from shardencode.storage.s3_client import connect

            keys = (self.endpoint_url, self.profile, self.region, self.anonymous, self.timeout_seconds)
            return S3Store(root, connect(self.where, self.requester_pays, self.retries, *keys))
        if root.startswith("hf://"):
            from shardencode.storage.hub import HubStore

            return HubStore(root, self.retries)
        if "://" in root:
            from shardencode.storage.fsspec import FsspecStore

            return FsspecStore(root, self.retries)
        from shardencode.storage.local import LocalStore

        return LocalStore(root)

    @functools.cached_property
    def store(self) -> Store:
        return self.open_store()


def absolute(location: str) -> str:
    location = location.removeprefix("file://")
    return location.rstrip("/") if "://" in location else os.path.abspath(os.path.expanduser(location))


def join(location: str, name: str) -> str:
    return f"{location.rstrip('/')}/{name}" if name else location


def split(location: str) -> tuple[str, str]:
    """A file's folder and its name there."""
    folder, _, name = absolute(location).rpartition("/")
    return (absolute(location), "") if folder.endswith(":/") else (folder or "/", name)
