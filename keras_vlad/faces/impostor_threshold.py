"""Estimates the match threshold of a face index from its impostor score distribution."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

IMPOSTOR_SAMPLE_SIZE = 500  # This many evenly spaced entries are enough to estimate the distribution.

_FALSE_ACCEPT_RATE = 0.005
_MIN_PERSON_COUNT = 10
_MAX_THRESHOLD = 0.99


def estimate_impostor_threshold(
    min_threshold: float, descriptors: np.ndarray, people: Sequence[str | None], entry_count: int
) -> float:
    """Returns `min_threshold`, raised if the embedder's impostor scores are high or the index is large.

    Impostor scores are approximately normal, and each entry is one more trial for a false accept.

    Args:
        min_threshold: The model's own threshold.
        descriptors: An `(n, dim)` sample of the index's entries.
        people: The person of each descriptor, or `None` if unknown.
        entry_count: The size of the whole index.
    """
    labeled_indices = [index for index, person in enumerate(people) if person]
    names, labels = np.unique([str(people[index]) for index in labeled_indices], return_inverse=True)
    if len(names) < _MIN_PERSON_COUNT:
        return min_threshold
    sample = descriptors[labeled_indices].astype(np.float32)
    scores = (sample @ sample.T)[labels[:, None] < labels]
    # Quantiles are robust to a person who is enrolled under two names.
    median, upper = np.quantile(scores, [0.5, NormalDist().cdf(1.5)])
    z_score = NormalDist().inv_cdf(1 - _FALSE_ACCEPT_RATE / entry_count)
    return float(np.clip(median + z_score * (upper - median) / 1.5, min_threshold, _MAX_THRESHOLD))
