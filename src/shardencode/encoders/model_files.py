"""Fetch a model's files from the Hub or find them in a folder, and hash what decides its values."""

import contextlib
import hashlib
import logging
import os
import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardencode.encoders.file_choice import MODULES, ModelRequest, choose, read_json
from shardencode.errors import Error, UsageError, hub_status

log = logging.getLogger(__name__)


_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelUnavailable(Error):
    """The Hub is out of reach, or refuses the model."""


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, on a local disk."""

    request: ModelRequest  # What was asked for.
    folder: Path  # Where they are.
    names: tuple[str, ...]  # In that folder.
    revision: str | None  # The Hub's commit, or None for a user's folder.
    sha256: str  # Of their names and contents.

    def config(self, name: str = "config.json") -> dict[str, Any]:
        return dict(read_json(self.folder / name)) if name in self.names else {}

    def beside(self, name: str) -> Path | None:
        """Another of the checkpoint's files, if it has it. It is not hashed, so put what it says into the recipe."""
        path = Path(os.path.normpath(self.folder / name))
        if self.revision and not path.exists():
            import huggingface_hub as hub

            where = (self.request.name, posixpath.normpath(_prefix(self.request) + name))
            if hub.try_to_load_from_cache(*where, revision=self.revision) is None:  # Or it is known to be absent.
                try:
                    hub.hf_hub_download(*where, revision=self.revision)
                except Exception as error:  # Without a Hub, the cache is all that there is of the model.
                    if hub_status(error) not in (None, 404):
                        raise ModelUnavailable(
                            f"cannot fetch {'/'.join(where)}: the Hub answered {hub_status(error)}. Try again."
                        ) from None
        return path if path.is_file() else None

    def config_beside(self, name: str) -> dict[str, Any]:
        path = self.beside(name)
        return dict(read_json(path)) if path else {}

    def pipeline_index(self) -> dict[str, Any]:
        """The model_index.json of the diffusers pipeline that this model is a subfolder of, or nothing."""
        return self.config_beside("../model_index.json") if self.request.subfolder else {}

    def has_content_of(self, pin: dict[str, Any]) -> bool:
        """By the files that the pin lists, which may be others than we choose."""
        if tuple(pin["files"]) == self.names:
            return bool(pin["sha256"] == self.sha256)
        paths = {name: self.folder / name for name in pin["files"]}
        return all(path.is_file() for path in paths.values()) and pin["sha256"] == _content_hash(paths)

    def pin(self) -> dict[str, Any]:
        asked: dict[str, Any] = {
            "name": self.request.name,
            "subfolder": self.request.subfolder,
            "asked": self.request.revision,
        }
        asked |= {"extras": list(self.request.extras)} if self.request.extras else {}
        return asked | {"revision": self.revision, "files": list(self.names), "sha256": self.sha256}


@dataclass(frozen=True)
class _FileSet:
    """A folder or a revision on the Hub."""

    names: Collection[str]  # Of its files.
    get: Callable[[str], Path]  # Gives one on the local disk.
    revision: str | None = None  # The Hub's commit.


def fetch(request: ModelRequest, key: str, pin: dict[str, Any] | None) -> ModelFiles:
    """With the `pin` of an earlier fetch, a Hub model is that revision, from the cache if it is there."""
    root = Path(request.name).expanduser()
    if not request.configs:
        if not root.is_file():
            raise UsageError(
                f'{key} = "{request.name}" is not a file on this machine. Correct it, or download the file.'
            )
        return ModelFiles(request, root.parent, (root.name,), None, sha256_of(root))
    if root.is_dir():
        return _take(request, key, _in_folder(request, root / (request.subfolder or "")))
    if root.exists() or not _HUB_ID.fullmatch(request.name):
        raise UsageError(f'{key} = "{request.name}" is neither a folder nor a Hub id such as owner/name. Correct it.')
    try:
        if not (pin and _answers(pin, request)):
            return _take(request, key, _on_hub(request, request.revision))
        if pin.get("extras", []) == list(request.extras):
            with contextlib.suppress(UsageError):  # The pin may be of another type, or lack what an index names.
                return _take(request, key, _at_commit(request, pin["revision"], pin["files"]))
        return _take(request, key, _on_hub(request, pin["revision"]))
    except Error:
        raise
    except Exception as error:  # The Hub client raises its own classes and those of its HTTP library.
        status = hub_status(error)
        cause = f"the Hub answered {status}" if status else f"the Hub is out of reach ({type(error).__name__})"
        way_out = "Run `shardencode prepare` first, on a node with internet and the same HF_HOME"
        if status in (401, 403, 404):
            way_out = "Check the name, and HF_TOKEN for a gated model"
        raise ModelUnavailable(
            f"cannot fetch {request.name}: there is no such folder, and {cause}.\n{way_out}; or set {key} to a folder."
        ) from None


def _take(request: ModelRequest, key: str, checkpoint: _FileSet) -> ModelFiles:
    names = choose(request, key, checkpoint.names, checkpoint.get)
    paths = {name: checkpoint.get(name) for name in names}
    digest = _content_hash(paths)
    return ModelFiles(request, paths[names[0]].parents[names[0].count("/")], names, checkpoint.revision, digest)


def _content_hash(paths: dict[str, Path]) -> str:
    return hashlib.sha256("".join(f"{name} {sha256_of(path)}\n" for name, path in paths.items()).encode()).hexdigest()


def _answers(pin: dict[str, Any], request: ModelRequest) -> bool:
    is_same = (pin["name"], pin["subfolder"]) == (request.name, request.subfolder)
    return is_same and bool(pin["revision"]) and request.revision in (None, pin["asked"], pin["revision"])


def _prefix(request: ModelRequest) -> str:
    return f"{request.subfolder}/" if request.subfolder else ""


def _in_folder(request: ModelRequest, folder: Path, revision: str | None = None) -> _FileSet:
    names = os.listdir(folder) if folder.is_dir() else []
    if MODULES in request.configs and MODULES in names:
        names = [path.relative_to(folder).as_posix() for depth in ("*", "*/*", "*/*/*") for path in folder.glob(depth)]
    return _FileSet(names, folder.joinpath, revision)


def _at_commit(request: ModelRequest, commit: str, names: Collection[str]) -> _FileSet:
    import huggingface_hub as hub

    def get(name: str) -> Path:
        where = (request.name, _prefix(request) + name)
        if isinstance(cached := hub.try_to_load_from_cache(*where, revision=commit), str):
            return Path(cached)
        if name.endswith((".safetensors", ".bin")):
            log.info("fetching %s/%s", *where)
        return Path(hub.hf_hub_download(*where, revision=commit))

    return _FileSet(names, get, commit)


def _on_hub(request: ModelRequest, revision: str | None) -> _FileSet:
    import huggingface_hub as hub

    prefix = _prefix(request)
    try:
        info = hub.HfApi().model_info(request.name, revision=revision, timeout=20)
    except Exception:
        for name in request.configs:
            if isinstance(path := hub.try_to_load_from_cache(request.name, prefix + name, revision=revision), str):
                return _in_folder(request, Path(path).parent, Path(path).parents[prefix.count("/")].name)
        raise
    names = [file.rfilename.removeprefix(prefix) for file in info.siblings or () if file.rfilename.startswith(prefix)]
    if config := next((name for name in request.configs if name in names), None):
        # One download by name tells the cache which commit that is, for an offline run that has no pin.
        hub.hf_hub_download(request.name, prefix + config, revision=revision)
    return _at_commit(request, str(info.sha), names)


def sha256_of(path: Path) -> str:
    """A model's own folder in the Hub's cache names a large file by its SHA-256.

    That entry may be a link into the blobs that all models share. Their names are another hash.
    """
    try:
        entry, _ = path, path.stat()  # A link that leads nowhere, or to itself, ends here.
        while not (entry.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", entry.name)):
            if not entry.is_symlink():
                with entry.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
            entry = entry.parent / entry.readlink()
        return entry.name
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Fetch the model again.") from None
