"""Keypoints for the geometric verification of a classic model's matches."""

import math

import cv2
import numpy as np

from keras_vlad.classic.features import compute_cell_histograms
from keras_vlad.runtime.local_features import (
    GEOMETRY_COLUMNS,
    MAX_POINTS,
    TYPICAL_PATCH_COUNT,
    prepend_image_size,
)

_CELL_SIZE = 10  # The side of each of the 4 x 4 cells of a corner's descriptor, in pixels.


def extract_keypoints(image: np.ndarray, features: str) -> np.ndarray:
    """Returns the `"local"` output for an RGB image: a table of keypoints to match, padded with zero rows.

    Args:
        image: uint8 `(height, width, 3)`.
        features: A key of `FEATURES`. `"dense"` uses upright RootSIFT at the strongest corners. The others
            use their own keypoints, which are invariant to rotation and scale.
    """
    patch_size = 18 if features == "dense" else 26  # In pixels. It emulates a backbone's patch grid.
    scale = patch_size * math.sqrt(TYPICAL_PATCH_COUNT / image[..., 0].size)
    width, height = (max(2, round(side * scale)) for side in image.shape[1::-1])
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    gray = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (width, height), interpolation=interpolation)
    points = _detect_corners(gray) if features == "dense" else _detect_keypoints(gray, features)[:MAX_POINTS]
    points[:, :2] = points[:, :2] / patch_size - 0.5  # In patches, with the first patch's center at 0.
    table = prepend_image_size(points, width / patch_size, height / patch_size)
    return np.pad(table, ((0, MAX_POINTS - len(points)), (0, 0)))


def _detect_corners(image: np.ndarray) -> np.ndarray:
    """Returns at most `MAX_POINTS` rows of x, y, log size, angle and descriptor. Size and angle are 0."""
    blurred = cv2.GaussianBlur(image, (0, 0), 1.5)
    corners = cv2.goodFeaturesToTrack(blurred, MAX_POINTS, 0.002, minDistance=_CELL_SIZE, blockSize=5)
    x, y = np.zeros((2, 0), int) if corners is None else corners.reshape(-1, 2).astype(int).T
    cell_offsets = np.arange(-3, 4, 2) * _CELL_SIZE // 2
    rows = (y[:, None] + cell_offsets).clip(0, image.shape[0] - 1)
    columns = (x[:, None] + cell_offsets).clip(0, image.shape[1] - 1)
    histograms = compute_cell_histograms(image, _CELL_SIZE)[rows[:, :, None], columns[:, None]]
    return np.column_stack([x, y, np.zeros((len(x), 2)), np.sqrt(histograms.reshape(len(x), 128))])


def _detect_keypoints(image: np.ndarray, features: str) -> np.ndarray:
    """Returns rows of x, y, log size, angle in [-pi, pi) and descriptor, strongest first."""
    is_orb = features == "orb"
    detector = cv2.ORB.create(4 * MAX_POINTS) if is_orb else cv2.SIFT.create(2 * MAX_POINTS)
    keypoints, descriptors = detector.detectAndCompute(image, None)
    if not keypoints:
        return np.zeros((0, GEOMETRY_COLUMNS + (256 if is_orb else 128)))
    geometry = np.array([(*kp.pt, math.log(kp.size), math.radians(kp.angle - 180)) for kp in keypoints])
    vectors = np.unpackbits(descriptors.astype(np.uint8), axis=1) - 0.5 if is_orb else np.sqrt(descriptors)
    points = np.hstack([geometry, vectors])[np.argsort([-kp.response for kp in keypoints], kind="stable")]
    # Non-maximum suppression on a grid, because detectors report the same corner many times.
    return points[np.sort(np.unique(points[:, :2] // (2 * _CELL_SIZE), axis=0, return_index=True)[1])]
