"""Arrays to and from tensors, bfloat16 included, which NumPy lacks."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch


def dtype_named(name: str) -> np.dtype[Any]:
    """Use it in place of `np.dtype` for a name from a job or a stored output."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # It takes seconds, which only those who store bfloat16 should pay.

    return np.dtype(ml_dtypes.bfloat16)


def as_array(tensor: "torch.Tensor") -> np.ndarray:
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
    return tensor.numpy()


def as_tensor(array: np.ndarray) -> "torch.Tensor":
    import torch

    if is_bfloat16(array):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def bytes_of(array: np.ndarray) -> memoryview:
    """In C order. It is a view if the array is in that order."""
    return array.ravel().view(np.uint8).data


def is_bfloat16(array: np.ndarray) -> bool:
    return array.dtype.type.__name__ == "bfloat16"  # dtype.name is far slower, and this runs for each value.


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" or is_bfloat16(array)
