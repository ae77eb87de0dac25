"""The base class of all encoders."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from shardencode.fields import Dtype
from shardencode.options import Options, option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

    from shardencode.encoders.models import Model, ModelRequest

Precision = Literal["auto", "fp32", "tf32", "fp16", "bf16"]
NOT_FINITE = -(2**63)  # What an integer output holds in place of NaN.


class Encoder(Options):
    """Subclass this and write `prepare` and `encode`. Annotated attributes become keys of the job file."""

    precision: Precision = "auto"
    dtype: Dtype | None = None
    batch_size: int | None = option(default=None, recipe=False, minimum=1)

    outputs: ClassVar[tuple[str, ...]] = ("features",)

    def load(self, device: "torch.device") -> None:
        """Build the model on `device`. Called once, before the first `prepare`."""

    def prepare(self, sample: Sample) -> Any:
        """One sample's input: an array, or a dict of values. Runs in a worker process, and must not use the GPU."""
        raise NotImplementedError(f"{type(self).__name__} needs a prepare(sample) method")

    def encode(self, batch: Any) -> Any:
        """A tensor with a row a sample, or a dict of them named as in `outputs`.

        In `batch`, the arrays that `prepare` returned are stacked on the device, and other values are lists.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an encode(batch) method")

    # The rest is for the built-in encoders, and is not public.

    _needs_gpu: ClassVar[bool] = True

    def _usual_outputs(self) -> tuple[str, ...]:
        """What is stored when the job has no [output.fields]."""
        return self.outputs

    def _model_requests(self) -> "dict[str, ModelRequest]":
        """The files to fetch, by the key that names them."""
        return {}

    def _configure(self, models: "dict[str, Model]", wanted: set[str]) -> dict[str, Any]:
        """Read the fetched configs, without torch. The result is recorded in the manifest for the output's users."""
        return {}

    def _gpu_precision(self) -> Precision:
        return "tf32"

    def _cpu_batch_size(self) -> int | None:
        return None

    def _image_side(self) -> int | None:
        """The short side that it needs of an image: 0 for no image, None for the full size."""
        return None

    def _row_counts(self) -> dict[str, str]:
        """Outputs that are cut to length, and the output that holds each sample's length."""
        return {}

    def _precision_on(self, device_type: str) -> Precision:
        if self.precision != "auto":
            return self.precision
        return self._gpu_precision() if device_type == "cuda" else "fp32"
