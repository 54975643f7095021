import shutil
from datetime import timedelta, timezone

import numpy as np
import pytest

from keras_vlad import data
from keras_vlad.core.errors import InputError
from keras_vlad.data.geo.tracks import read_track
from keras_vlad.data.item import Item
from keras_vlad.data.video_sampling import sample_video_frames
from tests.videos import NOON, make_numbered_frames, write_track, write_video

NORTHBOUND_FIXES = [(second, 50 + second / 1e4, 8) for second in range(61)]


@pytest.fixture
def timed_video(tmp_path):
    """A 4-second video recorded at 12:00:10 UTC."""
    return Item(
        str(
            write_video(
                tmp_path / "drive.mp4",
                make_numbered_frames(40),
                tags={"creation_time": "2026-05-01T12:00:10Z"},
            )
        )
    )


def test_frames_are_geotagged_from_sidecar_track(tmp_path, timed_video, captured_logs):
    write_track(tmp_path / "drive.gpx", NORTHBOUND_FIXES, start=NOON.astimezone(timezone(timedelta(hours=2))))
    frames = sample_video_frames([timed_video])
    assert [frame.time for frame in frames] == [0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5]
    np.testing.assert_allclose(
        [frame.latitude for frame in frames], 50.001 + np.arange(8) / 2e4, atol=1e-7, rtol=0
    )
    assert {(frame.longitude, frame.heading, frame.sequence) for frame in frames} == {
        (8, 0, timed_video.path)
    }
    assert not captured_logs()


def test_disjoint_clocks_report_gap_and_accept_offset(tmp_path, timed_video, captured_logs):
    track = write_track(tmp_path / "log.gpx", NORTHBOUND_FIXES, start=NOON - timedelta(hours=2))
    with pytest.raises(InputError, match=r"do not overlap.* 1:59:10 apart.*--offset -7210"):
        sample_video_frames([timed_video], track=track)
    assert sample_video_frames([timed_video], track=track, offset=-7200)[0].latitude == pytest.approx(
        50.001, abs=1e-7
    )
    assert [
        item.latitude for item in sample_video_frames([timed_video, Item("a.jpg")], track=track, every=2)
    ] == [None] * 3
    assert "do not overlap" in captured_logs()


def test_video_without_recording_time_starts_with_track(tmp_path, captured_logs):
    video = Item(str(write_video(tmp_path / "a.mp4", make_numbered_frames(10))))
    write_track(tmp_path / "a.gpx", NORTHBOUND_FIXES)
    assert sample_video_frames([video], offset=20)[0].latitude == pytest.approx(50.002, abs=1e-7)
    assert "has no recording time" in captured_logs()


@pytest.mark.parametrize(
    "segments",
    [[NORTHBOUND_FIXES[:12], NORTHBOUND_FIXES[13:]], [NORTHBOUND_FIXES[:12] + NORTHBOUND_FIXES[30:]]],
)
def test_gaps_are_not_interpolated(tmp_path, timed_video, captured_logs, segments):
    frames = sample_video_frames([timed_video], track=write_track(tmp_path / "log.gpx", *segments))
    assert [frame.latitude is None for frame in frames[:6]] == [False] * 3 + [True] * 3
    assert frames[2].heading == 0
    assert "no position" in captured_logs()


def test_interpolation_across_stop_and_antimeridian(tmp_path):
    fixes = [
        (0, 10, 179.9999),
        (1, 10, 179.9999),
        (2, 10, -179.9999),
        (3, 10.000001, -179.9999),
        (4, 9.9999, -179.9999),
    ]
    track = read_track(write_track(tmp_path / "a.gpx", fixes))
    result = track.interpolate_fixes(NOON.timestamp() + np.array([-1, 0.5, 1.75, 2.5, 4, 5]))
    np.testing.assert_allclose(result[:, 2], [np.nan, 90, 90, 90, 180, np.nan], atol=0.01)
    assert result[2, 1] == pytest.approx(-179.99995, abs=1e-7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lat,lon", "not a GPX file"),
        ('<gpx><rte><rtept lat="1" lon="2"/></rte></gpx>', "with a time"),
        (None, "Cannot read"),
    ],
)
def test_invalid_track_error_messages(tmp_path, timed_video, text, message):
    if text:
        (tmp_path / "log.gpx").write_text(text)
    with pytest.raises(InputError, match=message):
        sample_video_frames([timed_video, Item("a.jpg")], track=tmp_path / "log.gpx")


def test_live_photo_clip_is_skipped_but_video_with_thumbnail_is_sampled(tmp_path, captured_logs):
    write_video(tmp_path / "IMG_1.MOV", make_numbered_frames(30))
    write_video(tmp_path / "drive.mp4", make_numbered_frames(60))
    (tmp_path / "broken.mp4").write_text("no video")
    names = ["IMG_1.HEIC", "IMG_1.MOV", "broken.mp4", "drive.jpg", "drive.mp4"]
    result = sample_video_frames([Item(str(tmp_path / name), place="home") for name in names], every=3)
    expected = [("IMG_1.HEIC", None), ("drive.jpg", None), ("drive.mp4", 0), ("drive.mp4", 3)]
    assert [(item.path, item.time, item.place) for item in result] == [
        (str(tmp_path / name), time, "home") for name, time in expected
    ]
    assert "Live Photos" in (messages := captured_logs()) and "broken.mp4" in messages


def test_videos_match_only_other_videos_and_single_video_warns(tmp_path, timed_video, captured_logs):
    write_track(tmp_path / "drive.gpx", NORTHBOUND_FIXES)
    assert data.places(tmp_path).get_ground_truth().is_rankable(0, np.arange(8)).sum() == 7
    assert "temporal neighbors" in captured_logs()
    shutil.copy(timed_video.path, tmp_path / "later.mp4")
    write_track(tmp_path / "later.gpx", NORTHBOUND_FIXES)
    assert (
        data.places(tmp_path).get_ground_truth().is_rankable(0, np.arange(16)).tolist()
        == [False] * 8 + [True] * 8
    )
