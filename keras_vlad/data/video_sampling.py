"""Expands videos into one item per sampled frame, with positions from a GPX track."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.data.item import Item
from keras_vlad.media.video import frames_of, is_video, read_timeline

if TYPE_CHECKING:
    from keras_vlad.data.geo.tracks import GpxTrack

_MAX_LIVE_PHOTO_SECONDS = 4.5


def sample_video_frames(
    items: Sequence[Item],
    *,
    every: float | None = None,
    track: StrPath | None = None,
    offset: float | None = None,
    get_options: Callable[[Item], Mapping[str, Any]] = lambda _: {},
) -> list[Item]:
    """Replaces each whole video in `items` with its sampled frames, which inherit its metadata.

    An unusable video raises an error if it is the only item, and otherwise logs a warning.

    Args:
        items: Images and videos.
        every: The sampling interval in seconds. Defaults to 0.5. With 0, every frame is used.
        track: A GPX file for all videos. Defaults to `find_sidecar_track` of each video.
        offset: The seconds to add to a video's clock to get the track's. A video without a recording time
            is assumed to start this long after the track.
        get_options: Returns a video's own `every`, `track` and `offset`, which override those above.
    """
    video_mask = [is_video(item.path) and item.time is None for item in items]
    if not any(video_mask):
        if track is not None:
            raise InputError(f"`track` (--track) requires a video, but there is none. Received: {track}.")
        return list(items)
    from keras_vlad.data.geo.tracks import read_track  # pyproj and gpxpy are slow to import.

    read_cached_track = lru_cache(maxsize=1)(read_track)
    defaults = {"every": every, "track": track, "offset": offset}
    options_by_path = {item.path: {**defaults, **get_options(item)} for item in compress(items, video_mask)}
    for explicit_track in {options["track"] for options in options_by_path.values()} - {None}:
        read_cached_track(Path(explicit_track))  # An invalid explicit track is an error, not a warning.
    image_stems = {Path(str(item.path)).with_suffix("") for item in items if not is_video(item.path)}
    result, live_photo_count = [], 0
    for item, is_whole_video in zip(items, video_mask, strict=True):
        if not is_whole_video:
            result.append(item)
            continue
        video, options, frames = Path(str(item.path)), options_by_path[item.path], []
        try:
            has_still_image = video.with_suffix("") in image_stems
            if has_still_image and read_timeline(video).duration < _MAX_LIVE_PHOTO_SECONDS:
                live_photo_count += 1
                continue
            times = [frame.time for frame in frames_of(video, options["every"])]
            frames = [replace(item, time=time, sequence=item.sequence or item.path) for time in times]
            if gpx_path := options["track"] or find_sidecar_track(video):
                gpx_track = read_cached_track(Path(gpx_path))
                frames = _geotag_frames(frames, gpx_track, gpx_path, options["offset"] or 0)
        except InputError as error:
            if len(items) == 1 or not (frames or isinstance(error, ImageError)):
                raise
            log_warning(f"{error} {'Its frames have no position.' if frames else 'It is skipped.'}")
        result += frames
    if live_photo_count:
        log_info(f"Skipped the video clips of Live Photos ({live_photo_count}). Their still images are used.")
    return result


def find_sidecar_track(video: Path) -> Path | None:
    """Returns the GPX file with the directory and stem of `video`, if it exists."""
    return next(filter(Path.is_file, map(video.with_suffix, (".gpx", ".GPX"))), None)


def _geotag_frames(frames: list[Item], track: GpxTrack, gpx_path: StrPath, offset: float) -> list[Item]:
    video = str(frames[0].path)
    if not math.isfinite(offset):
        raise InputError(f"`offset` (--offset) must be a finite number of seconds. Received: {offset}.")
    start = read_timeline(video).recording_start
    if start is None:
        start = track.times[0]
        log_warning(
            f"{video} has no recording time, so it is assumed to start {offset:g} seconds after the first "
            f"point of {gpx_path}. Change that with --offset."
        )
    times = start + offset + np.array([frame.time for frame in frames])
    if (gap := max(times[0] - track.times[-1], track.times[0] - times[-1])) > 0:
        raise InputError(
            f"The clocks of {video} and {gpx_path} do not overlap: the video starts at "
            f"{_format_utc(times[0])}, and the track runs from {_format_utc(track.times[0])} to "
            f"{_format_utc(track.times[-1])}. They are {timedelta(seconds=math.ceil(gap))} apart. If both "
            f"began together, pass --offset {round(track.times[0] - start)}: the seconds to add to the "
            "video's clock. A camera set to local time is off by whole hours."
        )
    fixes = track.interpolate_fixes(times)
    if missing_count := np.isnan(fixes[:, 0]).sum():
        log_warning(
            f"{missing_count} of {len(frames)} frames of {video} have no position: they are in a gap of "
            f"{gpx_path}, or outside its time range."
        )
    return [_apply_fix(frame, *fix) for frame, fix in zip(frames, fixes.tolist(), strict=True)]


def _apply_fix(frame: Item, latitude: float, longitude: float, heading: float) -> Item:
    if math.isnan(latitude):
        return frame
    return replace(
        frame,
        latitude=round(latitude, 8),
        longitude=round(longitude, 8),
        easting=None,
        northing=None,
        heading=None if math.isnan(heading) else round(heading, 1) % 360,
    )


def _format_utc(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"
