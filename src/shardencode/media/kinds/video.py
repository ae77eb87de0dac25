"""Videos. To one who reads them, a picture is a clip of one frame."""

import io
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from shardencode.errors import BadSample, Unused, UsageError, need_extra
from shardencode.media import containers, images
from shardencode.media.decoder import Placement
from shardencode.media.fields import ABSENT
from shardencode.media.kinds.image import ImageDecoder
from shardencode.media.large_file import LargeFile
from shardencode.media.pixel_decoder import PixelDecoder
from shardencode.media.pixels import Pixels, as_image
from shardencode.options import Options, option
from shardencode.reasons import over_limit

if TYPE_CHECKING:
    from shardencode.media.video_file import Video

_CONTAINERS = ("mp4", "mov", "mkv", "webm", "m4v")
_ENCODED, _UNUSED = "seconds of video encoded", "seconds of video left unused"


class VideoKeys(Options):
    """In [input]."""

    video: str | None = None  # The video's field, if it is not a usual one.
    fps: float | None = option(default=None, minimum=0.001)  # Unset, it is the VAE's, or else each video's own.
    frames: int | list[int] | Literal["auto"] | None = None  # The lengths of clips. Unset, the VAE's, or else any.
    clips: Literal["first", "all"] = "first"  # Those to take of a video.

    @property
    def lengths(self) -> list[int]:
        """Longest first. It is empty until they are settled."""
        frames = [self.frames] if isinstance(self.frames, int) else self.frames
        return sorted(set(frames), reverse=True) if isinstance(frames, list) else []


class VideoDecoder(PixelDecoder):
    """A clip is T x H x W x 3. The record's `part` says which of the video's it is."""

    keys: ClassVar = VideoKeys
    usual_names: ClassVar = ("video", *_CONTAINERS, *ImageDecoder.usual_names)
    extensions: ClassVar = (*_CONTAINERS, *images.EXTENSIONS)
    seekable_extensions: ClassVar = _CONTAINERS
    stored: ClassVar = {"start": "start"}
    measures: ClassVar = {"video.seconds": "seconds", "video.fps": "fps", "video.short_side": "short_side"}
    has_frames: ClassVar = True
    asked_by: ClassVar = "input.frames"

    @classmethod
    def is_asked_for(cls, input: VideoKeys) -> bool:
        return bool(input.video or input.fps or input.lengths or input.clips == "all")

    @classmethod
    def check(cls, input: VideoKeys) -> None:
        if input.frames == [] or min(input.lengths, default=1) < 1:
            raise UsageError("input.frames must have lengths of at least 1, as in [17, 33].")

    @classmethod
    def require_library(cls) -> None:
        need_extra("av", "video", "reading video")

    @classmethod
    def splits(cls, input: VideoKeys) -> bool:
        return input.clips == "all"

    def count_parts(self) -> int:
        return max(len(self._timeline._clips), 1)

    @cached_property
    def value(self) -> np.ndarray:
        return self._rendered([None])[0]

    @property
    def start(self) -> float:
        """In seconds."""
        return float(self._clip.start / self._timeline._rate) if self._video else 0.0

    @property
    def seconds(self) -> float:
        return float(self._video.seconds) if self._video else 0.0

    @property
    def fps(self) -> float | None:
        return float(self._video.rate) if self._video else None

    @property
    def short_side(self) -> int:
        return min(self._video.size) if self._video else self._picture.short_side

    @cached_property
    def size(self) -> tuple[int, int]:
        if not self._video:
            return self._picture.size
        from shardencode.media.video_frames import Turn

        frame, _ = next(self._video.frames(self._timeline._rate, 0, 1))
        return Turn.of(frame).size(*self._video.size)

    def placement(self, view: Pixels) -> Placement:
        placement = super().placement(view)
        return placement._replace(shape=(len(self._clip) if self._video else 1, *placement.shape))

    def value_in(self, view: Pixels) -> np.ndarray:
        clip = self.view(self.region(view)[0])
        return np.asarray(as_image(clip[0]))[None] if clip.dtype.kind == "f" else clip

    def render(self, view: Pixels) -> np.ndarray:
        if view.within:
            region, shape = self.region(view)
            return np.stack([view.in_8_bits().stretch(frame, shape) for frame in self.view(region)])
        decoding = self.fields.decoding
        alike = (v for v in decoding.views if v.kind == view.kind and decoding.names(v.kind, v.fields) == self.names)
        views = list(dict.fromkeys([view, *(v for v in alike if not v.within and v not in self.fields.views)]))
        self.fields.views.update(zip(views, self._rendered(views), strict=True))
        return self.fields.views[view]

    def found(self) -> Any:
        """A table may have a column of videos and one of pictures, and fill one of them in each row."""
        cells = [super().found()] if self.names else self.candidates().values()
        return next((cell for cell in cells if cell is not None), ABSENT)

    @cached_property
    def data(self) -> bytes | LargeFile:
        value = self.found()
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        value = value.get("bytes") if isinstance(value, dict) else value
        value = containers.base64_image(value) if isinstance(value, str) else value
        if not isinstance(value, bytes | LargeFile):
            is_own = self.names == self.fields.decoding.names("video")
            reason = "missing video" if is_own else f"missing video {self.names[0]}"
            raise self.fields.lacks(reason, "input.video" if is_own else "the encoder's video")
        return self.fields.unpacked(value) if isinstance(value, bytes) else value

    def _rendered(self, views: Sequence[Pixels | None]) -> list[np.ndarray]:
        """All in one pass, in which no frame is kept at its full size. None stands for that size."""
        if not self._video:
            picture, is_fast = self._picture.decoded, self.input.fast_decode
            methods = (view.in_8_bits() if view and is_fast else view for view in views)
            return [(view.apply(picture) if view else np.array(picture.image))[None] for view in methods]
        from shardencode.media.video_frames import Resizer, Turn

        clip, clips, resizers = self._clip, list[np.ndarray](), list[Resizer]()
        for frame, places in self._video.frames(self._timeline._rate, clip.start, len(clip)):
            if not resizers:
                size = vars(self).setdefault("size", (turn := Turn.of(frame)).size(*self._video.size))
                resizers = [Resizer(view, size, turn, self.input.alpha_on_white) for view in views]
                if (pixels := len(clip) * max(each.resized_pixels for each in resizers)) > self.run.max_pixels:
                    text = f"clip too large: set input.frames lower; its {pixels:,} pixels are over"
                    raise BadSample(over_limit("max_pixels", text))
                clips = [np.empty((len(clip), *each.shape, 3), np.uint8) for each in resizers]
            for resize, frames in zip(resizers, clips, strict=True):
                frames[places] = resize(frame)
        return clips

    @cached_property
    def _video(self) -> "Video | None":
        """None for a picture."""
        data = self.data
        if isinstance(data, bytes):
            if not data:
                raise BadSample("empty video: the file has no bytes")
            if data.startswith(containers.LFS_POINTER):
                raise BadSample(f"Git LFS pointer: the video is {containers.LFS_ADVICE}")
            if not data.startswith(b"GIF8") and images.is_image(data):
                return None
        self.require_library()
        from shardencode.media.video_file import Video

        video = Video(io.BytesIO(data) if isinstance(data, bytes) else data.open(), self.run)
        return None if video.is_still else video

    @property
    def _picture(self) -> ImageDecoder:
        return _Picture.of(self.fields, self.names)

    @property
    def _timeline(self) -> "VideoDecoder":
        """A further video, such as a control signal, is cut where the sample's own is."""
        own = VideoDecoder.of(self.fields, self.fields.decoding.names("video"))
        return own if own.found() is not ABSENT and own._video else self

    @cached_property
    def _rate(self) -> Fraction:
        assert self._video
        return Fraction(str(self.input.fps)) if self.input.fps else self._video.rate

    def _count(self, rate: Fraction) -> int:
        """How many frames it has at that rate."""
        return math.floor(self._video.seconds * rate + Fraction(1, 2)) if self._video else 0

    @cached_property
    def _clips(self) -> list[range]:
        """Each takes the longest length that fits into what is left."""
        if not self._video:
            return []
        total, clips, at = self._count(self._rate), list[range](), 0
        lengths = self.input.lengths or [max(total, 1)]
        if (self.input.clips == "all" or not self.input.lengths) and total > self.run.max_frames:
            raise BadSample(over_limit("max_frames", f"video too long: its {total:,} frames are over"))
        for length in lengths:
            while at + length <= total and (self.input.clips == "all" or not clips):
                clips.append(range(at, at := at + length))
        if clips and len(clips[0]) > self.run.max_frames:
            raise BadSample(over_limit("max_frames", f"clip too long: its {len(clips[0]):,} frames are over"))
        return clips

    @cached_property
    def _clip(self) -> range:
        timeline, part = self._timeline, self.fields.part
        clips, rate, seconds = timeline._clips, timeline._rate, timeline.seconds
        if not clips:
            has = f"its {seconds:.2f} seconds are {timeline._count(rate)} frames at {float(rate):g} a second"
            raise Unused(f"too short: {has}, and the shortest clip has {self.input.lengths[-1]}", {_UNUSED: seconds})
        if timeline is not self and clips[part].stop > self._count(rate):
            raise BadSample(f"video too short for its pair: {self.names[0]} has {self.seconds:.2f} of {seconds:.2f} s")
        unused = max(seconds - float(clips[part].stop / rate), 0.0) if part == len(clips) - 1 else 0.0
        self.fields.amounts |= {_ENCODED: float(len(clips[part]) / rate), _UNUSED: unused}
        return clips[part]


class _Picture(ImageDecoder):
    """The one in a field of videos."""

    @cached_property
    def data(self) -> bytes:
        data = VideoDecoder.of(self.fields, self.names).data
        return data if isinstance(data, bytes) else data.whole(self.run)
