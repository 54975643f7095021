"""The impostor threshold, on random descriptors."""

import numpy as np
import pytest

from keras_vlad.faces.impostor_threshold import IMPOSTOR_SAMPLE_SIZE, estimate_impostor_threshold
from keras_vlad.numerics.normalization import l2_normalize


@pytest.mark.parametrize(("dim", "mean", "entry_count"), [(64, 0, 100), (128, 0, 5000), (256, 0.8, 300)])
def test_false_accept_rate_is_below_one_percent(dim, mean, entry_count):
    vectors = np.random.default_rng(0).normal(mean, 1, (entry_count + 2000, dim)).astype(np.float32)
    gallery, impostors = np.split(l2_normalize(vectors), [entry_count])
    sample = gallery[:IMPOSTOR_SAMPLE_SIZE]
    names = [str(index) for index in range(len(sample))]
    threshold = estimate_impostor_threshold(0.3, sample, names, entry_count)
    top_scores = (impostors @ gallery.T).max(axis=1)
    assert np.mean(top_scores > threshold) < 0.01 < np.mean(top_scores > threshold - 0.1)


@pytest.mark.parametrize("people", [[None] * 40, list("ab") * 20])
def test_too_few_labeled_people_keep_the_minimum_threshold(people):
    descriptors = l2_normalize(np.random.default_rng(0).normal(1, 1, (40, 16)))
    assert estimate_impostor_threshold(0.4, descriptors, people, 40) == 0.4
