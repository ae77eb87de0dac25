"""The outputs that image backbones share, whichever library runs them."""

import math
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from shardencode.encoders.base import Precision
from shardencode.encoders.pretrained import PixelEncoder
from shardencode.errors import UsageError
from shardencode.options import option

if TYPE_CHECKING:
    from torch import Tensor


class FeatureEncoder(PixelEncoder):
    normalize: bool = False
    final_norm: bool = True
    tokens: int | None = option(default=None, minimum=1)
    position_embeddings: Literal["interpolate", "zeros"] = "interpolate"

    outputs: ClassVar = ("pooled", "grid", "tokens", "dim")

    def _features(self, images: "Tensor") -> "tuple[Tensor, Tensor, int]":
        """The pooled vectors, the tokens (N x T x C), and how many of those come before the patches."""
        raise NotImplementedError

    def _gpu_precision(self) -> Precision:
        return "fp16"

    def encode(self, batch: "Tensor") -> dict[str, Any]:
        import torch
        from torch.nn import functional as F

        pooled, tokens, leading = self._features(self._normalised(batch))
        results = {"pooled": F.normalize(pooled.float(), dim=-1) if self.normalize else pooled, "tokens": tokens}
        if "dim" in self._wanted:
            results["dim"] = torch.full((len(batch),), pooled.shape[-1], dtype=torch.int32, device=batch.device)
        if "grid" in self._wanted:
            side = math.isqrt(tokens.shape[1] - leading)
            if side * side != tokens.shape[1] - leading:
                raise UsageError(f"the patches of {self._where}.model are no square grid. Store its tokens.")
            results["grid"] = tokens[:, leading:].unflatten(1, (side, side))
        if "tokens" in self._wanted and self.tokens:
            results["tokens"] = F.adaptive_avg_pool1d(tokens.float().mT, self.tokens).mT
        return results
