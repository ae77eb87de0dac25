"""What an encoder provides in order to run on the fused path, and to be checked there."""

from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.pretrained import PixelEncoder

if TYPE_CHECKING:
    from torch import Tensor

Results = dict[str, "Tensor"]


class FusableEncoder(PixelEncoder):
    """`encode` is the plain path. It and `_encode_fused` give the results in `_compared`, stored or not."""

    _compared: ClassVar[tuple[str, ...]]

    def _fuse(self, precision: str) -> None:
        """Called after `load`. It raises where there is no Triton, or there are no kernels for this model."""
        import torch

        from shardencode.networks.fused import Fused

        self._fused = Fused({"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32))

    def _encode_fused(self, batch: Any) -> Results:
        raise NotImplementedError

    def _distance(self, ours: Results, reference: Results) -> "Tensor":
        """For each sample, a relative error that is small for rounding, and large for anything else."""
        raise NotImplementedError

    def _inputs_of(self, pixels: "Tensor") -> dict[str | None, Any]:
        """A batch of these pixels, by the names that `prepare` gives."""
        return {None: pixels}


def relative(difference: "Tensor", reference: "Tensor") -> "Tensor":
    """The length of each sample's difference over that of its reference."""
    return difference.float().flatten(1).norm(dim=1) / reference.float().flatten(1).norm(dim=1).clamp(min=1e-20)
