"""Frames are those that FFmpeg's command line shows, and a damaged file is never a shorter clip."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.cases import picture, saved
from support.servers import Handler, http_server
from support.videos import H264, made, shown, video

from shardencode.errors import BadSample, Filtered
from shardencode.media.fields import Decoding
from shardencode.media.kinds import MediaKeys
from shardencode.media.pixels import Pixels
from shardencode.media.reads import Read
from shardencode.options import RunOptions
from shardencode.reasons import Obstacle
from shardencode.sample import Record, Sample, in_parts
from shardencode.sources.fetching import fetched
from shardencode.sources.folder import FolderSource
from shardencode.storage.base import InputChanged

SIZE = (64, 48)
SOUND = "-f lavfi -i sine=d=2.5"
BT709 = "scale=out_color_matrix=bt709,format=yuv420p"


def samples(data, run=None, **keys):
    decoding = Decoding(MediaKeys(**keys), RunOptions(**run or {}), kind="video")
    record = Record("a", {"mp4": data if isinstance(data, bytes) else data.read_bytes()})
    return [Sample(part, decoding) for part in in_parts(record, Read("video"), decoding, 0)]


def reason(data, run=None, **keys):
    with pytest.raises(BadSample) as raised:
        for sample in samples(data, run, **keys):
            _ = sample.video
    return raised.value.reason


def assert_alike(ours, theirs):
    assert ours.shape == theirs.shape and ours.dtype == np.uint8
    worst = np.abs(ours.astype(int) - theirs).max(axis=(1, 2, 3)).tolist()
    assert max(worst) <= 4, worst


def long(name="long.mp4", more=""):
    """With B-frames, and a key frame every half second."""
    return video(name, 2, options=f"{H264} -g 15 {more}")


def turned(degrees):
    return made("turned.mp4", f"-i {long()} -c copy -metadata:s:v rotate={degrees}")


def uneven(name):
    return video(
        name, 2, options=f"{H264} -vsync vfr", filters=r"select=lt(n\,20)+not(mod(n\,7))+gt(n\,50),format=yuv420p"
    )


CASES = {
    "BT.601": lambda: (video("a.mp4", options=f"{H264} -colorspace smpte170m"), SIZE),
    "untagged and small": lambda: (long(), SIZE),
    "BT.709": lambda: (video("a.mp4", options=f"{H264} -colorspace bt709", filters=BT709), SIZE),
    "untagged HD": lambda: (video("a.mp4", 0.2, size="1280x96", filters=BT709), (1280, 96), ":in_color_matrix=bt709"),
    "full range": lambda: (video("a.mp4", filters="format=yuvj420p"), SIZE),
    "full range by its tag": lambda: (
        video("a.webm", options="-deadline realtime -color_range pc", filters="scale=out_range=pc,format=yuv420p"),
        SIZE,
    ),
    "10 bits": lambda: (video("a.mkv", filters="format=yuv420p10le"), SIZE),
    "HEVC": lambda: (
        video("a.mov", options="-c:v libx265 -crf 8 -x265-params log-level=0:keyint=10"),
        SIZE,
    ),
    "90 degrees": lambda: (turned(90), SIZE[::-1]),
    "180 degrees": lambda: (turned(180), SIZE),
    "270 degrees": lambda: (turned(270), SIZE[::-1]),
    "wide pixels": lambda: (video("a.mp4", filters="setsar=3/2,format=yuv420p"), (96, 48)),
    "variable rate": lambda: (uneven("a.mp4"), SIZE),
    "variable rate in MKV": lambda: (uneven("a.mkv"), SIZE),
    "23.976": lambda: (video("a.mp4", 2, "24000/1001"), SIZE),
    "slower than the clip": lambda: (video("a.mp4", 2, 5), SIZE),
    "open groups": lambda: (long(more="-x264-params open-gop=1:b-adapt=0"), SIZE),
    "copied cut": lambda: (made("cut.mp4", f"-ss 0.7 -i {long()} -c copy"), SIZE),
    "fragments": lambda: (made("a.mp4", f"-i {long()} -c copy -movflags frag_keyframe+delay_moov"), SIZE),
    "no index or duration": lambda: (made("a.mkv", f"-i {long()} -c copy -live 1"), SIZE),
    "longer sound": lambda: (video("a.mkv", before=SOUND, options=f"{H264} -c:a pcm_s16le"), SIZE),
    "odd width": lambda: (video("a.mp4", size="63x47", filters="format=yuv444p"), (63, 47)),
    "odd width in 4:2:0": lambda: (video("a.webm", size="63x47", options="-deadline realtime"), (63, 47)),
    "GIF": lambda: (video("a.gif", 1, 10, options="", filters="format=rgb8"), SIZE),
}


@pytest.mark.parametrize("case", CASES)
def test_frames_are_those_that_ffmpeg_shows(case):
    path, *how = CASES[case]()
    theirs = shown(path, 16, *how)
    assert_alike(samples(path, fps=16)[0].video, theirs)
    clips = [sample.video for sample in samples(path, fps=16, frames=[7, 1], clips="all")]  # These seek.
    assert_alike(np.concatenate(clips), theirs)


def test_transparency_is_laid_on_white():
    path = video("a.mov", 0.2, options="-c:v qtrle", filters="format=argb,colorchannelmixer=aa=0.5")
    assert_alike(samples(path)[0].video, (shown(path, None, SIZE) + 255.0) / 2)


def test_a_fault_of_the_storage_is_not_the_samples(tmp_path):
    os.truncate(shutil.copy(long(), "a.mp4"), 9 << 20)
    source = FolderSource(path=str(tmp_path), fps=16)
    large = fetched(source, source.store, source.store.stat("a.mp4"), RunOptions())
    os.utime("a.mp4", (1, 1))
    with pytest.raises(InputChanged):
        _ = Sample(Record("a", {"video": large}), source.decoding(RunOptions())).video


def test_without_a_rate_every_frame_is_taken():
    assert_alike(samples(long())[0].video, shown(long(), None, SIZE))


def test_views_are_resized_cropped_and_mirrored_in_one_pass(monkeypatch):
    view = Pixels(24, 24, "crop", "bicubic", kind="video")
    (sample,) = samples(turned(90), fps=16, frames=9)
    sample.shared.decoding = replace(sample.shared.decoding, views=(view, mirrored := replace(view, flip=True)))
    theirs = shown(turned(90), 16, (24, 32))[:9, 4:28]
    assert_alike(sample.pixels(view), theirs)
    monkeypatch.delattr("shardencode.media.video_file.Video.frames")
    assert_alike(sample.pixels(mirrored), theirs[:, :, ::-1])
    assert sample.placement(view) == ((9, 24, 24), (48, 64), 0, 4, 0.25)


def test_a_clip_takes_the_longest_length_that_fits():
    parts = samples(long(), fps=16, frames=[5, 13, 33], clips="all")
    assert [(s.key, len(s.video), s.decoder("video").start) for s in parts] == [
        ("a", 13, 0),
        ("a#2", 13, 13 / 16),
        ("a#3", 5, 26 / 16),
    ]
    assert [s.shared.amounts["seconds of video left unused"] for s in parts] == [0, 0, 1 / 16]
    with pytest.raises(Filtered, match=r"too short: its 2\.00 seconds are 32 frames at 16 a second"):
        _ = samples(long(), fps=16, frames=33)[0].video


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_picture_is_one_frame(kind):
    image = picture(0, (20, 10)).convert("P").convert("RGB")
    (sample,) = samples(saved(image, kind), fps=16, frames=[17], clips="all")
    assert np.array_equal(sample.video, np.asarray(image)[None])


def test_the_header_gives_what_filters_ask_for(monkeypatch):
    monkeypatch.delattr("shardencode.media.video_file.Video.frames")
    (sample,) = samples(made("cut.mp4", f"-ss 0.7 -i {long()} -c copy"))
    header = sample.decoder("video")
    assert (header.seconds, header.fps, header.short_side) == pytest.approx((1.3, 30, 48))


WHOLE = {
    "MP4": long,
    "MP4 with its index first": lambda: made("a.mp4", f"-i {long()} -c copy -movflags faststart"),
    "MKV": lambda: made("a.mkv", f"-i {long()} -c copy"),
    "GIF": lambda: CASES["GIF"]()[0],
}


@pytest.mark.parametrize("case", WHOLE)
def test_a_file_that_is_cut_anywhere_is_bad(case):
    data = WHOLE[case]().read_bytes()
    for size in range(5, len(data) - 200, len(data) // 40):  # The first clip may well be whole.
        assert reason(data[:size], fps=16, frames=1).text.partition(":")[0].endswith(("video", "image")), size


@pytest.mark.parametrize("case", ["MP4 with its index first", "MKV"])
@pytest.mark.parametrize("hole", [slice(6000, 7000), slice(6000, None)])
def test_a_file_with_a_hole_is_bad(case, hole):
    data = bytearray(WHOLE[case]().read_bytes())
    data[hole] = bytes(len(data[hole]))
    assert reason(bytes(data), fps=16).text.startswith(("damaged", "truncated"))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: b"", "empty video"),
        (lambda: b"<html>Not found</html>", "undecodable video"),
        (lambda: made("a.mp4", SOUND), "no video: the file has only audio"),
        (lambda: video("a.mp4", 0.1, options=f"{H264} -color_trc smpte2084"), "HDR video: it is PQ"),
        (lambda: video("a.mov", 0.1, options=f"{H264} -color_trc arib-std-b67"), "HDR video: it is HLG"),
    ],
)
def test_what_cannot_be_shown_says_why(make, text):
    assert reason(make()).text.startswith(text)


def test_a_playlist_opens_nothing(tmp_path):
    asked = []

    class Server(Handler):
        def serve(self):
            asked.append(self.path)
            self.answer(200, long().read_bytes())

    (tmp_path / "b.mp4").write_bytes(long().read_bytes())
    with http_server(Server) as url:
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}/b.mp4\n#EXT-X-ENDLIST\n"
        for text in (hls, "ffconcat version 1.0\nfile b.mp4\n"):
            assert reason(text.encode()).text.startswith("undecodable video")
    assert not asked


@pytest.mark.parametrize(
    ("limit", "value"), [("max_pixels", 1000), ("max_pixels", 50_000), ("max_frames", 10), ("max_decode_seconds", 0)]
)
def test_a_limit_is_named(limit, value):
    assert reason(long(), {limit: value}).obstacle == Obstacle("limit", limit)
