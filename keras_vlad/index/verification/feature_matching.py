"""The stored format of local features, and mutual nearest-neighbor matching between two images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from keras_vlad.core.threads import limit_blas_threads
from keras_vlad.index.verification.config import DEFAULT_CONFIG, VerificationConfig
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime.local_features import GEOMETRY_COLUMNS

# The stored format depends on these constants and on `_get_projection`.
FEATURE_DIM = 64  # int8 values per feature, after one each for its x, y, log scale and orientation.
_GEOMETRY_SCALES = np.array([2, 2, 20, 127 / np.pi], np.float32)  # Quantization factors of those four.
_FEATURE_SCALE = 250  # The quantization factor of a unit vector.


@limit_blas_threads()
def pack_local_features(points: np.ndarray) -> bytes:
    """Quantizes one image's features, as returned by `prepare_for_matching`. The result is never empty.

    Features are centered and whitened per image, which removes the effects of lighting, weather and camera.
    This needs no fitting, so it works for any model.
    """
    if len(points) < 3:
        return b"\0"
    features = l2_normalize(points[1:, GEOMETRY_COLUMNS:])
    features = (features - features.mean(axis=0)) @ _get_projection(features.shape[1])
    variances, axes = np.linalg.eigh(features.T @ features)
    whitening = axes / np.sqrt(variances + 0.1 * variances.mean() + 1e-12) @ axes.T
    values = np.pad(_FEATURE_SCALE * l2_normalize(features @ whitening), ((1, 0), (0, 0)))
    table = np.hstack([_GEOMETRY_SCALES * points[:, :GEOMETRY_COLUMNS], values])
    return table.round().clip(-127, 127).astype(np.int8).tobytes()


@cache
def _get_projection(channels: int) -> np.ndarray:
    """Returns a fixed random orthogonal projection, `(channels, FEATURE_DIM)`."""
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (channels, FEATURE_DIM))
    left, _, right = np.linalg.svd(signs, full_matrices=False)
    return (left @ right).astype(np.float32)


@dataclass(frozen=True, eq=False)
class LocalFeatures:
    """The unpacked local features of one image.

    Args:
        positions: Complex `(n,)`: x + iy, in patches from the center of the first patch.
        poses: Complex `(n,)`: log scale + i * orientation in radians.
        descriptors: `(n, FEATURE_DIM)`, each of norm `_FEATURE_SCALE`.
        grid_size: The image's width + i * height, in patches.
    """

    positions: np.ndarray
    poses: np.ndarray
    descriptors: np.ndarray
    grid_size: complex

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Decodes the result of `pack_local_features`, whose first row holds the grid size."""
        width = GEOMETRY_COLUMNS + FEATURE_DIM
        table = np.frombuffer(packed, np.int8, len(packed) // width * width).reshape(-1, width)
        positions, poses = (table[:, :GEOMETRY_COLUMNS] / _GEOMETRY_SCALES).view(np.complex64).T
        descriptors = table[1:, GEOMETRY_COLUMNS:].astype(np.float32)
        return cls(positions[1:], poses[1:], descriptors, complex(positions[:1].sum()))

    def __len__(self) -> int:
        return len(self.descriptors)

    def get_normalized_xy(self, indices: np.ndarray) -> np.ndarray:
        """Returns the `(n, 2)` positions of the given features, as fractions of the width and height."""
        xy = np.column_stack([self.positions.real, self.positions.imag])[indices]
        return (xy + 0.5) / (self.grid_size.real, self.grid_size.imag)


def match_features(
    query: LocalFeatures, candidates: Sequence[LocalFeatures], config: VerificationConfig = DEFAULT_CONFIG
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each query feature's nearest feature, cosine and support, as `(candidates, features)` arrays.

    A match is a pair of mutual nearest neighbors. Its support is the number of nearby matches that have the
    same relative position in both images. Random matches have almost none.
    """
    shape, indices = (len(candidates), len(query)), np.arange(len(query))
    nearest, best, is_mutual = np.zeros(shape, int), np.zeros(shape, np.float32), np.zeros(shape, bool)
    positions, poses = np.zeros((2, *shape), np.complex64)
    for row, candidate in enumerate(candidates):
        if len(query) and len(candidate):
            products = query.descriptors @ candidate.descriptors.T
            nearest[row] = columns = products.argmax(axis=1)
            best[row] = products[indices, columns]
            is_mutual[row] = best[row] >= products.max(axis=0)[columns]
            positions[row], poses[row] = candidate.positions[columns], candidate.poses[columns]

    # An edge joins two nearby query features. Keypoints within one patch are duplicates of one feature.
    x, y = query.positions.real.copy(), query.positions.imag.copy()
    dx = np.abs(x - x[:, None])
    distances = np.maximum(dx, np.abs(y - y[:, None]), out=dx)
    source, target = _find_nonzero((distances >= 1) & (distances <= config.neighborhood_radius))
    offsets = query.positions.take(target) - query.positions.take(source)

    # Where both ends of an edge are matched, it is an inlier if the candidate has the same offset.
    by_feature = is_mutual.T.copy()
    edges, rows = _find_nonzero(by_feature.take(source, axis=0) & by_feature.take(target, axis=0))
    matches, neighbors = (ends.take(edges) + rows * len(query) for ends in (source, target))
    expected = np.exp(poses - query.poses).take(matches) * offsets.take(edges)  # Scaled and rotated.
    errors = positions.take(neighbors) - positions.take(matches) - expected
    is_close = np.abs(errors.view(np.float32)) <= config.inlier_tolerance
    support = np.bincount(matches.compress(is_close[::2] & is_close[1::2]), minlength=is_mutual.size)
    return nearest, best / _FEATURE_SCALE**2, support.reshape(shape)


def _find_nonzero(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Computes `np.nonzero` of a 2D array, several times faster."""
    indices = np.flatnonzero(mask)
    rows = indices // max(mask.shape[1], 1)
    return rows, indices - rows * mask.shape[1]


def find_patch_correspondences(first: bytes, second: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the normalized `(n, 2)` positions of the supported matches in each of two packed images."""
    query, candidate = LocalFeatures.unpack(first), LocalFeatures.unpack(second)
    (nearest,), _, (support,) = match_features(query, [candidate])
    inliers = np.flatnonzero(support >= 5)  # For display only: weaker matches are often random.
    return query.get_normalized_xy(inliers), candidate.get_normalized_xy(nearest[inliers])
