"""Pre-encode captioned pictures and video. The names in `__all__` are public; every module is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardencode.encoders.public import Encoder
    from shardencode.errors import BadSample, Filtered
    from shardencode.training.dataset import Dataset
    from shardencode.training.loader import Loader

__version__ = "2.0.0"
__all__ = ["BadSample", "Dataset", "Encoder", "Filtered", "Loader"]

_HOMES = {
    "BadSample": "errors",
    "Filtered": "errors",
    "Dataset": "training.dataset",
    "Encoder": "encoders.public",
    "Loader": "training.loader",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'shardencode' has no attribute {name!r}")
    return getattr(import_module(f"shardencode.{_HOMES[name]}"), name)
