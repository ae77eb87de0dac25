"""The one migration: what formats 1 and 2 stored, in the terms of today's.

Their plans, receipts and files are read as they are. Format 1 is also what version 1.1 wrote for a plain job.
"""

import codecs
import contextlib
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from PIL import Image

from shardencode.errors import UsageError
from shardencode.ledger.plan import number_ranges
from shardencode.ledger.records import Manifest, Receipt
from shardencode.ledger.state import FORMAT, RECEIPTS_FOLDER, Ledger, Receipts
from shardencode.secrecy import NAMING_KEYS, hashed, texts_in, without_credentials
from shardencode.wording import some

Configs = Mapping[str, dict[str, dict[str, Any]]]  # By encoder, those of its `model` and its `tokenizer`.

_FIRST_VERSION = "1.0.0"
_WITHOUT_PIXELS = ("text", "sentence", "scale", "one_hot")
_BITS_PER_SAMPLE = 258
# Notes in receipts.
_OTHER_PROFILE = "image with a colour profile other than sRGB, which input.apply_icc would convert"
_GUESSED = {
    "text read in a fallback encoding",
    "text that is not Unicode, guessed to be Windows-1252; if that is wrong, set input.encoding",
}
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
        "set_filters": sorted({key.split(".")[1] for key in recipe if key.startswith("filters.")}),  # Any may be.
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


def recipe_that_ran(manifest: Manifest, receipts: Iterable[Receipt], ours: Manifest) -> dict[str, Any]:
    """With what only the receipts know. A setting that touched no finished sample is as `ours` has it."""
    recipe, notes, profiles_are_noted = dict(manifest["recipe"]), set[str](), True
    shards: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))  # By encoder and precision.
    for receipt in receipts:
        notes |= receipt["notes"].keys()
        profiles_are_noted &= receipt.get("versions", {}).get("shardencode") not in (None, _FIRST_VERSION)
        for name, precision in receipt.get("precision", {}).items():
            shards[name][precision].append(receipt["number"])
    for name, by_precision in shards.items():
        most, *others = sorted(by_precision, key=lambda precision: -len(by_precision[precision]))
        recipe[f"encoders.{name}.precision"] = most
        if others:
            odd = number_ranges(number for precision in others for number in by_precision[precision])
            raise UsageError(
                f"encoders.{name} computed most of this output in {most}, and the shards {odd} in {some(others)}.\n"
                f"To have those encoded again, delete their files in {RECEIPTS_FOLDER}. Or use another --output."
            )

    reads_no_pixels = all(recipe[f"encoders.{name}.type"] in _WITHOUT_PIXELS for name in manifest["encoders"])
    reads_no_pixels &= all(field["value"] != "input.image_sha256" for field in manifest["fields"])
    moot = [f"encoders.{name}.empty_prompt" for name in manifest["encoders"]]  # No shard holds it.
    configs = (f"encoders.{name}.config" for name in manifest["encoders"] if recipe[f"encoders.{name}.type"] == "vae")
    moot += [key for key in configs if key not in recipe]  # Without one, a VAE of one file lacked only its scale.
    if reads_no_pixels or (profiles_are_noted and not recipe["input.apply_icc"] and _OTHER_PROFILE not in notes):
        moot.append("input.apply_icc")
    if recipe["input.encoding"] is None and codecs.lookup(ours["recipe"]["input.encoding"] or "utf-8").name == "cp1252":
        moot.append("input.encoding")  # That was the guess, and of a table no receipt tells.
    elif recipe["input.encoding"] is None and notes & _GUESSED:
        recipe["input.encoding"] = "cp1252"
    return recipe | {key: ours["recipe"].get(key) for key in moot if key in recipe or key in ours["recipe"]}


def _has_head(config: dict[str, Any]) -> bool:
    return any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or ())


def other_values(manifest: Manifest, configs: Configs) -> Iterator[str]:
    """The ways in which it was computed that no key can ask for. Each completes "a release in which"."""
    if manifest["version"] != _FIRST_VERSION:
        return
    for field in manifest["fields"]:
        if manifest["output"]["type"] in ("webdataset", "files") and field["name"].lower().endswith(".safetensors"):
            yield f"{field['name']} was stored as an .npy file"
    for name in manifest["encoders"]:
        where = f"encoders.{name}"
        keys = {key.removeprefix(f"{where}."): value for key, value in manifest["recipe"].items()}
        stored = {field["value"].removeprefix(f"{name}.") for field in manifest["fields"]}
        if keys["type"] == "open_clip" and "tokens" in stored:
            yield f"the tokens of {where} could lack the class token"
        if keys["type"] == "timm" and not keys["final_norm"]:
            yield f"{where}.final_norm = false could be ignored"
        if keys["type"] == "text" and (fault := _text_fault(keys, stored, **configs[name])):
            yield f"{where} {fault}"


def _text_fault(keys: dict[str, Any], stored: set[str], model: dict[str, Any], tokenizer: dict[str, Any]) -> str | None:
    kind = str(model.get("model_type")).removesuffix("_text_model")
    if kind in ("clip", "t5", "mt5", "umt5") or tokenizer.get("tokenizer_class") == "SiglipTokenizer":
        return None
    if kind in ("siglip", "siglip2"):
        return "was given upper case, although SigLIP 2 was trained on lower case"
    if model.get("is_encoder_decoder"):
        return "gave the states of the decoder, and not of the encoder"
    if "pooled" in stored and _has_head(model) == ("bert" in kind or kind == "mpnet"):
        return "chose its pooling by the model's head, and not by whether the model is causal"
    if keys["layer"] is not None and keys["final_norm"] and ("mamba" in kind or kind in ("dbrx", "mpt", "nemotron_h")):
        return "did not put an inner layer through the final norm"
    return None


def misread(manifest: Manifest, fields: Mapping[str, Any], configs: Configs) -> str | None:
    """What the first version got wrong in a sample, although only an encoder's values may show it."""
    if manifest["version"] != _FIRST_VERSION:
        return None
    models = [each["model"] for each in configs.values() if "tokenizer" in each]
    reads_text = models or any(field["value"] == "input.text" for field in manifest["fields"])
    for name, value in fields.items():
        if isinstance(value, bytes) and value[:4] in (b"II*\0", b"MM\0*") and manifest["encoders"]:
            with contextlib.suppress(Exception), Image.open(io.BytesIO(value)) as image:
                if 12 in getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ()):
                    return "a 12-bit TIFF was 16 times too dark"
        if name.lower() in ("txt", "text", "caption", "captions", "prompt"):
            if isinstance(value, str) and value.startswith(("['", '["')) and reads_text:
                return "a list of captions in a cell was one caption"
            end = value.rstrip(b"\r\n") if isinstance(value, bytes) else str(value)
            if end[-1:].isspace() and any(not model.get("model_type", "").startswith("clip") for model in models):
                return "a caption kept the spaces after it"  # CLIP's tokenizer drops them.
    return None


def begun_files(ledger: Ledger, manifest: Manifest | None, receipts: Receipts) -> dict[int, list[str]]:
    """By shard, the files that the first version may have written before it was killed. It made no commits."""
    if manifest is None or manifest["format"] == FORMAT:
        return {}
    numbers = {int(name) for name in ledger.entries("started") if name.isdigit()}
    numbers -= receipts.by_number.keys() | ledger.owners()
    marks = {number: ledger.read_if_sound(f"started/{number:05d}", _Started) for number in numbers}
    return {number: mark["files"] for number, mark in marks.items() if mark}


class _Started(TypedDict):
    """What the first version wrote when it began a shard."""

    files: list[str]  # Those that it was about to write.
