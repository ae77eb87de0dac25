"""What is neither stored nor printed: the credentials in a URL, and the text keys of a user's encoder."""

import hashlib
import json
import re
from functools import cache
from typing import Any

NAMING_KEYS = ("model", "subfolder", "revision")  # Those of a user's encoder whose text is no secret.

_HASHED = "hashed:"
# In abfs and wasb the part before the @ is a container.
_USER = re.compile(
    r"""(?x) (?: (?<=://) (?<!abfs://) (?<!abfss://) (?<!wasb://) (?<!wasbs://)
                 (?: (?! (?:localhost | [\w-]+\.[\w.-]+ | \[[\w:]+\]) :\d+/ ) [^\s/:]*: \S{0,999} | [^\s/]+ )
               | (?<![^\s"'=(]) [^\s/:"'=(]{1,999}: (?![/:]) \S{1,999} ) @"""
)
_QUERY = re.compile(r"(https?://[^\s?]{1,999}\?)[^\s=]{1,999}=\S*")


def without_credentials(text: str) -> str:
    """With stars for each URL's user part, which may hold a slash and needs no scheme, and for its query."""
    return _QUERY.sub(r"\1***", _USER.sub("***@", text))


def hashed(key: str, value: Any) -> str:
    """Stands for a value in a recipe. It is slow to compute, so that a password is slow to guess."""
    return _hashed(key, json.dumps(value, sort_keys=True))


def is_hashed(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_HASHED)


def leaves(value: Any) -> list[Any]:
    """The single values within lists and tables."""
    inner = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, dict | list | tuple | set | frozenset)
    return [leaf for each in inner for leaf in leaves(each)] if is_nested else [value]


def texts_in(value: Any) -> list[str]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, str) and leaf]


def shown(recipe: dict[str, Any]) -> dict[str, Any]:
    """For a page that may be published. It has not even the hashes."""
    return {key: "(not stored)" if is_hashed(value) else value for key, value in recipe.items() if value is not None}


@cache
def _hashed(key: str, text: str) -> str:
    return _HASHED + hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), 100_000, 12).hex()
