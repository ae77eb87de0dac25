"""What the encoders of images share: the keys that say how to resize, and the step from a batch to a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import EncoderSettings, Facts, LoadedEncoder
from shardencode.encoders.pretrained import PretrainedSettings
from shardencode.errors import UsageError
from shardencode.media.buckets import default_buckets
from shardencode.media.fields import as_names
from shardencode.media.kinds import KINDS, MediaKeys
from shardencode.media.pixels import Fit, Pixels, Resample
from shardencode.media.reads import Read
from shardencode.options import Options, as_json, attached, option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

_WITH_VIEWS = [name for name, kind in KINDS.items() if kind.has_views]
# For each of those kinds a key, such as `image`, that names the input's field in place of `input.image`.
_FieldKeys: Any = type(
    "FieldKeys", (Options,), {"__annotations__": dict.fromkeys(_WITH_VIEWS, str | None), **dict.fromkeys(_WITH_VIEWS)}
)


class PixelSettings(PretrainedSettings, _FieldKeys):
    """An encoder of pictures, or of a clip's frames. A key that is not set takes the model's own value."""

    same_view_as: str | None = None  # It sees the region that this encoder sees.
    resolution: int | None = option(default=None, minimum=1)  # The side of the square, or of one of the buckets' area.
    fit: Fit | None = None  # How an image gets that shape.
    resample: Resample | None = None  # The resize's filter.
    buckets: list[tuple[int, int]] | None = None  # Heights and widths, in place of the usual ones.
    flip: bool = False  # It sees the mirrored image.

    # For a type that takes buckets: the outputs whose shape follows the image's, each with the axes that do.
    spatial_axes: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    of_whole_clip: ClassVar[tuple[str, ...]] = ()  # The outputs that are averaged over a clip's frames.

    kind: str = attached(default="image")  # What it reads.
    input: MediaKeys = attached()  # The job's.
    leaders_reads: tuple[Read, ...] = attached(default=())  # Its picture decides the bucket.

    def check(self) -> None:
        if len(self._named) > 1:
            raise UsageError(
                f"{self.where} has both {' and '.join(self._named)}, and reads only one. Remove the other."
            )
        if self.same_view_as and (self.fit or self.buckets or self.flip):
            raise UsageError(f"{self.where} has same_view_as, which decides its fit, buckets and flip. Remove those.")
        if self.buckets is not None and (self.fit != "bucket" or not self.buckets):
            raise UsageError(f'{self.where}.buckets needs fit = "bucket", and at least one [height, width].')
        if self.fit == "bucket" and not self.spatial_axes:
            raise UsageError(f'{self.where} takes only squares. Set its fit to "crop" or "squash".')

    def reads(self) -> tuple[Read, ...]:
        return (self.read, *self.leaders_reads)

    @property
    def read(self) -> Read:
        return next((Read(kind, as_names(name)) for kind, name in self._named.items()), Read(self.kind))

    @property
    def _named(self) -> dict[str, str]:
        return {kind: getattr(self, kind) for kind in _WITH_VIEWS if getattr(self, kind)}

    @property
    def has_frames(self) -> bool:
        return KINDS[self.kind].has_frames

    def for_input(self, input: MediaKeys, kind: str) -> EncoderSettings:
        return replace(self, input=input, kind=next(iter(self._named), kind))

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
        if self._named and self.kind != leader.kind:
            raise UsageError(
                f"{self.where} has the key {self.kind}, and {leader.where} reads {leader.kind}s. Use that key."
            )
        field: dict[str, Any] = self._named or leader._named
        return replace(self, **field, kind=leader.kind, fit=fit, leaders_reads=leader.reads())

    def varying_axes(self) -> Mapping[str, tuple[int, ...]]:
        axes = self.bucket_axes()
        if not self.has_frames:
            return axes
        by_frame = (out for out in self.outputs if out not in self.of_whole_clip)
        return {out: (0, *(axis + (axis >= 0) for axis in axes.get(out, ()))) for out in by_frame}

    def bucket_axes(self) -> Mapping[str, tuple[int, ...]]:
        """Those that vary for one picture."""
        return self.spatial_axes if self.fit == "bucket" else {}

    def adapted(self, facts: Facts, loaded: LoadedEncoder) -> LoadedEncoder:
        from shardencode.encoders.by_frame import ByFrame

        return ByFrame(loaded, self.of_whole_clip, self.batch_size) if self.has_frames else loaded

    def pixels(self, own: Pixels, multiple: int = 1) -> Pixels:
        """The model's `own` way to resize, as the keys change it. The sides of buckets must be such multiples."""
        resolution, fit = self.resolution or own.resolution, self.fit or own.fit
        # A model may see only the middle of the resized image. With `fit`, it sees all that fits.
        short_side = resolution if self.fit else max(own.short_side * resolution // own.resolution, resolution)
        pixels = Pixels(
            resolution, short_side, fit, self.resample or own.resample, own.crop_rounds_down, flip=self.flip
        )
        pixels = replace(pixels, fields=self.read.fields, kind=self.kind, multiple=multiple)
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
    if KINDS[pixels.kind].has_frames:
        more["is_fusable"] = False  # The fused path is checked on pictures.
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
