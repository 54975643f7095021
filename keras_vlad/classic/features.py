"""Local feature extractors, from a uint8 grayscale `(height, width)` image to float32 `(n, d)`."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_vlad.media.resize import ResizeRule
from keras_vlad.numerics.normalization import l2_normalize

MAX_KEYPOINTS = 2000
DENSE_CELL_SIZES = (4, 6, 8)  # The side of a descriptor's 4 x 4 cells at each scale, in pixels.
DENSE_STRIDE = 4
MIN_GRADIENT = 1.0  # In gray levels over two pixels. A patch with a lower mean gradient is only noise.


def extract_sift(image: np.ndarray) -> np.ndarray:
    """Returns L2-normalized SIFT descriptors at difference-of-Gaussian keypoints."""
    return l2_normalize(_compute_descriptors(cv2.SIFT.create(MAX_KEYPOINTS), image))


def extract_root_sift(image: np.ndarray) -> np.ndarray:
    """Returns the square root of L1-normalized SIFT, whose Euclidean distance is the Hellinger distance."""
    return l2_normalize(np.sqrt(extract_sift(image)))


def extract_orb(image: np.ndarray) -> np.ndarray:
    """Returns ORB's 256 bits as zeros and ones, whose squared Euclidean distance is the Hamming distance."""
    packed_bits = _compute_descriptors(cv2.ORB.create(MAX_KEYPOINTS), image)
    return np.unpackbits(packed_bits, axis=1).astype(np.float32)


def extract_dense_root_sift(image: np.ndarray) -> np.ndarray:
    """Returns upright RootSIFT descriptors on a grid, at three scales, without low-contrast patches.

    Neighboring descriptors share their cells, so each scale takes a few filters over the whole image, as in
    VLFeat's fast dense SIFT.
    """
    scales = [np.empty((0, 128), np.float32)]
    for cell_size in DENSE_CELL_SIZES:
        if min(image.shape) <= 4 * cell_size:
            break
        margin, span = cell_size // 2, 3 * cell_size + 1
        roots = np.sqrt(compute_cell_histograms(image, cell_size)[margin:-margin, margin:-margin])
        windows = sliding_window_view(roots, (span, span, 8))
        features = windows[::DENSE_STRIDE, ::DENSE_STRIDE, 0, ::cell_size, ::cell_size].reshape(-1, 128)
        scales.append(l2_normalize(features[np.einsum("nd,nd->n", features, features) > 16 * MIN_GRADIENT]))
    return np.concatenate(scales)


def compute_cell_histograms(image: np.ndarray, cell_size: int) -> np.ndarray:
    """Returns the mean gradient in 8 orientations over the cell around each pixel: `(height, width, 8)`."""
    blurred = cv2.GaussianBlur(image.astype(np.float32), (0, 0), cell_size / 6)
    dx, dy = cv2.Sobel(blurred, -1, 1, 0, ksize=1), -cv2.Sobel(blurred, -1, 0, 1, ksize=1)
    magnitude, angle = (plane.ravel() for plane in cv2.cartToPolar(dx, dy))
    fraction, bins = np.modf(angle * np.float32(8 / (2 * np.pi)))
    bins, pixel_offsets = bins.astype(np.intp), np.arange(0, 8 * image.size, 8)
    histograms = np.zeros(8 * image.size, np.float32)
    histograms[pixel_offsets + (bins & 7)] = magnitude * (1 - fraction)
    histograms[pixel_offsets + (bins + 1 & 7)] = magnitude * fraction
    triangle = (1 - np.abs(np.arange(1 - cell_size, cell_size, dtype=np.float32)) / cell_size) / cell_size
    return cv2.sepFilter2D(histograms.reshape(*image.shape, 8), -1, triangle, triangle)


def _compute_descriptors(detector: cv2.Feature2D, image: np.ndarray) -> np.ndarray:
    # ORB's pyramid fails on an image with a side of one pixel.
    descriptors = detector.detectAndCompute(image, None)[1] if min(image.shape) > 1 else None
    dtype = np.uint8 if detector.descriptorType() == cv2.CV_8U else np.float32
    return np.empty((0, detector.descriptorSize()), dtype) if descriptors is None else descriptors


@dataclass(frozen=True)
class LocalFeatureType:
    """An extraction function and the default resize rule for its images."""

    extract: Callable[[np.ndarray], np.ndarray]
    resize: ResizeRule


_KEYPOINT_RESIZE_RULE = ResizeRule("limit", 1024, 1024)
FEATURES = {
    "dense": LocalFeatureType(extract_dense_root_sift, ResizeRule("area", 288, 384)),
    "rootsift": LocalFeatureType(extract_root_sift, _KEYPOINT_RESIZE_RULE),
    "sift": LocalFeatureType(extract_sift, _KEYPOINT_RESIZE_RULE),
    "orb": LocalFeatureType(extract_orb, _KEYPOINT_RESIZE_RULE),
}
