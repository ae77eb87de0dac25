"""What the encoders of images share: the keys that say how to resize, and the step from a batch to a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import EncoderSettings, Facts, LoadedEncoder
from shardencode.encoders.pretrained import PretrainedSettings
from shardencode.errors import UsageError
from shardencode.media.buckets import default_buckets
from shardencode.media.fields import as_names
from shardencode.media.pixels import Fit, Pixels, Resample
from shardencode.media.reads import Read
from shardencode.options import as_json, attached, option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch


class PixelSettings(PretrainedSettings):
    """An encoder of images. A key that is not set takes the model's own value."""

    image: str | None = None  # The input's field, in place of `input.image`.
    same_view_as: str | None = None  # It sees the region that this encoder sees.
    resolution: int | None = option(default=None, minimum=1)  # The side of the square, or of one of the buckets' area.
    fit: Fit | None = None  # How an image gets that shape.
    resample: Resample | None = None  # The resize's filter.
    buckets: list[tuple[int, int]] | None = None  # Heights and widths, in place of the usual ones.
    flip: bool = False  # It sees the mirrored image.

    # For a type that takes buckets: the outputs whose shape follows the image's, each with the axes that do.
    spatial_axes: ClassVar[Mapping[str, tuple[int, ...]]] = {}

    leaders_reads: tuple[Read, ...] = attached(default=())  # Its picture decides the bucket.

    def check(self) -> None:
        if self.same_view_as and (self.fit or self.buckets or self.flip):
            raise UsageError(f"{self.where} has same_view_as, which decides its fit, buckets and flip. Remove those.")
        if self.buckets is not None and (self.fit != "bucket" or not self.buckets):
            raise UsageError(f'{self.where}.buckets needs fit = "bucket", and at least one [height, width].')
        if self.fit == "bucket" and not self.spatial_axes:
            raise UsageError(f'{self.where} takes only squares. Set its fit to "crop" or "squash".')

    def reads(self) -> tuple[Read, ...]:
        return (Read("image", as_names(self.image)), *self.leaders_reads)

    @property
    def leader(self) -> str | None:
        return self.same_view_as

    def led_by(self, leader: EncoderSettings) -> EncoderSettings:
        leader = with_view(leader, self.where)
        has_buckets = leader.fit == "bucket"
        if has_buckets and not self.spatial_axes:
            raise UsageError(
                f"{self.where} takes only squares, and {leader.where} has buckets. "
                f'Use type = "image" for it, or set {leader.where}.fit = "crop".'
            )
        fit: Fit | None = "bucket" if has_buckets else None
        return replace(self, image=self.image or leader.image, fit=fit, leaders_reads=leader.reads())

    def varying_axes(self) -> Mapping[str, tuple[int, ...]]:
        return self.spatial_axes if self.fit == "bucket" else {}

    def pixels(self, own: Pixels, multiple: int = 1) -> Pixels:
        """The model's `own` way to resize, as the keys change it. The sides of buckets must be such multiples."""
        resolution, fit = self.resolution or own.resolution, self.fit or own.fit
        # A model may see only the middle of the resized image. With `fit`, it sees all that fits.
        short_side = resolution if self.fit else max(own.short_side * resolution // own.resolution, resolution)
        pixels = Pixels(
            resolution, short_side, fit, self.resample or own.resample, own.crop_rounds_down, flip=self.flip
        )
        pixels = replace(pixels, fields=as_names(self.image), multiple=multiple)
        if fit != "bucket" or self.same_view_as:
            return pixels
        for key, shape in [("resolution", (resolution,)), *(("buckets", shape) for shape in self.buckets or ())]:
            if any(side < 1 or side % multiple for side in shape):
                raise UsageError(
                    f"{self.where}.{key} has {' x '.join(map(str, shape))}, which does not fit this model. "
                    f"Use multiples of {multiple}."
                )
        buckets = tuple(self.buckets or default_buckets(resolution, multiple))
        # An image may be resized to any bucket's long side, so a JPEG must not be decoded smaller than that.
        return replace(pixels, buckets=buckets, short_side=max(map(max, buckets)))


def with_view(leader: EncoderSettings, follower: str) -> PixelSettings:
    if not isinstance(leader, PixelSettings):
        raise UsageError(f"{follower}.same_view_as names {leader.where}, which is no built-in encoder of images.")
    return leader


def with_pixels(facts: Facts, pixels: Pixels, published: dict[str, Any] | None = None, **more: Any) -> Facts:
    if facts.leader and facts.leader.pixels:
        pixels = pixels.following(facts.leader.pixels)
    decided: dict[str, Any] = {"resolution": pixels.resolution, "fit": pixels.fit, "resample": pixels.resample}
    decided |= {"buckets": as_json(pixels.buckets)} if pixels.buckets else {}
    published = {"pixels": as_json(pixels.to_json())} | (published or {})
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
            torch.tensor(values, dtype=torch.float32, device=device).expand(3) for values in (mean, deviation)
        )

    def __call__(self, batch: "torch.Tensor") -> "torch.Tensor":
        # Along whole rows, because a CPU takes several times as long to broadcast over three colours.
        mean, deviation = (each.repeat(batch.shape[2]) for each in (self._mean, self._deviation))
        rows = batch.flatten(2)
        rows = rows - mean if rows.is_floating_point() else rows.float().div_(255).sub_(mean)
        return as_images(rows.div_(deviation).view(batch.shape))


def as_images(batch: "torch.Tensor") -> "torch.Tensor":
    """Floats in [0, 1], N x 3 x H x W. The batch is N x H x W x 3, so this is channels-last without a copy."""
    images = batch.permute(0, 3, 1, 2)
    return images if images.is_floating_point() else images / 255


def relative(difference: "torch.Tensor", reference: "torch.Tensor") -> "torch.Tensor":
    """The length of each sample's difference over that of its reference."""
    return difference.float().flatten(1).norm(dim=1) / reference.float().flatten(1).norm(dim=1).clamp(min=1e-20)
