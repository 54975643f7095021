import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_vlad.index.verification.feature_matching import (
    FEATURE_DIM,
    LocalFeatures,
    match_features,
    pack_local_features,
)
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.local_features import prepare_for_matching, prepend_image_size
from tests.streets import render_view

INFO = ModelInfo(name="patches", takes="image", dim=512, fingerprint="", local="patches")


@given(st.integers(0, 99), st.integers(2, 40), st.integers(2, 40))
def test_support_equals_reference_count(seed, count, other_count):
    rng = np.random.default_rng(seed)
    positions = [rng.permutation(49)[:n, None] // [7, 1] % 7 for n in (count, other_count)]
    tables = [np.c_[xy, 0 * xy, rng.normal(size=(len(xy), 20))] for xy in positions]
    query, candidate = (
        LocalFeatures.unpack(pack_local_features(prepend_image_size(table, 7, 7))) for table in tables
    )
    products = query.descriptors @ candidate.descriptors.T
    pairs = [(i, j) for i, j in enumerate(products.argmax(1)) if products[i, j] == products[:, j].max()]
    expected = np.zeros(count, int)
    for i, j in pairs:
        for k, m in pairs:
            offset, other_offset = positions[0][k] - positions[0][i], positions[1][m] - positions[1][j]
            expected[i] += k != i and abs(offset).max() <= 3 and abs(offset - other_offset).max() <= 1
    _, _, support = match_features(query, [query, LocalFeatures.unpack(b""), candidate])
    np.testing.assert_array_equal(support[1:], [0 * expected, expected])


@pytest.mark.parametrize(
    ("size", "shape", "grid"),
    [
        ((224, 308), (16 * 22, 384), (16, 22)),
        ((308, 224), (1 + 22 * 16, 8), (22, 16)),
        ((322, 322), (23 * 23, 768), (23, 23)),
        ((240, 320), (14 * 14, 8), (14, 14)),
        ((480, 640), (30, 40, 512), (15, 20)),
        ((16, 16), (1, 1, 8), (1, 1)),
    ],
)
def test_packed_grid_fits_24_kilobytes(size, shape, grid):
    image = np.array(Image.fromarray(render_view(0)).resize(size[::-1]))
    local = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    points = prepare_for_matching(image, {"local": local}, INFO)["local"]
    assert tuple(points[0, 1::-1]) == grid and 0 < len(pack_local_features(points)) <= 24_000


def test_packed_format_is_stable():
    points = np.c_[np.zeros((3, 4)), np.eye(3, 100)]
    packed = np.frombuffer(pack_local_features(prepend_image_size(points, 4, 3)), np.int8)
    assert list(packed[4 + FEATURE_DIM :][4:10]) == [-31, 14, 57, -43, 40, 38]
