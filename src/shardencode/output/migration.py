"""The one migration: what formats 1 and 2 stored, in the terms of today's. No other code knows them.

Their plans, receipts and files are read as they are. Format 1 is also what version 1.1 wrote for a plain job.
"""

from typing import Any

from shardencode.ledger.records import Manifest
from shardencode.ledger.state import FORMAT, Ledger
from shardencode.secrecy import NAMING_KEYS, hashed, texts_in, without_credentials

_NO_SECRETS = ("type", "code_hash", "precision", "dtype", *NAMING_KEYS)


def read_manifest(ledger: Ledger) -> Manifest | None:
    """An older one keeps its `format`, until a run has found that it can go on."""
    manifest = ledger.manifest()
    if manifest is None or manifest["format"] == FORMAT:
        return manifest
    recipe = {"input.apply_icc": False} | manifest["recipe"]
    recipe |= {key: hashed(key, value) for key, value in recipe.items() if _may_be_secret(key, value, recipe)}
    recipe |= {f"encoders.{name}.empty_prompt": "zeros" for name in _sdxl_encoders(manifest)}
    return manifest | {
        "recipe": recipe,
        "input": {key: _cleaned(value) for key, value in manifest["input"].items()},
        "encoders": {name: each | {"model": _cleaned(each["model"])} for name, each in manifest["encoders"].items()},
    }


def _may_be_secret(dotted: str, value: Any, recipe: dict[str, Any]) -> bool:
    """Without the user's class, a path or a choice cannot be told from other text."""
    where, _, key = dotted.rpartition(".")
    is_public = key in _NO_SECRETS and _cleaned(value) == value
    return f"{where}.code_hash" in recipe and bool(texts_in(value)) and not is_public


def _cleaned(value: Any) -> Any:
    return without_credentials(value) if isinstance(value, str) else value


def _sdxl_encoders(manifest: Manifest) -> list[str]:
    """Its pipeline takes zeros for the empty prompt. SD3 has the same two encoders, and projects the first too."""
    recipe, pins = manifest["recipe"], manifest["models"]
    texts = (name for name in manifest["encoders"] if recipe[f"encoders.{name}.type"] == "text")
    by_folder = {pins[f"encoders.{name}.model"]["subfolder"]: name for name in texts}
    stored = {field["value"] for field in manifest["fields"]}
    projected = [folder for folder, name in by_folder.items() if f"{name}.projected" in stored]
    is_like_it = projected == ["text_encoder_2"] and "text_encoder_3" not in by_folder
    return list(by_folder.values()) if manifest["job"] == "sdxl" or is_like_it else []
