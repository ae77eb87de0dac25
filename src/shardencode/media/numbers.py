"""Numbers that an input holds as text or as lists."""

from typing import Any

import numpy as np

from shardencode.errors import BadSample


def numbers(value: Any, dtype: str, name: str) -> np.ndarray:
    """An input value as an array, or BadSample if that would change it by more than rounding."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "SU":
            whole = np.dtype(dtype).kind != "f" and not np.strings.count(array.astype(str), ".").any()
            array = array.astype(np.int64 if whole else np.float64)
        if array.dtype.kind not in "biuf":
            raise ValueError
    except (ValueError, OverflowError):
        raise BadSample(f"{name} is not a number: {str(value)[:40]!r}") from None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
    if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == array).all():
        raise BadSample(f"{name} does not fit {dtype}: {str(value)[:40]}")
    return cast
