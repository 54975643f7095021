import pickle
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.media import video_decoding
from keras_vlad.media.batches import load_batches
from keras_vlad.media.resize import ResizeRule
from keras_vlad.media.video import Frame, frames_of
from keras_vlad.media.video_decoding import read_frame
from tests.streets import render_view
from tests.videos import make_numbered_frames, read_frame_number, write_video


def read_frame_numbers(frames, on_error=None):
    batches = load_batches(frames, None, batch_size=4, on_error=on_error)
    return [read_frame_number(image) for _, pixels in batches for image in pixels]


def set_two_b_frames(stream):
    stream.codec_context.max_b_frames = 2


def set_open_gop(stream):
    stream.codec_context.options["x264-params"] = "open-gop=1:b-adapt=0:scenecut=0"


@pytest.mark.parametrize(
    ("name", "codec", "prepare"),
    [
        *((f"a.{suffix}", "libx264", None) for suffix in ["mp4", "mkv", "ts", "avi", "flv", "h264"]),
        *((f"a.{suffix}", "libx264", set_open_gop) for suffix in ["mp4", "m2ts"]),
        *((f"a.{suffix}", "libx265", None) for suffix in ["MOV", "hevc"]),
        ("12:30 %d.webm", "libvpx-vp9", None),
        ("a.avi", "mjpeg", None),
        ("a.mjpeg", "mjpeg", None),
        ("a.avi", "mpeg4", set_two_b_frames),
        ("a.mpg", "mpeg2video", set_two_b_frames),
        ("a.wmv", "wmv2", None),
    ],
)
def test_decoded_frames_match_timeline(tmp_path, captured_logs, name, codec, prepare):
    video = write_video(tmp_path / name, make_numbered_frames(80), rate=25, codec=codec, prepare=prepare)
    frames = frames_of(video, 0)
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(80) / 25, atol=1e-3)
    assert read_frame_numbers(frames) == list(range(80))
    assert read_frame_numbers(frames_of(video, 0.2)) == list(range(0, 80, 5))
    for selected in ([2, 3, 3, 47, 79], [35, 71]):
        assert read_frame_numbers([frames[number] for number in selected]) == selected
    for number in (79, 0, 23, 24, 25, 60):
        assert read_frame_number(read_frame(frames[number])) == number
    assert not captured_logs()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_frame_rate_is_sampled_by_time(tmp_path, name):
    times = [0, 0.1, 0.2, 0.45, 0.55, 0.6, 3.0, 3.1, 3.52, 3.6]
    video = write_video(tmp_path / name, make_numbered_frames(10), times=times)
    frames = frames_of(video)
    assert [frame.time for frame in frames] == [0, 0.55, 3.0, 3.52]
    assert read_frame_numbers(frames) == [0, 4, 6, 8]
    assert read_frame_number(read_frame(Frame(video, 2.0))) == 5
    with pytest.raises(ImageError, match="the video ends at 3"):
        read_frame(Frame(video, 5.0))


def test_times_are_relative_to_first_timestamp(tmp_path):
    video = write_video(tmp_path / "a.ts", make_numbered_frames(20), times=500 + np.arange(20) / 10)
    assert [frame.time for frame in frames_of(video)] == [0, 0.5, 1, 1.5]


def test_concatenated_streams_decode_in_order(tmp_path):
    parts = [
        write_video(tmp_path / "a.ts", images).read_bytes()
        for images in np.split(make_numbered_frames(40), 2)
    ]
    (tmp_path / "both.ts").write_bytes(b"".join(parts))
    assert read_frame_numbers(frames_of(tmp_path / "both.ts", 1)) == [0, 10, 20, 30]


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(0, False), (90, False), (180, False), (-90, False), (0, True), (90, True)]
)
def test_display_matrix_is_applied(tmp_path, degrees, mirrored):
    video = write_video(
        tmp_path / "a.mp4",
        [render_view(0)] * 2,
        prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    upright = np.rot90(render_view(0), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(read_frame(Frame(video, 0.1)).astype(int) - upright).mean() < 8
    downscaled = np.array(Image.fromarray(upright).resize((40, 30), Image.Resampling.BILINEAR))
    assert (
        np.abs(read_frame(Frame(video, 0), ResizeRule("fixed", 30, 40)).astype(int) - downscaled).mean() < 4
    )


def test_sample_aspect_ratio_is_applied(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    video = write_video(tmp_path / "a.mp4", [render_view(0)], prepare=set_aspect_ratio)
    assert read_frame(Frame(video, 0)).shape == (96, 192, 3)


def test_declared_color_space_is_applied(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", 10, width=64, height=48)
        stream.codec_context.colorspace = 1  # BT.709, in which red is Y = 63, Cb = 102, Cr = 240.
        planes = np.repeat(np.uint8([63, 102, 240]), [48 * 64, 12 * 64, 12 * 64]).reshape(-1, 64)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())
    np.testing.assert_allclose(read_frame(Frame(tmp_path / "a.mp4", 0))[20, 20], [255, 0, 0], atol=4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_truncated_video_warns_and_yields_complete_frames(tmp_path, captured_logs, name):
    noise = np.random.default_rng(0).integers(12, size=(80, 48, 64, 3), dtype=np.uint8)
    video = write_video(
        tmp_path / name,
        make_numbered_frames(80) + noise,
        **({"movflags": "faststart"} if "mp4" in name else {}),
    )
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 6 // 10])
    frames = frames_of(video)
    assert "truncated" in captured_logs()
    assert 7 < len(frames) < 12
    assert read_frame_numbers(frames)[:-1] == [round(10 * frame.time) for frame in frames][:-1]


def test_unreadable_video_errors(tmp_path):
    with av.open(tmp_path / "audio.mp4", "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        audio = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        audio.sample_rate = 8000
        file.mux(stream.encode(audio) + stream.encode())
    complete = write_video(tmp_path / "whole.mp4", make_numbered_frames(30))
    (tmp_path / "unfinished.mp4").write_bytes(complete.read_bytes()[:1000])
    (tmp_path / "empty.mkv").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    reasons = {"audio.mp4": "no video stream", "unfinished.mp4": "moov atom", "empty.mkv": "not a video"}
    for name, reason in {**reasons, "list.mp4": "not a video", "missing.mp4": "No such file"}.items():
        with pytest.raises(ImageError, match=reason):
            frames_of(tmp_path / name)
    with pytest.raises(InputError, match="--every"):
        frames_of(complete, -1)


def test_sparse_sampling_skips_packets(tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", make_numbered_frames(250))
    packets, decode_packet = [], video_decoding._decode_packet
    monkeypatch.setattr(
        video_decoding,
        "_decode_packet",
        lambda stream, packet: packets.append(1) or decode_packet(stream, packet),
    )
    assert read_frame_numbers(frames_of(video, 10)) == [0, 100, 200]
    assert len(packets) < 70


def test_missing_video_fails_only_its_own_frames(tmp_path):
    frames = pickle.loads(pickle.dumps(frames_of(write_video(tmp_path / "a.mp4", make_numbered_frames(20)))))
    missing, failed = [Frame(tmp_path / "lost.mp4", time) for time in (0, 1)], []
    images = [*frames[2:], make_numbered_frames(100)[99], *missing, *frames[:2]]
    assert read_frame_numbers(images, lambda index, error: failed.append(index)) == [10, 15, 99, 0, 5]
    assert failed == [3, 4]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("decode")]
