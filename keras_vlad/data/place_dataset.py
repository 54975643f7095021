"""`Places`: images with positions, in one representation for every source layout."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Literal, Self

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.metrics.ground_truth import GroundTruth

PositionKind = Literal["metres", "places", "frames"]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Places:
    """A dataset of images with positions, as returned by `data.places`.

    Args:
        photos: The `n` image files.
        positions: `(n, 3)` float64 positions whose Euclidean distances are in meters.
        lat_lon: `(n, 2)` latitudes and longitudes, NaN if unknown.
        headings: `(n,)` degrees from north, NaN if unknown.
        dates: `(n,)` numbers that are equal for images of one date, NaN if unknown.
        labels: `(n,)` place names or frame numbers, as strings. Empty strings if `kind` is `"metres"`.
        database, queries: Image indices. In an unsplit dataset, both contain all indices.
        kind: `"metres"` for real positions. `"places"` and `"frames"` have synthetic positions for which the
            same radii work: one place or frame is within 10 m, and an offset of two frames within 25 m.
        panoramas: `(n,)` panorama IDs, if recall ranks only the best view of each (Tokyo 24/7).
        across_dates: Whether recall excludes images from the query's date (Tokyo Time Machine).
        radius: The default maximum distance of a correct result, in meters.
        sequences: `(n,)` sequence names, if the source has any.
        validation_directories: A benchmark's official validation directories, which `split` holds out.
    """

    photos: list[Path]
    positions: np.ndarray
    lat_lon: np.ndarray
    headings: np.ndarray
    dates: np.ndarray
    labels: np.ndarray
    database: np.ndarray
    queries: np.ndarray
    kind: PositionKind = "metres"
    panoramas: np.ndarray | None = None
    across_dates: bool = False
    radius: float = 25.0
    sequences: np.ndarray | None = None
    validation_directories: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(self.photos)

    def __repr__(self) -> str:
        counts = f"{len(self.database):,} database photos, {len(self.queries):,} queries"
        return f"Places({f'{len(self):,} photos' if self.is_unsplit else counts}, by {self.kind})"

    @property
    def is_unsplit(self) -> bool:
        """Whether every image is both a database image and a query."""
        return len(self.database) == len(self.queries) == len(self)

    def get_ground_truth(self, radius: float | None = None) -> GroundTruth:
        """Returns the ground truth for recall. `radius` is in meters, and defaults to `self.radius`."""
        radius = self.radius if radius is None else radius
        if not radius >= 0:
            raise InputError(f"`radius` must be a non-negative distance in meters. Received: {radius}.")
        return GroundTruth(
            positions=self.positions,
            database=self.database,
            queries=self.queries,
            radius=radius,
            panoramas=self.panoramas,
            dates=self.dates if self.across_dates else None,
        )

    def has_positive_pair(self) -> bool:
        """Returns whether any query has a positive in the database."""
        return bool(len(self.database) and len(self.queries) and self.get_ground_truth().has_positive().any())

    def drop_indices(self, indices: Iterable[int]) -> Self:
        """Returns a copy without the images at `indices`, preserving the order."""
        keep = np.ones(len(self), bool)
        keep[list(indices)] = False
        new_indices = np.cumsum(keep) - 1
        return replace(
            self,
            photos=list(compress(self.photos, keep)),
            positions=self.positions[keep],
            lat_lon=self.lat_lon[keep],
            headings=self.headings[keep],
            dates=self.dates[keep],
            labels=self.labels[keep],
            database=new_indices[self.database[keep[self.database]]],
            queries=new_indices[self.queries[keep[self.queries]]],
            panoramas=None if self.panoramas is None else self.panoramas[keep],
            sequences=None if self.sequences is None else self.sequences[keep],
        )

    def split(
        self, seed: int = 0, *, validation_fraction: float = 0.2, gap: float = 50.0
    ) -> tuple[Self, Self]:
        """Splits the dataset geographically along a straight line, and returns `(train, val)`.

        Args:
            seed: Selects the candidate lines. The one that discards the fewest images is used.
            validation_fraction: The fraction of images to hold out. It grows if no query has a positive.
            gap: Training images within this many meters of a validation image are discarded.
        """
        from scipy.spatial import KDTree

        for is_val in self._generate_validation_masks(seed, validation_fraction, gap):
            distances, _ = KDTree(self.positions[is_val]).query(self.positions, distance_upper_bound=gap + 1)
            train = self.drop_indices(np.flatnonzero(distances <= gap))
            val = self.drop_indices(np.flatnonzero(~is_val))
            if train.has_positive_pair() and val.has_positive_pair():
                return train, val
        raise InputError(
            f"Cannot split {len(self):,} images into two areas over {gap:g} m apart that each contain a "
            "positive pair. Add images of more places, or pass validation data (--val)."
        )

    def _generate_validation_masks(self, seed: int, fraction: float, gap: float) -> Iterator[np.ndarray]:
        """Yields the official validation mask, then half-planes in order of the images lost in `gap`."""
        if prefixes := tuple(map(str, self.validation_directories)):
            is_official = np.array([str(path).startswith(prefixes) for path in self.photos])
            if is_official.any():
                yield is_official
        centered = self.positions - self.positions.mean(axis=0)
        planar = centered @ np.linalg.eigh(centered.T @ centered)[1][:, 1:]
        angles = (np.arange(12) + np.random.default_rng(seed).random()) * 2 * np.pi / 12
        offsets = np.random.default_rng(seed).permutation(np.c_[np.cos(angles), np.sin(angles)] @ planar.T)
        for held_out_fraction in (fraction, (fraction + 0.5) / 2, 0.5):
            thresholds = np.quantile(offsets, 1 - held_out_fraction, axis=1, keepdims=True, method="higher")
            discarded_counts = ((offsets < thresholds) & (offsets >= thresholds - gap)).sum(axis=1)
            yield from (offsets >= thresholds)[np.argsort(discarded_counts, kind="stable")]
