"""Which format an output states. It is 1 for as long as release 1.0 can read the output and go on with it."""

from typing import Any

from shardencode.job import Job
from shardencode.ledger.records import Manifest
from shardencode.ledger.state import FORMAT, NEWEST_FORMAT

# By table, the keys that release 1.0 knows.
_FIRST_KEYS = {
    "input": "allow_missing alpha_on_white anonymous apply_exif captions classes columns encoding endpoint_url "
    "fast_decode files header image key meta missing_text path profile quotes region requester_pays retries "
    "root rows salvage seed separator shard_size splits text timeout_seconds type width".split(),
    "encoders": "attention_mask batch_size classes divide_by drop_prefix dtype field final_norm fit layer max_length "
    "model normalize position_embeddings precision prefix resample resolution revision subfolder tokenizer "
    "tokenizer_subfolder tokens trim type".split(),
    "output": "anonymous array_name endpoint_url key_column names part_mb path profile region requester_pays retries "
    "short_names timeout_seconds type".split(),
}
_NEW_VALUES = ("bucket", "bfloat16", "sentence")


def is_new(table: str, key: str) -> bool:
    return key not in _FIRST_KEYS.get(table, ())


def without_unused_keys(recipe: dict[str, Any], job: Job) -> dict[str, Any]:
    """A recipe that lacks a key has its default, and release 1.0 refuses one that has a key which it does not know."""
    defaults = job.recipe(defaults=True)
    return {k: v for k, v in recipe.items() if not (_is_new_in_recipe(k, job) and k in defaults and v == defaults[k])}


def format_of(manifest: Manifest, job: Job) -> int:
    uses_new = (
        "extends" in manifest
        or has_new_keys(manifest)
        or any(_is_new_in_recipe(key, job) or value in _NEW_VALUES for key, value in manifest["recipe"].items())
        or any(field.format for field in job.fields)
    )
    return NEWEST_FORMAT if uses_new else FORMAT


def has_new_keys(manifest: Manifest) -> bool:
    """In the tables from which a reader builds the source and the sink."""
    tables = {"input": manifest["input"], "output": manifest["output"]}
    has_new_root = manifest["input"]["type"] == "parquet" and "root" in manifest["input"]  # Other types always had it.
    return has_new_root or any(is_new(table, key) for table, keys in tables.items() for key in keys)


def _is_new_in_recipe(dotted: str, job: Job) -> bool:
    table, _, key = dotted.partition(".")
    if table == "encoders":
        name, _, key = key.partition(".")
        return not job.encoders[name].is_opaque and is_new(table, key)
    return not key.startswith("fields.") and is_new(table, key)
