"""An instruction that stands before every caption is computed once. A causal model's tokens see nothing after them."""

import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardencode.encoders.contract import Results
from shardencode.encoders.text_model import is_causal

if TYPE_CHECKING:
    from torch import Tensor

# Those whose whole memory is keys and values, and that are tested. Others compute the instruction each time.
_MODELS = ("gemma2", "gemma3_text", "llama", "qwen2", "qwen3", "qwen2_5_vl_text")


def takes_prefix_cache(network: Any, length: int) -> bool:
    """With a window under the `length`, padding may see no token at all, and its rows then depend on the cache."""
    window = getattr(network.config, "sliding_window", None) or length
    return network.config.model_type in _MODELS and window >= length and bool(is_causal(network))


class PrefixCache:
    """Gives the states that `run` would, for captions that all begin with the same `length` tokens."""

    def __init__(self, length: int, network: Any, run: Callable[..., Results]) -> None:
        self._length, self._config, self._run = length, network.config, run
        # transformers is renaming it.
        self._keyword = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
        self._computed: tuple[Any, Tensor] | None = None

    def __call__(self, ids: "Tensor", mask: "Tensor") -> Results:
        import torch
        from transformers import DynamicCache

        if not self._computed:
            cache, first = DynamicCache(config=self._config), (slice(1), slice(self._length))
            self._computed = cache, self._states(ids[first], mask[first], cache)
        cache, states = copy.deepcopy(self._computed[0]), self._computed[1]  # The model appends to it.
        cache.batch_repeat_interleave(len(ids))
        rest = self._states(ids[:, self._length :], mask, cache)
        return {"states": torch.cat([states.expand(len(ids), -1, -1), rest], 1)}

    def _states(self, ids: "Tensor", mask: "Tensor", cache: Any) -> "Tensor":
        return self._run(ids, mask, use_cache=True, **{self._keyword: cache})["states"]
