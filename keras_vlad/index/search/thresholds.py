"""Estimation of a match threshold from impostor scores. An impostor is a query with no correct entry."""

import math

import numpy as np

from keras_vlad.core.errors import InputError


def compute_min_impostor_count(false_accept_rate: float) -> int:
    """Returns the minimum number of impostor scores that determine a threshold for this rate."""
    if not 0 < false_accept_rate < 1:
        raise InputError(f"`false_accept_rate` must be between 0 and 1. Received: {false_accept_rate=}")
    return max(1, math.ceil(1 / false_accept_rate - 1e-9) - 1)


def estimate_threshold(scores: np.ndarray, false_accept_rate: float, subjects: int | None = None) -> float:
    """Returns the score that a new impostor's top-1 score exceeds with probability `false_accept_rate`.

    A new score is equally likely to fall in any of the n + 1 intervals between n known `scores`, so it
    exceeds the k-th highest with probability k / (n + 1): the Weibull quantile. `subjects` is the number of
    distinct places or people. Scores of one subject are correlated, so with few subjects the threshold is
    raised to the Student's t prediction bound.
    """
    from scipy.special import stdtrit

    count, min_count = len(scores), compute_min_impostor_count(false_accept_rate)
    if count < min_count:
        raise InputError(
            f"false_accept_rate={false_accept_rate:g} needs {min_count} images that can be compared with "
            f"other places or people. Received: {count}. Pass more images, or a higher rate."
        )
    threshold = float(np.quantile(scores, 1 - false_accept_rate, method="weibull"))
    if subjects is None or subjects >= min(count, 3 * min_count):
        return threshold
    sample_size = max(subjects / 2, 2)  # Two subjects that are each other's top-1 yield one score.
    scale = scores.std() * math.sqrt((sample_size + 1) / (sample_size - 1))
    return max(threshold, float(scores.mean() + scale * stdtrit(sample_size - 1, 1 - false_accept_rate)))
