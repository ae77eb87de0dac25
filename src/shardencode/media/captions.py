"""Several captions in one text."""

import ast
import contextlib
import json
import re
import warnings

_QUOTED = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
_ITEM = re.compile(rf"{_QUOTED}|None|null|nan", re.DOTALL)
_ITEMS = rf"\[\s*+(?:(?:np\.str_\({_QUOTED}\)|{_ITEM.pattern})\s*+,?\s*+)*+\]"
_LIST = re.compile(rf"\s*+(?:({_ITEMS})|array\(({_ITEMS}),\s*+dtype=[^)]*+\))\s*+", re.DOTALL)


def lines_of(text: str) -> list[str]:
    """Those that are not blank, or else one that is empty."""
    return [line for line in re.split(r"\r\n|\r|\n", text) if line.strip()] or [""]


def written_list(text: str) -> list[str | None] | None:
    """The captions of a list as JSON, Python or NumPy writes one into a cell. None for any other text."""
    if not (found := _LIST.fullmatch(text)):
        return None
    with contextlib.suppress(ValueError):
        return list(json.loads(text))
    # One by one, because NumPy writes no commas, and Python would join such strings.
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return [ast.literal_eval(item) if item[0] in "'\"" else None for item in _ITEM.findall(found[1] or found[2])]
    return None
