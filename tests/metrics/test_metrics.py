"""Each metric against a plain reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

from keras_vlad.core.errors import InputError
from keras_vlad.metrics.average_precision import compute_average_precisions
from keras_vlad.metrics.ground_truth import GroundTruth
from keras_vlad.metrics.identification import evaluate_identification
from keras_vlad.metrics.recall import compute_recall_at_n
from keras_vlad.metrics.verification import (
    compute_fold_accuracies,
    compute_pair_scores,
    compute_tar_at_far,
    compute_tar_from_scores,
)

SEEDS = st.integers(0, 999)


def normalize_rows(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def make_labeled_vectors(seed, count=300, class_count=40):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=count)
    centers = rng.normal(size=(class_count, 8))
    return normalize_rows(centers[labels] + 0.6 * rng.normal(size=(count, 8))), labels


@given(SEEDS, st.booleans(), st.sampled_from(["plain", "panoramas", "dates"]))
def test_recall_matches_reference(seed, is_unsplit, protocol):
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0, 200, (90, 3)) * [1, 1, 0]
    descriptors = normalize_rows(positions - 100 + rng.normal(0, 40, (90, 3)))
    database, queries = (np.arange(90),) * 2 if is_unsplit else (np.arange(60), np.arange(60, 90))
    panoramas = np.arange(90) // 12 if protocol == "panoramas" else None
    dates = rng.integers(3, size=90) if protocol == "dates" else None
    truth = GroundTruth(
        positions=positions, database=database, queries=queries, panoramas=panoramas, dates=dates
    )

    is_correct, has_positive = [], []
    for query in queries:
        ranking = sorted(set(database) - {query}, key=lambda index: -descriptors[index] @ descriptors[query])
        ranking = [index for index in ranking if dates is None or dates[index] != dates[query]]
        is_positive = {index: np.linalg.norm(positions[index] - positions[query]) <= 25 for index in ranking}
        if panoramas is not None:
            best_views = {}
            for index in ranking:
                best_views.setdefault(panoramas[index], index)
            ranking = best_views.values()
        is_correct.append([is_positive[index] for index in ranking])
        has_positive.append(any(is_positive.values()))
    expected = {n: np.mean([any(hits[:n]) for hits in is_correct]) for n in (1, 3, 5)}
    assert compute_recall_at_n(descriptors, truth, (1, 3, 5)) == pytest.approx(expected)
    assert truth.has_positive().tolist() == has_positive


def test_radius_is_inclusive_and_zero_or_nan_descriptors_match_nothing():
    positions = np.array([[0, 0, 0], [25, 0, 0], [25.01, 0, 0], [0, 0, 0], [0, 0, 0]])
    truth = GroundTruth(positions=positions, database=np.arange(1), queries=np.arange(1, 5))
    descriptors = np.array([[1], [1], [1], [0], [np.nan]])
    assert compute_recall_at_n(descriptors, truth, (1, 10)) == {1: 0.25, 10: 0.25}


@given(SEEDS)
def test_average_precision_matches_oxford_protocol(seed):
    vectors, labels = make_labeled_vectors(seed, 80, 4)
    queries, database = vectors[:5], vectors[5:]
    positives = [np.flatnonzero(labels[5:] == label)[2:] for label in labels[:5]]
    ignored = [np.flatnonzero(labels[5:] == label)[:2] for label in labels[:5]]
    precisions, _ = compute_average_precisions(queries, database, positives, ignored)
    for query in range(5):
        area, hit_count, recall, precision = 0, 0, 0, 1
        ranking = [index for index in np.argsort(-database @ queries[query]) if index not in ignored[query]]
        for rank, index in enumerate(ranking, 1):
            hit_count += index in positives[query]
            next_recall, next_precision = hit_count / len(positives[query]), hit_count / rank
            area += (next_recall - recall) * (precision + next_precision) / 2
            recall, precision = next_recall, next_precision
        assert precisions[query] == pytest.approx(area)


@given(SEEDS)
def test_tar_matches_sklearn_roc_curve(seed):
    vectors, labels = make_labeled_vectors(seed)
    pairs = np.random.default_rng(seed).integers(300, size=(3000, 2))
    is_genuine = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    scores = np.sum(vectors[pairs[:, 0]] * vectors[pairs[:, 1]], axis=1)
    np.testing.assert_allclose(compute_pair_scores(vectors, pairs), scores, atol=1e-6)
    fars, tars, _ = roc_curve(is_genuine, scores, drop_intermediate=False)
    expected = {far: tars[fars <= far].max() for far in (1e-4, 1e-2, 0.1, 1)}
    assert compute_tar_at_far(vectors, pairs, is_genuine, expected) == pytest.approx(expected)


def test_tar_is_zero_for_constant_scores():
    assert compute_tar_from_scores(np.ones(5), np.ones(100), [0.1]) == {0.1: 0}


def test_tar_requires_impostor_scores():
    with pytest.raises(InputError, match="5 and 0"):
        compute_tar_from_scores(np.ones(5), np.ones(0), [0.1])


@given(SEEDS)
def test_fold_threshold_comes_from_other_folds(seed):
    rng = np.random.default_rng(seed)
    is_genuine, folds = rng.random(90) < 0.5, np.arange(90) // 30
    scores = rng.normal(is_genuine, 0.7)

    def compute_accuracy(threshold, mask):
        return np.mean(((scores > threshold) == is_genuine)[mask])

    for fold, accuracy in enumerate(compute_fold_accuracies(scores, is_genuine, folds)):
        train_scores = np.sort(scores[folds != fold])
        thresholds = [-np.inf, *(train_scores[1:] + train_scores[:-1]) / 2, np.inf]
        best_threshold = max(thresholds, key=lambda threshold: compute_accuracy(threshold, folds != fold))
        assert accuracy == compute_accuracy(best_threshold, folds == fold)


@given(SEEDS)
def test_identification_matches_reference(seed):
    vectors, labels = make_labeled_vectors(seed)
    _, first_indices = np.unique(labels, return_index=True)
    galleries, probes = [first_indices[:15], first_indices[15:]], np.setdiff1d(np.arange(300), first_indices)
    rank_5_accuracies, tpirs = [], []
    for gallery in galleries:
        scores = vectors[probes] @ vectors[gallery].T
        ranked_labels = labels[gallery][np.argsort(-scores)]
        is_mated, top_scores = np.isin(labels[probes], labels[gallery]), scores.max(axis=1)
        is_in_top_5 = [labels[probes[i]] in ranked_labels[i, :5] for i in np.flatnonzero(is_mated)]
        rank_5_accuracies.append(np.mean(is_in_top_5))
        threshold = min(score for score in top_scores if np.mean(top_scores[~is_mated] > score) <= 0.1)
        is_identified = (ranked_labels[:, 0] == labels[probes]) & (top_scores > threshold)
        tpirs.append(np.mean(is_identified[is_mated]))
    rates = evaluate_identification(vectors, labels, galleries, probes)
    assert rates.rank_accuracy[5] == pytest.approx(np.mean(rank_5_accuracies))
    assert rates.tpir_at_fpir[0.1] == pytest.approx(np.mean(tpirs))
