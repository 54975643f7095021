import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from keras_vlad.losses import (
    ContrastiveLoss,
    CosineMarginLoss,
    MultiSimilarityLoss,
    OneVersusAllLoss,
    RankingLoss,
)
from tests.references import l2_normalize

given_batches = given(labels=st.lists(st.integers(0, 3), min_size=6, max_size=6), seed=st.integers(0, 999))


def make_descriptors(seed):
    return l2_normalize(np.random.default_rng(seed).normal(size=(6, 3))).astype("float32")


def get_positives_and_negatives(labels, i):
    others = [j for j in range(len(labels)) if j != i]
    return [j for j in others if labels[j] == labels[i]], [j for j in others if labels[j] != labels[i]]


@given_batches
def test_ranking_loss_matches_reference(labels, seed):
    x, expected = make_descriptors(seed), []
    for i in range(6):
        positives, negatives = get_positives_and_negatives(labels, i)
        squared = np.square(x - x[i]).sum(axis=1)
        best = min(squared[positives], default=-np.inf)
        expected.append(sum(max(0, best + 0.3 - squared[j]) for j in negatives))
    for y in (np.array(labels), np.array(labels)[:, None], np.eye(4)[labels]):
        np.testing.assert_allclose(RankingLoss(0.3, reduction=None)(y, x), expected, atol=1e-5)


@given_batches
def test_multi_similarity_loss_matches_reference(labels, seed):
    x, expected = make_descriptors(seed), []
    for i in range(6):
        positive, negative = (
            (x @ x[i]).astype(float)[indices] for indices in get_positives_and_negatives(labels, i)
        )
        mined_positives = positive[positive - 0.1 < negative.max(initial=-np.inf)]
        mined_negatives = negative[negative + 0.1 > positive.min(initial=np.inf)]
        expected.append(
            np.log1p(np.exp(-mined_positives).sum()) + np.log1p(np.exp(50 * mined_negatives).sum()) / 50
        )
    np.testing.assert_allclose(MultiSimilarityLoss(reduction=None)(np.array(labels), x), expected, atol=1e-5)


@given_batches
def test_contrastive_loss_matches_reference(labels, seed):
    x, expected = make_descriptors(seed), []
    for i in range(6):
        positive, negative = ((x @ x[i] / 0.2)[indices] for indices in get_positives_and_negatives(labels, i))
        expected.append(np.mean([logsumexp([logit, *negative]) - logit for logit in positive] or 0))
    np.testing.assert_allclose(ContrastiveLoss(0.2, reduction=None)(np.array(labels), x), expected, atol=1e-4)


@given_batches
def test_classification_losses_match_reference(labels, seed):
    cosines = np.random.default_rng(seed).uniform(-1, 1, (6, 5))
    margin, logistic = [], []
    for label, row in zip(labels, cosines, strict=True):
        logits = 30 * (row - 0.35 * (np.arange(5) == label))
        margin.append(logsumexp(logits) - logits[label])
        hardest = np.sort(np.delete(row, label))[-2:]
        logistic.append(np.logaddexp(0, -row[label]) + np.logaddexp(0, hardest).sum())
    y = np.array(labels)
    np.testing.assert_allclose(
        CosineMarginLoss(scale=30, margin=0.35, reduction=None)(y, cosines), margin, atol=1e-4
    )
    one_versus_all = OneVersusAllLoss(hardest=2, scale=1, threshold=0, reduction=None)
    np.testing.assert_allclose(one_versus_all(y, cosines), logistic, atol=1e-5)


def test_ranking_objective_is_normalized_by_active_triplets():
    x = np.array([[1, 0], [0.8, 0.6], [0, 1], [0.8, -0.6], [1, 0], [-1, 0]], "float32")
    relations = np.zeros((6, 6), "float32")
    relations[0] = [0, 1, 1, -1, -1, -1]  # The nearest positive is 0.4 away; negatives are at 0.4, 0 and 4.
    value, logs = RankingLoss(0.1).compute_objective(keras.ops.array(relations), keras.ops.array(x))
    assert float(value) == pytest.approx((0.1 + 0.5) / 2)
    expected = {"loss": 0.6, "active_triplets": 2 / 3, "positive_distance": 0.4, "negative_distance": 4.4 / 3}
    assert {name: float(value) for name, value in logs.items()} == pytest.approx(expected)


@pytest.mark.parametrize("loss", [RankingLoss(), ContrastiveLoss(), MultiSimilarityLoss()])
def test_degenerate_batches_have_finite_gradients(loss):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.UnitNormalization()])
    model.compile("sgd", loss)
    for labels in ([0, 0, 1, 1], [0, 1, 2, 3], [0, 0, 0, 0]):
        assert np.isfinite(model.train_on_batch(np.ones((4, 3)), np.array(labels)))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
