"""Fetch a model's files from the Hub or find them in a folder, and hash what decides its values."""

import hashlib
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardencode.errors import Error, UsageError, hub_status

log = logging.getLogger(__name__)

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model"),
)
_OTHER_LIBRARIES = {
    "model_index.json": "It is a diffusers pipeline: name a part as the subfolder, such as vae or text_encoder.",
    "diffusion_pytorch_model.safetensors": 'It is a diffusers model: a VAE needs type = "vae".',
    "open_clip_config.json": 'It is an open_clip model, for type = "open_clip".',
}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelUnavailable(Error):
    """The Hub is out of reach, or refuses the model."""


@dataclass(frozen=True)
class ModelRequest:
    """The files that an encoder asks for."""

    name: str  # A Hub id or a folder.
    subfolder: str | None  # Within that.
    revision: str | None  # On the Hub.
    configs: tuple[str, ...]  # Those that exist are taken, and one must.
    weights: tuple[str, ...] = ()  # File stems, best first.


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, on a local disk."""

    request: ModelRequest  # What was asked for.
    folder: Path  # Where they are.
    names: tuple[str, ...]  # In that folder.
    revision: str | None  # The Hub's commit, or None for a user's folder.
    sha256: str  # Of their names and contents.

    def config(self, name: str = "config.json") -> dict[str, Any]:
        if name not in self.names:
            return {}
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.folder / name} is not a JSON object: {error}. Replace the file.") from None

    def pin(self) -> dict[str, Any]:
        asked = {"name": self.request.name, "subfolder": self.request.subfolder, "asked": self.request.revision}
        return asked | {"revision": self.revision, "files": list(self.names), "sha256": self.sha256}


def fetch(request: ModelRequest, key: str, pin: dict[str, Any] | None) -> ModelFiles:
    """With the `pin` of an earlier fetch, a Hub model is that revision, from the cache if it is there."""
    root = Path(request.name).expanduser()
    if root.is_dir():
        folder, revision = root / (request.subfolder or ""), None
        files = _choose(request, key, _names_in(folder))
    elif root.exists() or not _HUB_ID.fullmatch(request.name):
        raise UsageError(f'{key} = "{request.name}" is neither a folder nor a Hub id such as owner/name. Correct it.')
    else:
        folder, revision, files = _from_hub(request, key, pin if pin and _answers(pin, request) else None)
    hashes = [f"{name} {_sha256(folder / name)}\n" for name in files]
    return ModelFiles(request, folder, files, revision, hashlib.sha256("".join(hashes).encode()).hexdigest())


def _answers(pin: dict[str, Any], request: ModelRequest) -> bool:
    is_same = (pin["name"], pin["subfolder"]) == (request.name, request.subfolder)
    return is_same and bool(pin["revision"]) and request.revision in (None, pin["asked"], pin["revision"])


def _from_hub(request: ModelRequest, key: str, pin: dict[str, Any] | None) -> tuple[Path, str, tuple[str, ...]]:
    import huggingface_hub as hub

    prefix = f"{request.subfolder}/" if request.subfolder else ""

    def download(revision: str, files: tuple[str, ...], cached: bool) -> tuple[Path, str, tuple[str, ...]]:
        paths = [
            hub.hf_hub_download(request.name, prefix + f, revision=revision, local_files_only=cached) for f in files
        ]
        return Path(paths[0]).parent, revision, files

    try:
        if pin:
            try:
                return download(pin["revision"], tuple(pin["files"]), cached=True)
            except FileNotFoundError:
                return download(pin["revision"], tuple(pin["files"]), cached=False)
        try:
            info = hub.HfApi().model_info(request.name, revision=request.revision, timeout=20)
        except Exception:
            for name in request.configs:
                path = hub.try_to_load_from_cache(request.name, prefix + name, revision=request.revision)
                if isinstance(path, str):
                    folder = Path(path).parent
                    return folder, Path(path).parents[prefix.count("/")].name, _choose(request, key, _names_in(folder))
            raise
        names = [
            file.rfilename.removeprefix(prefix) for file in info.siblings or () if file.rfilename.startswith(prefix)
        ]
        files = _choose(request, key, names)
        if request.weights and not hub.try_to_load_from_cache(request.name, prefix + files[-1], revision=info.sha):
            log.info("fetching %s%s", request.name, f" ({request.subfolder})" if prefix else "")
        # One download by name tells the cache which commit that is, for an offline run that has no pin.
        hub.hf_hub_download(request.name, prefix + files[0], revision=request.revision)
        return download(str(info.sha), files, cached=False)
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


def _names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _choose(request: ModelRequest, key: str, names: list[str]) -> tuple[str, ...]:
    chosen = [name for name in request.configs if name in names]
    where = request.name + (f"/{request.subfolder}" if request.subfolder else "")
    hint = next((f" {words}" for name, words in _OTHER_LIBRARIES.items() if name in names), "")
    if not chosen:
        raise UsageError(f"{where} has no {request.configs[0]}. Correct {key}, or its subfolder.{hint}")
    for kind in ("safetensors", "bin"):
        for stem in request.weights:
            pattern = re.compile(rf"{stem}(-\d+-of-\d+)?\.{kind}(\.index\.json)?")
            if weights := sorted(filter(pattern.fullmatch, names)):
                return (*chosen, *weights)
    if request.weights:
        raise UsageError(f"{where} has no {request.weights[0]}.safetensors or .bin file. Correct {key}.{hint}")
    return tuple(chosen)


def _sha256(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and len(real.name) == 64:  # The Hub's cache names large files by their SHA-256.
        return real.name
    try:
        with real.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Fetch the model again.") from None
