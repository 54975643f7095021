"""The ground truth of a calibration: which entries show the place or the person of each query."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial import KDTree

from keras_vlad.data.geo.projection import get_metric_positions
from keras_vlad.data.item import Item

_NEGATIVE_RADIUS_FACTOR = 2  # An entry within this multiple of the radius is never a negative.
_HALF_WINDOW, _MAX_OUTLIERS = 3, 2  # A revisit needs consistent matches in 3 frames on each side, except 2.
_VELOCITIES = (0.5, 1, 1.5, 2, 3, 4)  # Index frames per query frame.
_ENTRIES_PER_CANDIDATE = 16  # With more candidates in a small index, some would be consistent by chance.


@dataclass(frozen=True, eq=False)
class CalibrationGroundTruth:
    """Queries and entries as 3D points, so that people, positions, places and frames compare by distance.

    Args:
        query_points: `(queries, 3)`, NaN where unknown.
        entry_points: `(entries + 1, 3)` by entry ID. The last row is NaN, for the padding ID -1.
        radius: The maximum distance of a correct match.
        description: That criterion, for log messages.
        kind: What the points represent.
        revisits: Additional `(queries, 3)` points of each query, where the sequence revisits its place.
    """

    query_points: np.ndarray
    entry_points: np.ndarray
    radius: float
    description: str
    kind: Literal["people", "positions", "places", "frames"]
    revisits: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_items(
        cls, entries: Sequence[Item], ids: np.ndarray, queries: Sequence[Item], radius: float, frames: int
    ) -> Self:
        """Uses the first type of label that most `entries` and `queries` have. Queries default to entries.

        `ids` are the entry IDs. `radius` in meters, or `frames`, is the tolerance of a correct match.
        """
        items = [*entries, *queries]

        def most_have(get_label: Callable[[Item], object]) -> bool:
            return all(2 * sum(map(bool, map(get_label, side))) >= len(side) for side in (entries, queries))

        def split_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            entry_points = np.full((ids.max(initial=-1) + 2, 3), np.nan)
            entry_points[ids] = points[: len(entries)]
            return points[len(entries) if queries else 0 :], entry_points

        if most_have(lambda item: item.person):
            points = _encode_labels([item.person for item in items])
            return cls(*split_points(points), 0.0, "the same person", "people")
        if most_have(lambda item: item.has_position):
            points = compute_metric_positions(items)
            return cls(*split_points(points), radius, f"within {radius:g} m", "positions")
        if most_have(lambda item: item.place) and len({item.place for item in entries}) > 1:
            points = _encode_labels([item.place for item in items])
            return cls(*split_points(points), 0.0, "the same place name or subdirectory", "places")
        points = _to_points(_infer_frame_numbers(entries, queries))
        return cls(*split_points(points), frames, f"within {frames} frames", "frames")

    def is_correct(self, entry_ids: np.ndarray) -> np.ndarray:
        """Returns whether each query's entry in `(queries,)` `entry_ids` is a correct match."""
        return np.linalg.norm(self.query_points - self.entry_points[entry_ids], axis=-1) <= self.radius

    def is_negative(self, query_indices: np.ndarray, entry_ids: np.ndarray) -> np.ndarray:
        """A `CandidateFilter` for entries that certainly show another place or person than the query."""
        candidates, radius = self.entry_points[entry_ids], _NEGATIVE_RADIUS_FACTOR * self.radius
        is_negative = ~np.isnan(candidates[..., 0])
        for points in (self.query_points, *self.revisits):
            is_negative &= ~(np.linalg.norm(points[query_indices] - candidates, axis=-1) <= radius)
        return is_negative

    def count_positives(self, *, include_ambiguous: bool = False) -> np.ndarray:
        """Counts each query's correct entries, or with `include_ambiguous` all that are not negatives."""
        tree = KDTree(self.entry_points[~np.isnan(self.entry_points[:, 0])])
        radius = self.radius * (_NEGATIVE_RADIUS_FACTOR if include_ambiguous else 1)
        return tree.query_ball_point(self.query_points, radius, return_length=True)

    def count_subjects(self, query_mask: np.ndarray) -> int:
        """Returns the number of distinct places or people among the selected queries."""
        return len(np.unique(self.query_points[query_mask] // (2 * self.radius or 1), axis=0))

    def is_revisit(self) -> np.ndarray:
        """Returns whether each query is part of a revisit."""
        points = np.reshape(self.revisits, (len(self.revisits), *self.query_points.shape))
        return ~np.isnan(points[..., 0]).all(axis=0)

    def add_revisits(self, entry_ids: np.ndarray) -> Self:
        """Returns a copy that adds the temporally consistent `(queries, top)` candidates to `revisits`.

        The matches of an impostor are scattered or constant. Those of a revisit advance with the queries.
        """
        entry_frames = self.entry_points[:, 0]
        frames = entry_frames[entry_ids[:, : len(entry_frames) // _ENTRIES_PER_CANDIDATE + 1]]
        bounds = np.nanmin(entry_frames), np.nanmax(entry_frames)
        is_consistent = _find_consistent_matches(frames, *bounds)
        stride = round(len(self.query_points) / len(entry_frames))  # A slow sequence needs subsampling.
        for start in range(stride):
            is_consistent[start::stride] |= _find_consistent_matches(frames[start::stride], *bounds)
        revisits = map(_to_points, np.where(is_consistent, frames, np.nan).T)
        return replace(self, revisits=(*self.revisits, *revisits))


def _find_consistent_matches(frames: np.ndarray, first: float, last: float) -> np.ndarray:
    """Returns which `(queries, top)` frame numbers the adjacent queries continue at a constant velocity."""
    offsets, is_consistent = np.arange(-_HALF_WINDOW, _HALF_WINDOW + 1), np.zeros(frames.shape, bool)
    padded = np.pad(frames, ((_HALF_WINDOW, _HALF_WINDOW), (0, 0)), constant_values=np.nan)
    windows = sliding_window_view(padded, len(offsets), axis=0)[:, None]  # (queries, 1, top, offsets)
    for velocity in np.outer([1, -1], _VELOCITIES).ravel():
        expected = frames[..., None] + velocity * offsets
        inliers = (np.abs(windows - expected[:, :, None]) <= max(abs(velocity) / 2, 0.5)).any(axis=2)
        valid_count = ((expected >= first) & (expected <= last) & ~np.isnan(windows[:, :, 0])).sum(axis=-1)
        is_consistent |= inliers.sum(axis=-1) >= np.maximum(valid_count - _MAX_OUTLIERS, _HALF_WINDOW + 1)
    return is_consistent


def compute_metric_positions(items: Sequence[Item]) -> np.ndarray:
    """Returns `(n, 3)` positions in meters, NaN for items without one."""
    points, mask = np.full((len(items), 3), np.nan), np.array([item.has_position for item in items], bool)
    points[mask] = get_metric_positions([item for item in items if item.has_position])
    return points


def _to_points(values: np.ndarray) -> np.ndarray:
    return np.c_[values, np.zeros((len(values), 2))]


def _encode_labels(labels: list[str | None]) -> np.ndarray:
    codes = {label: code for code, label in enumerate(dict.fromkeys(labels))} | {None: np.nan}
    return _to_points(np.array([codes[label] for label in labels], float))


def _infer_frame_numbers(entries: Sequence[Item], queries: Sequence[Item]) -> np.ndarray:
    """Ranks frames by the last number in their file names: jointly, if the two sequences share numbers."""
    stems = [Path(item.path or "").stem if item.time is None else "" for item in (*entries, *queries)]
    digits = [re.findall(r"\d+", stem) for stem in stems]
    if not all(digits):
        return np.r_[np.arange(len(entries)), np.arange(len(queries))]
    sequences = np.split(np.array([float(groups[-1]) for groups in digits]), [len(entries)])
    if np.isin(sequences[1], sequences[0]).any():
        return np.unique(np.concatenate(sequences), return_inverse=True)[1]
    return np.concatenate([np.argsort(np.argsort(numbers, kind="stable")) for numbers in sequences])
