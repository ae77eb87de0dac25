"""The models that a job's encoders have loaded."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any


class Networks:
    """Encoders that name one model share it, for as long as one of them lives."""

    def __init__(self) -> None:
        self._loaded = weakref.WeakValueDictionary[Hashable, Any]()
        self.weight_counts = Counter[str]()  # By encoder. A shared model counts for the one that loaded it.

    def __reduce__(self) -> tuple[type["Networks"], tuple[()]]:
        """Another process loads its own."""
        return Networks, ()

    def get(self, encoder: str, key: Hashable, load: Callable[[], Any]) -> Any:
        if (network := self._loaded.get(key)) is None:
            network = self._loaded[key] = load()
            self.weight_counts[encoder] += sum(weight.numel() for weight in network.parameters())
        return network
