import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from keras_vlad.numerics.whitening import fit_shrinkage_whitening, fit_whitening


@given(count=st.integers(8, 40), input_dim=st.integers(6, 40), dim=st.integers(2, 4), seed=st.integers(0, 99))
def test_whitening_matches_scikit_learn(count, input_dim, dim, seed):
    vectors, held_out = np.random.default_rng(seed).normal(1, 1, (2, count, input_dim)) * 0.7 ** np.arange(
        input_dim
    )
    actual = fit_whitening(vectors, dim).apply(held_out)
    expected = normalize(PCA(dim, whiten=True, svd_solver="full").fit(vectors).transform(held_out))
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=2e-3)


@given(count=st.integers(8, 40), input_dim=st.integers(6, 40), paired=st.booleans(), seed=st.integers(0, 99))
def test_shrinkage_whitening_matches_reference_formula(count, input_dim, paired, seed):
    generator = np.random.default_rng(seed)
    vectors, held_out = generator.normal(1, 1, (2, count, input_dim)) * 0.7 ** np.arange(input_dim)
    pairs = np.array([generator.permutation(count)[:2] for _ in range(count)])
    pca = PCA(4, svd_solver="full").fit(vectors)
    noise, projected = (
        np.diag(pca.explained_variance_ / pca.explained_variance_.mean()),
        pca.transform(vectors),
    )
    if paired:
        pair_covariance = sum(
            np.outer(projected[i] - projected[j], projected[i] - projected[j])
            / np.sqrt(np.sum(pairs == i) * np.sum(pairs == j))
            for i, j in pairs
        )
        pair_weight = 0.85 * len(set(pairs.ravel())) / count
        noise = (1 - pair_weight) * noise + pair_weight * 4 * pair_covariance / np.trace(pair_covariance)
    expected = normalize(pca.transform(held_out) @ np.linalg.cholesky(np.linalg.inv(noise + 2 * np.eye(4))))
    actual = fit_shrinkage_whitening(vectors, 4, pairs if paired else None).apply(held_out)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=2e-3)


def test_whitening_memory_is_proportional_to_input():
    vectors = np.random.default_rng(0).random((40, 32768), np.float32)
    tracemalloc.start()
    fit_whitening(vectors, 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * vectors.nbytes


def test_whitening_rejects_dim_above_rank():
    vectors = np.random.default_rng(0).random((10, 50))
    with pytest.raises(ValueError, match="support 1 to 9"):
        fit_whitening(vectors, 10)
    with pytest.raises(ValueError, match="vary in only 9"):
        fit_whitening(np.tile(vectors, (3, 1)), 12)
