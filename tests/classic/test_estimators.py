"""The classic estimators, against NumPy, scikit-learn and scikit-image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import fisher_vector
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import pairwise_distances_argmin
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from keras_vlad.classic import VLAD, BagOfWords, FisherVector
from keras_vlad.core.errors import InputError
from tests.references import l2_normalize

ESTIMATOR_CLASSES = (VLAD, BagOfWords, FisherVector)


def make_features(image_count=30, feature_dim=6, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(count, feature_dim)) for count in rng.integers(5, 60, image_count)]


def compute_reference_vlad(image_features, centers, origins, normalization):
    sums = np.zeros(centers.shape)
    for x in image_features:
        cluster = np.linalg.norm(centers - x, axis=1).argmin()
        sums[cluster] += x - origins[cluster]
    scaled = {"l2": sums, "intra": l2_normalize(sums), "power": np.sign(sums) * np.abs(sums) ** 0.3}
    return l2_normalize(scaled[normalization].ravel())


@given(st.sampled_from(["l2", "intra", "power"]), st.integers(1, 9), st.integers(2, 9), st.integers(0, 99))
def test_vlad_matches_reference(normalization, clusters, feature_dim, seed):
    features = make_features(feature_dim=feature_dim, seed=seed)
    vlad = VLAD(clusters, normalization=normalization, power=0.3).fit(
        make_features(feature_dim=feature_dim, seed=100)
    )
    expected = [
        compute_reference_vlad(image_features, vlad.centres_, vlad.centres_, normalization)
        for image_features in features
    ]
    np.testing.assert_allclose(vlad.transform(features), expected, atol=2e-4)


def test_adapt_centres_moves_origins_and_keeps_assignment():
    vlad = VLAD(4).fit(make_features())
    centers, shifted = (
        vlad.centres_.copy(),
        [image_features + 0.5 for image_features in make_features(seed=1)],
    )
    all_features = np.concatenate(shifted)
    labels = pairwise_distances_argmin(all_features, centers)
    means = np.array([all_features[labels == cluster].mean(axis=0) for cluster in range(4)])
    expected = [compute_reference_vlad(image_features, centers, means, "intra") for image_features in shifted]
    np.testing.assert_allclose(vlad.adapt_centres([*shifted, None]).transform(shifted), expected, atol=1e-5)


def test_bag_of_words_matches_sklearn_tfidf():
    features = make_features()
    words = BagOfWords(20).fit(features)
    counts = [np.bincount(pairwise_distances_argmin(x, words.centres_), minlength=20) for x in features]
    expected = TfidfTransformer().fit_transform(counts).toarray()
    np.testing.assert_allclose(words.transform(features), expected, atol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.01, 0), (30, 1000)])
def test_fisher_vector_matches_skimage(scale, offset):
    features = [scale * image_features + offset for image_features in make_features()]
    fisher = FisherVector(5).fit(features)
    mixture = GaussianMixture(5, covariance_type="diag")
    mixture.weights_, mixture.means_ = fisher.priors_.astype(float), fisher.centres_.astype(float)
    mixture.covariances_ = fisher.variances_.astype(float)
    mixture.precisions_cholesky_ = mixture.covariances_**-0.5
    # scikit-image also returns the gradients of the priors, and negates those of the standard deviations.
    gradients = np.array(
        [fisher_vector(image_features, mixture)[5:] for image_features in features]
    ) * np.repeat([1, -1], 30)
    expected = l2_normalize(np.sign(gradients) * np.sqrt(np.abs(gradients)))
    np.testing.assert_allclose(fisher.transform(features), expected, atol=2e-3)


def test_whitening_matches_sklearn_pca():
    features = make_features()
    expected = l2_normalize(PCA(8, whiten=True).fit_transform(VLAD(4).fit_transform(features)))
    actual = VLAD(4, dim=8).fit_transform(features)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-4)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("dim", [None, 3])
def test_empty_features_give_zero_descriptor(estimator_class, dim):
    features = [None, np.empty((0, 6)), *make_features()]
    norms = np.linalg.norm(estimator_class(6, dim=dim).fit_transform(features), axis=1)
    np.testing.assert_allclose(norms, [0, 0] + [1] * 30, atol=1e-5)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_estimator_works_in_pipeline_and_is_deterministic(estimator_class):
    features = make_features()
    pipeline = make_pipeline(estimator_class(12), KNeighborsClassifier(1)).fit(features, np.arange(30) % 3)
    assert pipeline.score([image_features[::-1] for image_features in features], np.arange(30) % 3) == 1
    np.testing.assert_array_equal(clone(pipeline[0]).fit(features).centres_, pipeline[0].centres_)


def test_codebook_sample_is_bounded_and_balanced(monkeypatch):
    monkeypatch.setattr("keras_vlad.classic.vlad.fit_kmeans", lambda samples, clusters, seed: samples)
    features = [np.full((1000, 2), image_index) for image_index in range(50)]
    samples = VLAD(max_samples=200).fit(features).centres_
    assert np.bincount(samples[:, 0].astype(int)).tolist() == [4] * 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda vlad: VLAD().transform([]), "call `fit"),
        (lambda vlad: vlad.transform([np.ones((3, 7))]), r"\(n, 6\).*\(3, 7\)"),
        (lambda vlad: vlad.transform(np.ones((3, 6))), "one .* array per image"),
        (lambda vlad: vlad.transform([np.full((3, 6), np.nan)]), "NaN"),
        (lambda vlad: vlad.fit([np.ones((9, 6)), np.ones((9, 7))]), "same dimension"),
        (lambda vlad: vlad.fit([None]), "no local features"),
        (lambda vlad: vlad.whiten(make_features(5), 5), "support 1 to 4"),
        (lambda vlad: VLAD(2, normalization="intro").fit(make_features()), "Did you mean 'intra'"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call(VLAD(4).fit(make_features()))
