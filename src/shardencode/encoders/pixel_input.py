"""What the encoders of images share: the keys that say how to resize, and the step from a batch to a model's input."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from shardencode.encoders.contract import Facts, LoadedEncoder
from shardencode.encoders.pretrained import PretrainedSettings
from shardencode.media.pixels import Fit, Pixels, Resample
from shardencode.options import option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch


class PixelSettings(PretrainedSettings):
    """An encoder of images. A key that is not set takes the model's own value."""

    resolution: int | None = option(default=None, minimum=1)  # The side of the square.
    fit: Fit | None = None  # How an image becomes that square.
    resample: Resample | None = None  # The resize's filter.

    def pixels(self, own: Pixels) -> Pixels:
        """The model's `own` way to resize, as the keys change it."""
        resolution, fit = self.resolution or own.resolution, self.fit or own.fit
        short_side = max(own.short_side * resolution // own.resolution, resolution) if fit == own.fit else resolution
        return Pixels(resolution, short_side, fit, self.resample or own.resample, own.crop_rounds_down)


def with_pixels(facts: Facts, pixels: Pixels, published: dict[str, Any] | None = None, **more: Any) -> Facts:
    decided = {"resolution": pixels.resolution, "fit": pixels.fit, "resample": pixels.resample}
    published = {"pixels": asdict(pixels)} | (published or {})
    return replace(facts, pixels=pixels, decided=decided, published=published, **more)


class LoadedPixelEncoder(LoadedEncoder):
    """It is given N x H x W x 3 pixels."""

    def __init__(self, pixels: Pixels | None) -> None:
        assert pixels, "`examine` returns `with_pixels`"
        self.pixels = pixels

    def prepare(self, sample: Sample) -> Any:
        return sample.pixels(self.pixels)


class Normalise:
    """From a batch of pixels to the input of a model that was trained on these statistics."""

    def __init__(self, mean: Sequence[float], deviation: Sequence[float], device: "torch.device") -> None:
        import torch

        self._mean, self._deviation = (
            torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1) for values in (mean, deviation)
        )

    def __call__(self, batch: "torch.Tensor") -> "torch.Tensor":
        return (as_images(batch) - self._mean).div_(self._deviation)


def as_images(batch: "torch.Tensor") -> "torch.Tensor":
    """Floats in [0, 1], N x 3 x H x W. The batch is N x H x W x 3, so this is channels-last without a copy."""
    images = batch.permute(0, 3, 1, 2)
    return images if images.is_floating_point() else images / 255


def relative(difference: "torch.Tensor", reference: "torch.Tensor") -> "torch.Tensor":
    """The length of each sample's difference over that of its reference."""
    return difference.float().flatten(1).norm(dim=1) / reference.float().flatten(1).norm(dim=1).clamp(min=1e-20)
