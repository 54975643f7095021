"""The local feature extractors, against OpenCV."""

import cv2
import numpy as np
import pytest
from skimage import data

from keras_vlad.classic import FEATURES, features

CAMERA = np.ascontiguousarray(data.camera()[60:260, 150:370])


def test_root_sift_is_root_of_l1_normalized_sift():
    raw = cv2.SIFT.create().detectAndCompute(CAMERA, None)[1]
    actual, expected = features.extract_root_sift(CAMERA), np.sqrt(raw / raw.sum(axis=1, keepdims=True))
    np.testing.assert_allclose((expected @ actual.T).max(axis=1), 1, atol=1e-5)


def test_orb_squared_distance_is_hamming_distance():
    packed = cv2.ORB.create(features.MAX_KEYPOINTS).detectAndCompute(CAMERA, None)[1]
    bits = features.extract_orb(CAMERA)
    expected = [cv2.norm(packed[0], other, cv2.NORM_HAMMING) for other in packed]
    np.testing.assert_array_equal(np.square(bits - bits[0]).sum(axis=1), expected)


def test_dense_features_approximate_opencv_sift(monkeypatch):
    monkeypatch.setattr(features, "DENSE_CELL_SIZES", (8,))
    monkeypatch.setattr(features, "MIN_GRADIENT", -1)
    rows, columns = (range(16, side - 16, features.DENSE_STRIDE) for side in CAMERA.shape)
    grid = [cv2.KeyPoint(x, y, 8 / 1.5, 0) for y in rows for x in columns]
    raw = cv2.SIFT.create().compute(CAMERA, grid)[1]
    cosines = (features.extract_dense_root_sift(CAMERA) * np.sqrt(raw / raw.sum(axis=1, keepdims=True))).sum(
        axis=1
    )
    assert np.median(cosines) > 0.97  # OpenCV also weights the cells, and clips them.


@pytest.mark.parametrize("feature_type", FEATURES)
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (2, 300), (17, 17), (100, 100)])
def test_blank_and_tiny_images_have_no_features(feature_type, shape):
    assert FEATURES[feature_type].extract(np.full(shape, 90, np.uint8)).shape == (
        0,
        256 if feature_type == "orb" else 128,
    )
