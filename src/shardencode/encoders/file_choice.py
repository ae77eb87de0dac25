"""Which of a checkpoint's files a model needs."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from shardencode.errors import UsageError
from shardencode.wording import some

# Their order is part of a tokenizer's hash.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model"),
    *("spm.model", "bpe.codes", "source.spm", "target.spm", "sentencepiece.model", "tekken.json"),
    *("spm_char.model", "prophetnet.tokenizer", "dict.txt", "entity_vocab.json", "emoji.json"),
)
MODULES = "modules.json"  # What makes a checkpoint one of sentence-transformers.
VARIANTS = ("fp16", "bf16")
_SMALL_FILES = (".json", ".txt", ".model", ".codes", ".spm", ".jinja")
_OTHER_LIBRARIES = {
    "model_index.json": "It is a diffusers pipeline: name a part as the subfolder, such as vae or text_encoder.",
    "diffusion_pytorch_model.safetensors": 'It is a diffusers model: a VAE needs type = "vae".',
    "open_clip_config.json": 'It is an open_clip model, for type = "open_clip".',
}


@dataclass(frozen=True)
class ModelRequest:
    """The files that an encoder asks for."""

    name: str  # A Hub id or a folder or, if nothing is asked for by name, one file.
    subfolder: str | None  # Within that.
    revision: str | None  # On the Hub.
    configs: tuple[str, ...]  # Those that exist are taken, and one must.
    weights: tuple[str, ...] = ()  # File stems, best first.
    extras: tuple[str, ...] = ()  # Files that only some settings need. Those that exist are taken.

    @property
    def place(self) -> str:
        return self.name + (f"/{self.subfolder}" if self.subfolder else "")


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Fetch the model again.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Replace the file.") from None
    if not isinstance(value, kind):
        raise UsageError(f"{path} is not a JSON {'object' if kind is dict else 'list'}. Replace the file.")
    return value


def choose(request: ModelRequest, key: str, names: Collection[str], get: Callable[[str], Path]) -> tuple[str, ...]:
    """From the `names` that a checkpoint has. `get` gives one of them on the local disk."""
    chosen = [name for name in request.configs if name in names]
    hint = next((f" {words}" for name, words in _OTHER_LIBRARIES.items() if name in names), "")
    if not chosen and MODULES in request.configs and "config.json" in names:
        raise UsageError(f'{key} has no {MODULES}, so it is not from sentence-transformers. Use type = "text".')
    if not chosen:
        raise UsageError(f"{request.place} has no {request.configs[0]}. Correct {key}, or its subfolder.{hint}")
    if MODULES in chosen:
        return _of_modules(request, names, get)
    weights = _weights(request, "", names, get)
    if request.weights and not weights:
        raise UsageError(f"{request.place} has no {request.weights[0]}.safetensors or .bin file. Correct {key}.{hint}")
    return (*chosen, *(name for name in request.extras if name in names), *weights)


def _weights(request: ModelRequest, folder: str, names: Collection[str], get: Callable[[str], Path]) -> list[str]:
    """In the order in which transformers and diffusers look. A variant is taken only where there is nothing else."""
    fault = None
    for variant in ("", *(f".{variant}" for variant in VARIANTS)):
        for kind in ("safetensors", "bin"):
            for stem in request.weights:
                whole, index = f"{folder}{stem}{variant}.{kind}", f"{folder}{stem}.{kind}.index{variant}.json"
                if whole in names:
                    return [whole]
                if index not in names:
                    continue
                listed = read_json(get(index)).get("weight_map")
                parts = {f"{folder}{part}" for part in listed.values()} if isinstance(listed, dict) else set()
                if parts and parts <= set(names):
                    return sorted([index, *parts])
                lacking = some(sorted(parts - set(names)), 3) if parts else "the weights"
                fault = fault or f"{request.place} lacks {lacking}, for its {index}. Fetch the model again."
    if fault:
        raise UsageError(fault)
    return []


def _of_modules(request: ModelRequest, names: Collection[str], get: Callable[[str], Path]) -> tuple[str, ...]:
    """A sentence-transformers checkpoint has a folder for each of its modules, and a router has more."""
    folders, chosen = [PurePosixPath(), *(PurePosixPath(module["path"]) for module in modules_in(get(MODULES)))], set()
    for folder in folders:
        start = f"{folder}/" if folder.parts else ""
        own = [name for name in names if PurePosixPath(name).parent == folder]
        chosen |= {name for name in own if name.endswith(_SMALL_FILES) and ".index." not in name}
        chosen |= set(_weights(request, start, own, get))
        if f"{start}router_config.json" in own:
            routes = read_json(get(f"{start}router_config.json")).get("types", ())
            folders += [folder / route for route in routes if folder / route not in folders]
    return tuple(sorted(chosen))


def modules_in(path: Path) -> list[dict[str, str]]:
    modules = read_json(path, list)
    if not all(isinstance(m, dict) and all(isinstance(m.get(k), str) for k in ("path", "type")) for m in modules):
        raise UsageError(f"{path} does not give each module's path and type. Replace the file.")
    return list(modules)
