"""What the encoders with published weights share."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.base import Encoder
from shardencode.encoders.models import Model, ModelRequest
from shardencode.errors import Error, UsageError, first_line, some
from shardencode.options import option
from shardencode.pixels import Fit, Pixels, Resample
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch


class PretrainedEncoder(Encoder):
    # The recipe holds the hash of the files in place of these three.
    model: str = option(recipe=False)
    subfolder: str | None = option(default=None, recipe=False)
    revision: str | None = option(default=None, recipe=False)

    _configs: ClassVar[tuple[str, ...]] = ("config.json",)
    _weights: ClassVar[tuple[str, ...]] = ("model", "pytorch_model")

    def check(self, where: str) -> None:
        self._where = where

    def _usual_outputs(self) -> tuple[str, ...]:
        return self.outputs[:1]

    def _model_requests(self) -> dict[str, ModelRequest]:
        return {"model": ModelRequest(self.model, self.subfolder, self.revision, self._configs, self._weights)}

    def _configure(self, models: dict[str, Model], wanted: set[str]) -> dict[str, Any]:
        self._files, self._wanted = models["model"], wanted
        return {}

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        import torch

        try:
            yield
        except (Error, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Whatever the model's library makes of a wrong or damaged checkpoint.
            cause = first_line(error)
            if "Weights only load failed" in cause:
                cause = "it holds pickled objects besides tensors, which are never loaded"
            raise Error(f"cannot load {self._files.folder}: {cause}\nCheck {self._where}.model and .type.") from None

    def _from_pretrained(self, model_class: Any, **settings: Any) -> Any:
        """Load through transformers or diffusers, which would fill a missing tensor with random numbers."""
        model, report = model_class.from_pretrained(
            self._files.folder, local_files_only=True, output_loading_info=True, **settings
        )
        self._refuse_missing(sorted(report["missing_keys"]))
        return model.eval().requires_grad_(False)

    def _refuse_missing(self, names: list[str]) -> None:
        if names:
            raise UsageError(
                f"{self._files.folder} lacks the tensors {some(names, 3)}.\n"
                f"Check {self._where}.model, and that this model has the outputs that the job stores."
            )


class PixelEncoder(PretrainedEncoder):
    """An encoder of images. A key that is not set takes the model's own value."""

    resolution: int | None = option(default=None, minimum=1)
    fit: Fit | None = None
    resample: Resample | None = None

    def prepare(self, sample: Sample) -> Any:
        return sample.pixels(self._pixels)

    def _image_side(self) -> int:
        return self._pixels.short_side

    def _use_pixels(self, own: Pixels) -> dict[str, Any]:
        resolution, fit = self.resolution or own.resolution, self.fit or own.fit
        short_side = max(own.short_side * resolution // own.resolution, resolution) if fit == own.fit else resolution
        self._pixels = Pixels(resolution, short_side, fit, self.resample or own.resample, own.crop_rounds_down)
        self.resolution, self.fit, self.resample = resolution, fit, self._pixels.resample  # For the recipe.
        return {"pixels": asdict(self._pixels)}

    def _use_statistics(self, mean: Sequence[float], deviation: Sequence[float], device: "torch.device") -> None:
        import torch

        self._mean, self._deviation = (
            torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1) for values in (mean, deviation)
        )

    def _normalised(self, batch: "torch.Tensor") -> "torch.Tensor":
        return (self._images(batch) - self._mean).div_(self._deviation)

    def _images(self, batch: "torch.Tensor") -> "torch.Tensor":
        """Floats in [0, 1], N x 3 x H x W. The batch is N x H x W x 3, so this is channels-last without a copy."""
        images = batch.permute(0, 3, 1, 2)
        return images if images.is_floating_point() else images / 255
