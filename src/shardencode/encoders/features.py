"""The outputs that image backbones share, whichever library runs them."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from shardencode.encoders.contract import Facts, Results
from shardencode.encoders.offload import Offload, onto_device
from shardencode.encoders.pixel_input import LoadedPixelEncoder, Normalise, PixelSettings, with_pixels
from shardencode.errors import UsageError
from shardencode.media.pixels import Pixels
from shardencode.options import option

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class FeatureSettings(PixelSettings):
    """The keys of `image`, `timm` and `open_clip`."""

    normalize: bool = False  # Scale `pooled` to length 1.
    final_norm: bool = True  # Or else a transformer's features are taken before it.
    tokens: int | None = option(default=None, minimum=1)  # Average the tokens down to so many.
    position_embeddings: Literal["interpolate", "zeros"] = "interpolate"  # Zeros give an old script's features.
    offload: Offload = option(default="auto", recipe=False)  # Whether layers wait in host memory.

    outputs: ClassVar = ("pooled", "grid", "tokens", "dim")
    integer_outputs: ClassVar = ("dim",)
    of_whole_clip: ClassVar = ("dim",)

    def examined(
        self, facts: Facts, own: Pixels, patch: int = 1, *, resizes_otherwise: bool = False, **details: Any
    ) -> Facts:
        """`own` is the model's way to resize, unless it pads its images or takes no square."""
        if resizes_otherwise and not (self.fit or self.same_view_as):
            raise UsageError(
                f"{self.where}.model pads its images, or takes no square, and this encoder does neither. "
                f'Set {self.where}.fit to "crop" or "squash", or use your own encoder class.'
            )
        return with_pixels(facts, self.pixels(own, patch), details=details, gpu_precision="fp16", cpu_batch_size=16)

    def shared(self, facts: Facts, device: "torch.device", change: Any, load: Callable[[], Any]) -> Any:
        """The network on the device. `change` is what else makes it differ from another encoder's."""
        changes = (change, self.final_norm, self.position_embeddings)
        return facts.shared(changes, device, lambda: onto_device(load(), device, self.offload, self.where))


class Features(NamedTuple):
    """What a backbone gives for a batch."""

    pooled: "Tensor"  # N x C.
    tokens: "Tensor"  # N x T x C.
    leading: int  # How many of the tokens come before the patches.


class LoadedBackbone(LoadedPixelEncoder):
    """Makes the outputs from a backbone's features."""

    def __init__(
        self, settings: FeatureSettings, facts: Facts, normalise: Normalise, backbone: Callable[["Tensor"], Features]
    ) -> None:
        super().__init__(facts.pixels)
        self._settings, self._stored, self._normalise, self._backbone = settings, facts.stored, normalise, backbone

    def encode(self, batch: "Tensor") -> Results:
        import torch
        from torch.nn import functional as F

        settings, (pooled, tokens, leading) = self._settings, self._backbone(self._normalise(batch))
        results = {"pooled": F.normalize(pooled.float(), dim=-1) if settings.normalize else pooled, "tokens": tokens}
        if "dim" in self._stored:
            results["dim"] = torch.full((len(batch),), pooled.shape[-1], dtype=torch.int32, device=batch.device)
        if "grid" in self._stored:
            count, (height, width) = tokens.shape[1] - leading, batch.shape[1:3]
            rows = round(math.sqrt(count * height / width))
            columns = rows * width // height
            if rows * columns != count:
                raise UsageError(f"the patches of {settings.where}.model are no grid. Store its tokens.")
            results["grid"] = tokens[:, leading:].unflatten(1, (rows, columns))
        if "tokens" in self._stored and settings.tokens:
            results["tokens"] = F.adaptive_avg_pool1d(tokens.float().mT, settings.tokens).mT
        return results
