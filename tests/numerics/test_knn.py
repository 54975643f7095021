import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vlad.core.errors import InputError
from keras_vlad.numerics import knn
from keras_vlad.numerics.knn import find_nearest_neighbors


@given(st.integers(0, 20), st.integers(0, 60), st.integers(1, 70), st.integers(0, 99))
def test_blockwise_search_equals_full_sort(count, size, top, seed):
    rng = np.random.default_rng(seed)
    queries, database = (rng.normal(size=(n, 5)).astype(np.float32) for n in (count, size))
    database[rng.random(size) < 0.2] = np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn, "_QUERY_BLOCK_SIZE", 3)
        patch.setattr(knn, "_MAX_BLOCK_SCORES", 21)
        scores, indices = find_nearest_neighbors(queries, database, top)
    all_scores = np.nan_to_num(queries @ database.T, nan=-np.inf)
    np.testing.assert_allclose(scores, -np.sort(-all_scores)[:, :top], atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(all_scores, indices, 1), scores, atol=1e-5)
    assert all(len(set(neighbors)) == len(neighbors) for neighbors in indices)


def test_memory_is_below_full_score_matrix():
    vectors = np.random.default_rng(0).normal(size=(60_000, 4)).astype(np.float16)
    tracemalloc.start()
    find_nearest_neighbors(vectors[:1500], vectors, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 60_000 * 4 / 3


def test_dimension_mismatch_raises():
    with pytest.raises(InputError, match=r"\(1, 3\) and \(2, 4\)"):
        find_nearest_neighbors(np.ones((1, 3)), np.ones((2, 4)), 1)
