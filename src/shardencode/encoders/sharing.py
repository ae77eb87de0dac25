"""The models that a job's encoders have loaded."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any


class Networks:
    """Encoders that name one model share it, for as long as one of them lives."""

    def __init__(self) -> None:
        self._loaded = weakref.WeakValueDictionary[Hashable, Any]()

    def __reduce__(self) -> tuple[type["Networks"], tuple[()]]:
        """Another process loads its own."""
        return Networks, ()

    def get(self, key: Hashable, load: Callable[[], Any]) -> Any:
        if (network := self._loaded.get(key)) is None:
            network = self._loaded[key] = load()
        return network
