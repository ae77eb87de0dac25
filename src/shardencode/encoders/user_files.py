"""Hashes of the weights that a user's encoder loads for itself."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardencode.encoders.model_files import sha256_of
from shardencode.storage.base import STATE_FOLDER

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".gguf")


def hash_of(paths: Iterable[str | os.PathLike[str]]) -> str | None:
    """Of these files and all within these folders, wherever they are. None if there is no file."""
    roots = [Path(os.path.expanduser(path)) for path in paths if os.fspath(path)]
    lines = [f"{file.relative_to(root).as_posix()} {sha256_of(file)}\n" for root in roots for file in _files(root)]
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest() if lines else None


def cached_weights(model: str, subfolder: str | None, revision: str | None) -> dict[str, str]:
    """The hash of each file of weights that the Hub's cache holds for a model. It asks no server."""
    from huggingface_hub import constants

    repository, revision = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}"), revision or "main"
    reference = repository / "refs" / revision
    folder = repository / "snapshots" / (reference.read_text().strip() if os.path.isfile(reference) else revision)
    weights = (file for file in _files(folder / (subfolder or "")) if file.suffix in _WEIGHTS)
    return {file.relative_to(folder).as_posix(): sha256_of(file) for file in weights}


def _files(root: Path) -> Iterator[Path]:
    """Hidden files, Python's caches and our own outputs change by themselves, and are left out."""
    if os.path.isfile(root):
        yield root
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(
            name
            for name in inner
            if name[0] != "." and name != "__pycache__" and not Path(folder, name, STATE_FOLDER).exists()
        )
        yield from (file for name in sorted(names) if name[0] != "." and (file := Path(folder, name)).is_file())
