"""A video file through PyAV: how long it is, and which of its frames a player shows when."""

import contextlib
import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import av

from shardencode.errors import BadSample, Error
from shardencode.options import RunOptions
from shardencode.reasons import over_limit

# A file is only data. No demuxer of playlists is allowed, and no protocol by which one could open anything.
_ONLY_DATA = {"format_whitelist": "mov,matroska,gif", "protocol_whitelist": "none", "enable_drefs": "0"}
_HDR = {16: "PQ", 18: "HLG"}  # By FFmpeg's number for the transfer function.
_FRAMES_HELD = 6  # By a decoder, for reference and reordering.
_LOOKAHEAD = 16  # Packets, which covers the reordering of frames.
_FAR = 1 << 50  # A time stamp past the end of any video.
_SLACK = 1  # Seconds by which a sound file may end before the time that its header gives.


class Video:
    """Its methods raise BadSample. One thread decodes it, because several hide a truncation, and workers are many."""

    def __init__(self, file: BinaryIO, run: RunOptions) -> None:
        self._file, self._run, self._began = _Watched(file), run, time.thread_time()
        self._logged: list[tuple[int, str, str]] = []
        self._most = {"max_pixels": str(min(max(run.max_pixels // _FRAMES_HELD, 1), 2**31 - 1))}
        with self._reading("undecodable video: it is truncated, or no picture, MP4, MOV, MKV, WebM or GIF"):
            self._container: Any = av.open(
                self._file, "r", options=self._most, container_options=_ONLY_DATA, metadata_errors="ignore"
            )
        weakref.finalize(self, self._container.close)
        self._stream = stream = self._best_stream()
        self._codec, self._start = stream.codec_context, stream.start_time or 0
        self._codec.thread_count = 1
        # H.264 marks the frames that it has had to patch up, and stops at harmless things if told to be strict.
        self._codec.options = self._most | ({} if self._codec.name == "h264" else {"err_detect": "explode"})
        self.rate = Fraction(stream.average_rate or stream.guessed_rate or 25)  # Frames a second, on average.
        # As it is shown, before it is turned.
        self.size = max(round(stream.width * (stream.sample_aspect_ratio or 1)), 1), stream.height
        with self._reading("truncated video"):
            self._last, end = self._find_end(file)
        self.seconds: Fraction = (end - self._start) * stream.time_base
        self.is_still = self._container.format.name == "gif" and self._last == self._start

    def frames(self, rate: Fraction, first: int, count: int) -> Iterator[tuple[Any, slice]]:
        """Each frame that is shown at that rate, with the places among the `count` from `first` on that it takes.

        A place has the last frame that begins before the middle of its period, as in FFmpeg's fps filter.
        """
        tick = self._stream.time_base * rate

        def place(pts: int) -> int:
            return max(math.floor((pts - self._start) * tick + Fraction(1, 2)) - first, 0)

        held, at, self._began = None, 0, time.thread_time()
        latest: dict[int, int] = {}
        for frame in self._decoded(self._packets_from(self._start + int(first / tick), place), place, latest):
            now = min(place(frame.pts), count)
            between = range(place(held.pts) + 1, now) if held else range(now if first else 0)
            if any(skipped in latest for skipped in between):
                raise self._damaged(frame.pts)
            if held and now > at:
                yield held, slice(at, at := now)
            if at == count:
                return
            held = frame
        if held is None or held.pts < self._last:
            raise self._damaged(held.pts if held else self._start)
        yield held, slice(at, count)

    def _best_stream(self) -> Any:
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in self._container.streams.video if not stream.disposition & cover]
        if not streams:
            raise BadSample(f"no video: the file has {'only audio' if self._container.streams.audio else 'no frames'}")
        best = self._container.streams.best("video")
        stream = next((stream for stream in streams if stream.index == best.index), streams[0]) if best else streams[0]
        if stream.codec_context is None:
            raise BadSample("undecodable video: PyAV has no decoder for its codec; convert it to H.264")
        if stream.width * stream.height * _FRAMES_HELD > self._run.max_pixels or self._refused_for_its_size():
            text = f"video too large: the {_FRAMES_HELD} frames that a decoder holds have more pixels than"
            raise BadSample(over_limit("max_pixels", text))
        if not stream.width or not stream.height:
            raise BadSample("damaged video: it has no frame that can be decoded")
        refuse_hdr(stream.codec_context.color_trc, stream.codec_context.codec_tag in ("dvh1", "dvhe"))
        return stream

    def _refused_for_its_size(self) -> bool:
        """FFmpeg then forgets the size, and only its log tells."""
        return any("max pixel count" in text for _, _, text in self._logged)

    def _find_end(self, file: BinaryIO) -> tuple[int, int]:
        """When the last frame begins and ends, by the last packets. Headers count wrongly, or not at all."""
        container, stream = self._container, self._stream
        if container.format.name == "gif":
            here = file.tell()
            file.seek(max(file.seek(0, 2) - 64, 0))
            if not file.read().rstrip(b"\0\r\n ").endswith(b"\0;"):
                raise BadSample("truncated video: the GIF has no end mark")
            file.seek(here)
        target, shown, furthest = _FAR, None, 0.0
        while shown is None:
            if container.format.name != "gif":
                container.seek(target, stream=stream)
            earliest = None
            for packet in self._demuxed():
                furthest = max(furthest, (packet.pts + (packet.duration or 0)) * packet.time_base)
                if packet.stream_index == stream.index:
                    earliest = packet.dts or packet.pts if earliest is None else earliest
                    if not packet.is_discard and (shown is None or packet.pts > shown.pts):
                        shown = packet
            if shown is None and (earliest is None or earliest > target):
                raise BadSample("truncated video: its last frames are not in the file")
            target = (earliest or 0) - 1  # An edit list may hide all that follows the last key frame.
        if "matroska" in container.format.name and furthest + _SLACK < (container.duration or 0) / av.time_base:
            declared = container.duration / av.time_base
            raise BadSample(f"truncated video: it ends after {float(furthest):.1f} of its {declared:.1f} seconds")
        return shown.pts, shown.pts + (shown.duration or round(1 / self.rate / stream.time_base))

    def _packets_from(self, wanted: int, place: Callable[[int], int]) -> Iterator[Any]:
        """From a key frame that is not shown later. An index of decoding times may lead to one that is."""
        step = math.ceil(1 / self._stream.time_base)
        while True:
            is_from_start = wanted <= self._start or self._container.format.name == "gif"
            self._container.seek(self._start if is_from_start else wanted, stream=self._stream)
            packets = self._demuxed(self._stream)
            key = next(packets, None)
            if is_from_start or (key and key.is_keyframe and not place(key.pts)):
                yield from itertools.chain([key] if key else [], packets)
                return
            wanted, step = wanted - step, step * 2

    def _decoded(self, packets: Iterator[Any], place: Callable[[int], int], latest: dict[int, int]) -> Iterator[Any]:
        """A frame that is not shown, and that no other refers to, is not decoded. `latest` gets the shown ones."""
        waiting, may_skip = deque[Any](), self._codec.name in ("h264", "hevc")
        while True:
            with self._reading("damaged video"):
                for packet in itertools.islice(packets, _LOOKAHEAD - len(waiting)):
                    waiting.append(packet)
                    if may_skip and not packet.is_discard:
                        at = place(packet.pts)
                        latest[at] = max(latest.get(at, packet.pts), packet.pts)
                packet = waiting.popleft() if waiting else None
                if packet and may_skip:
                    self._codec.skip_frame = "DEFAULT" if latest.get(place(packet.pts)) == packet.pts else "NONREF"
                frames = self._codec.decode(packet)
            for frame in frames:
                if frame.is_corrupt or frame.pts is None:
                    raise self._damaged(frame.pts or self._start)
                refuse_hdr(frame.color_trc)
                yield frame
            if packet is None:
                return

    def _demuxed(self, *streams: Any) -> Iterator[Any]:
        """A demuxer passes over damage, and takes a cut for the end. It only logs an error."""
        name, packets = self._container.format.name, self._container.demux(*streams)
        while True:
            self._logged.clear()
            packet = next(packets, None)
            for text in (text for _, who, text in self._logged if who == name):
                raise BadSample(f"damaged or truncated video: {text.strip()}")
            if packet is None:
                return
            if packet.is_corrupt:
                raise BadSample("truncated video: it ends inside a packet")
            if time.thread_time() - self._began > self._run.max_decode_seconds:
                raise BadSample(over_limit("max_decode_seconds", "video too slow to decode: one clip takes more than"))
            if packet.size and packet.pts is not None:
                yield packet

    def _damaged(self, pts: int) -> BadSample:
        seconds = float((pts - self._start) * self._stream.time_base)
        return BadSample(f"damaged video: the frames near {seconds:.1f} seconds cannot be decoded")

    @contextlib.contextmanager
    def _reading(self, reason: str) -> Iterator[None]:
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            with av.logging.Capture() as self._logged:
                yield
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise BadSample(
                f"{reason} ({error.strerror})" if ":" in reason else f"{reason}: {error.strerror}"
            ) from None
        finally:
            if self._file.failure:
                raise self._file.failure


class _Watched:
    """FFmpeg takes a read that fails for the end of the file, which would make the storage's fault the sample's."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.tell = file, file.tell
        self.failure: Error | None = None

    def read(self, size: int) -> bytes:
        try:
            return b"" if self.failure else self._file.read(size)
        except Error as failure:
            self.failure = failure
            return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        return -1 if whence == 0 and offset < 0 else self._file.seek(offset, whence)


def refuse_hdr(transfer: int, is_dolby_vision: bool = False) -> None:
    if is_dolby_vision or transfer in _HDR:
        name = _HDR.get(transfer, "Dolby Vision")
        raise BadSample(f"HDR video: it is {name}, and would be stored washed out; tone-map it as docs/video.md shows")
