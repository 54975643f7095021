"""1:1 verification metrics: true accept rate (TAR) at a false accept rate (FAR), and k-fold accuracy."""

from collections.abc import Iterable

import numpy as np

from keras_vlad.core.errors import InputError

_BLOCK_SIZE = 128


def compute_tar_at_far(
    descriptors: np.ndarray, pairs: np.ndarray, is_genuine: np.ndarray, at: Iterable[float]
) -> dict[float, float]:
    """Returns the true accept rate, in [0, 1], at each false accept rate in `at`.

    Args:
        descriptors: `(sets, dim)` unit vectors.
        pairs: `(m, 2)` indices into `descriptors`.
        is_genuine: `(m,)` bool: whether each pair shows one person.
        at: False accept rates, in [0, 1]. Each threshold is the lowest that does not exceed its rate.
    """
    scores, is_genuine = compute_pair_scores(descriptors, pairs), np.asarray(is_genuine, bool)
    return compute_tar_from_scores(scores[is_genuine], scores[~is_genuine], at)


def compute_pair_scores(descriptors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Returns the dot product of each of the `(m, 2)` index `pairs`, or `-inf` for a NaN descriptor."""
    # Benchmarks pair each set with thousands of others, so multiplying a block of sets by all their
    # partners is faster than gathering two descriptors for every pair.
    block_count = -(-len(descriptors) // _BLOCK_SIZE)
    blocks = (pairs[:, 0] // _BLOCK_SIZE).astype(np.min_scalar_type(block_count))
    order = np.argsort(blocks, kind="stable")
    scores = np.empty(len(pairs), np.float32)
    for block, pair_indices in enumerate(np.split(order, np.cumsum(np.bincount(blocks))[:-1])):
        left, right = pairs[pair_indices].T
        is_partner = np.zeros(len(descriptors), bool)
        is_partner[right] = True
        products = descriptors[block * _BLOCK_SIZE :][:_BLOCK_SIZE] @ descriptors[is_partner].T
        scores[pair_indices] = products[left % _BLOCK_SIZE, np.cumsum(is_partner)[right] - 1]
    scores[np.isnan(scores)] = -np.inf
    return scores


def compute_tar_from_scores(
    genuine: np.ndarray, impostor: np.ndarray, at: Iterable[float]
) -> dict[float, float]:
    """Returns, for each FAR in `at`, the fraction of `genuine` scores above its threshold on `impostor`."""
    if not len(genuine) or not len(impostor):
        counts = f"{len(genuine)} and {len(impostor)}"
        raise InputError(f"Verification needs both genuine and impostor pairs. Received: {counts}.")
    descending, rates = np.sort(impostor)[::-1], {}
    for far in at:
        rank = int(far * len(impostor) + 1e-9)
        rates[far] = float(np.mean(genuine > descending[rank])) if rank < len(impostor) else 1.0
    return rates


def compute_fold_accuracies(scores: np.ndarray, is_genuine: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Returns each fold's accuracy at the threshold that is best on the other folds, as in LFW's protocol."""
    accuracies = []
    for fold in np.unique(folds):
        is_test = folds == fold
        values, inverse = np.unique(scores[~is_test], return_inverse=True)
        # Rejecting all scores up to a value gains their impostor pairs and loses their genuine pairs.
        gains = np.cumsum(np.bincount(inverse, np.where(is_genuine[~is_test], -1, 1)))
        thresholds = np.r_[-np.inf, (values[:-1] + values[1:]) / 2, np.inf]
        threshold = thresholds[np.argmax(np.r_[0, gains])]
        accuracies.append(np.mean((scores[is_test] > threshold) == is_genuine[is_test]))
    return np.array(accuracies)
