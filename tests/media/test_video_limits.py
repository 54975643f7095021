from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from keras_vlad.core import limits
from keras_vlad.core.errors import ImageError
from keras_vlad.data.item import Item
from keras_vlad.data.video_sampling import sample_video_frames
from keras_vlad.media import video
from keras_vlad.media.video import frames_of, open_video
from keras_vlad.media.video_decoding import decode_frames
from tests.videos import make_numbered_frames, read_frame_number, write_video

LARGE_FRAMES = np.zeros((10, 240, 320, 3), np.uint8)


@pytest.fixture
def low_pixel_limit(monkeypatch):
    monkeypatch.setattr(video, "VIDEO_PIXELS", replace(limits.VIDEO_PIXELS, maximum=10_000))
    monkeypatch.setitem(video.DECODER_OPTIONS, "max_pixels", "10500")


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "libx264") for suffix in ("mp4", "mkv", "ts", "flv", "h264")),
        ("a.hevc", "libx265"),
        ("a.webm", "libvpx-vp9"),
        ("a.mjpeg", "mjpeg"),
        ("a.avi", "mjpeg"),
        ("a.mpg", "mpeg2video"),
    ],
)
def test_oversized_frames_are_rejected_on_open(tmp_path, low_pixel_limit, name, codec):
    path = write_video(tmp_path / name, LARGE_FRAMES, rate=25, codec=codec)
    with pytest.raises(ImageError, match=rf"{name} \(320x240\) is too large: 76,800 pixels.* is 10,000"):
        frames_of(path)


def test_sample_aspect_ratio_counts_toward_frame_size(tmp_path, low_pixel_limit):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4)

    with pytest.raises(ImageError, match=r"\(256x48\) is too large"):
        frames_of(write_video(tmp_path / "a.mp4", make_numbered_frames(2), prepare=set_aspect_ratio))


@pytest.mark.parametrize(("suffix", "codec"), [("ts", "libx264"), ("hevc", "libx265"), ("mjpeg", "mjpeg")])
def test_frames_that_grow_midstream_are_never_allocated(tmp_path, low_pixel_limit, suffix, codec):
    path = tmp_path / f"a.{suffix}"
    parts = [
        write_video(path, part, codec=codec).read_bytes()
        for part in (make_numbered_frames(100), LARGE_FRAMES)
    ]
    path.write_bytes(b"".join(parts))
    results = list(decode_frames(frames_of(path, 0)))
    assert [read_frame_number(result.to_array()) for result in results[:80]] == list(range(80))
    assert len(results) == 110
    assert all(isinstance(result, ImageError) and "pixels" in str(result) for result in results[100:])
    with open_video(path) as (container, stream), pytest.raises(av.FFmpegError):
        list(container.decode(stream))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_frame_count_limit_is_inclusive(tmp_path, monkeypatch, name):
    monkeypatch.setattr(video, "VIDEO_FRAMES", replace(limits.VIDEO_FRAMES, maximum=20))
    assert len(frames_of(write_video(tmp_path / name, make_numbered_frames(20)), 0)) == 20
    with pytest.raises(ImageError, match="21 frames, and the limit is 20"):
        frames_of(write_video(tmp_path / f"long_{name}", make_numbered_frames(21)))


def test_video_with_years_of_timestamps_is_named_and_skipped(tmp_path, captured_logs):
    oversized = write_video(tmp_path / "years.mkv", make_numbered_frames(2), times=[0, 10**8], codec="mjpeg")
    valid = write_video(tmp_path / "valid.mp4", make_numbered_frames(10))
    items = sample_video_frames([Item(str(oversized)), Item(str(valid))])
    assert [(item.path, item.time) for item in items] == [(str(valid), 0), (str(valid), 0.5)]
    assert "years.mkv is too large: 100,000,000 seconds, and the limit is 2,678,400" in captured_logs()
