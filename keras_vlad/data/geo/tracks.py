"""Interpolates positions and headings along a GPX track."""

from dataclasses import dataclass

import numpy as np
from pyproj import Geod

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.data.geo.gpx import read_gpx_points

_GEOD = Geod(ellps="WGS84")
_MIN_SPEED = 0.4  # In m/s. Below this, the bearing between consecutive fixes is noise.


@dataclass(frozen=True)
class GpxTrack:
    """The fixes of a GPS logger, in degrees, sorted by their Unix `times` in seconds.

    `segments` is the segment index of each fix. A logger starts a new segment after losing the signal.
    """

    times: np.ndarray
    latitudes: np.ndarray
    longitudes: np.ndarray
    segments: np.ndarray

    def interpolate_fixes(self, times: np.ndarray) -> np.ndarray:
        """Returns `(len(times), 3)` latitudes, longitudes and headings, NaN outside the track and in gaps.

        A gap lies between two segments, or is an interval longer than 4 times the track's median interval.
        That threshold is clipped to [5, 120] seconds.
        """
        intervals = np.diff(self.times)
        max_interval = np.clip(4 * np.quantile(intervals, 0.5, method="lower"), 5, 120)
        is_connected = (intervals <= max_interval) & (np.diff(self.segments) == 0)
        bearings, _, lengths = _GEOD.inv(
            self.longitudes[:-1], self.latitudes[:-1], self.longitudes[1:], self.latitudes[1:]
        )
        edge = (self.times.searchsorted(times, side="right") - 1).clip(0, len(intervals) - 1)
        edge = np.where(~is_connected[edge] & (times == self.times[edge]), np.maximum(edge - 1, 0), edge)
        fraction = (times - self.times[edge]) / intervals[edge]
        is_known = (fraction == 0) | (fraction == 1) | (is_connected[edge] & (fraction > 0) & (fraction < 1))
        longitudes, latitudes, _ = _GEOD.fwd(
            self.longitudes[edge], self.latitudes[edge], bearings[edge], lengths[edge] * fraction
        )
        is_moving = is_connected & (lengths >= _MIN_SPEED * intervals)
        headings = _fill_headings(bearings % 360, is_moving, run_ids=np.cumsum(~is_connected))
        return np.where(is_known[:, None], np.column_stack([latitudes, longitudes, headings[edge]]), np.nan)


def read_track(path: StrPath) -> GpxTrack:
    """Reads the timed track points of a GPX file. Times without a zone are UTC, as GPX specifies."""
    points = read_gpx_points(path)[::-1]  # Of points with equal times, the last in the file is used.
    # A logger that has no fix yet writes zeros.
    points = points[points[:, 1:3].any(axis=1) & (np.abs(points[:, 1]) <= 90)]
    fixes = points[np.unique(points[:, 0], return_index=True)[1]]
    if len(fixes) < 2:
        raise InputError(
            f"{path} must have at least 2 track points with a time. Found: {len(fixes)}. "
            "A planned route has no times: use the recorded track."
        )
    return GpxTrack(*fixes.T.copy())


def _fill_headings(bearings: np.ndarray, is_moving: np.ndarray, run_ids: np.ndarray) -> np.ndarray:
    """Returns each edge's heading. A stationary edge takes the previous one in its run, else the next."""
    headings, edges = np.full(len(bearings), np.nan), np.arange(len(bearings))
    previous = np.maximum.accumulate(np.where(is_moving, edges, 0))
    following = np.minimum.accumulate(np.where(is_moving, edges, edges[-1])[::-1])[::-1]
    for source in (following, previous):
        headings = np.where(is_moving[source] & (run_ids[source] == run_ids), bearings[source], headings)
    return headings
