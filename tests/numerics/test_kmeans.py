import subprocess
import sys

import numpy as np
import pytest
from sklearn.cluster import KMeans

from keras_vlad.numerics.kmeans import _initialize_centroids, fit_kmeans


def test_kmeans_is_independent_of_seed_and_sample_order():
    samples = np.random.default_rng(0).normal(size=(2000, 8))
    shuffled = np.random.default_rng(1).permutation(samples)
    np.testing.assert_allclose(fit_kmeans(samples, 20), fit_kmeans(shuffled, 20, seed=1), atol=1e-4)


def test_kmeans_handles_identical_samples():
    np.testing.assert_allclose(fit_kmeans(np.ones((6, 3)), 5), 1, atol=0.01)


def test_kmeans_equals_scikit_learn_from_the_same_initial_centroids():
    samples = np.random.default_rng(0).normal(size=(3000, 8)).astype(np.float32)
    reference = KMeans(12, init=_initialize_centroids(samples, 12), max_iter=30, tol=0).fit(samples)
    np.testing.assert_allclose(fit_kmeans(samples, 12), reference.cluster_centers_, atol=1e-4)


def test_zoo_and_kmeans_do_not_import_faiss():
    program = (
        "import sys, numpy, keras_vlad.zoo, keras_vlad.workflows.train;"
        "from keras_vlad.numerics.kmeans import fit_kmeans;"
        "fit_kmeans(numpy.eye(8), 2); print('faiss' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_centroids_converge_to_cluster_means():
    samples = np.random.default_rng(0).normal(size=(300, 4))
    centroids = fit_kmeans(samples, 5)
    labels = np.linalg.norm(samples[:, None] - centroids, axis=-1).argmin(axis=1)
    np.testing.assert_allclose(centroids, [samples[labels == k].mean(axis=0) for k in range(5)], atol=1e-5)
    with pytest.raises(ValueError, match="fewer clusters"):
        fit_kmeans(samples[:3], 5)
