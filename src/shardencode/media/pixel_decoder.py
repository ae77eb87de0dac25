"""What the kinds that are made of pixels share: where a view lies."""

from typing import ClassVar

from shardencode.media.buckets import Shape
from shardencode.media.decoder import Decoder, Placement
from shardencode.media.pixels import Pixels


class PixelDecoder(Decoder):
    """Its views are `Pixels`."""

    has_views: ClassVar = True

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height."""
        raise NotImplementedError

    def placement(self, view: Pixels) -> Placement:
        size = self.size
        region, shape = self.region(view) if view.within else (view, view.shape(size))
        rows, columns = region.shape(size) if view.within else shape
        width, height, left, top = region.geometry(size)
        cropped = 1 - rows * columns / (width * height)
        return Placement(shape, size, left * shape[1] // columns, top * shape[0] // rows, cropped)

    def region(self, view: Pixels) -> tuple[Pixels, Shape]:
        """For a view within another: that one as it applies to this field, and the shape to give it."""
        assert view.within
        leader = self.of(self.fields, self.fields.decoding.names(view.kind, view.within.fields))
        return view.within if leader is self else view.within.of_twin(view.fields, leader.size), view.shape(leader.size)
