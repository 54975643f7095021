"""1:N identification metrics, closed-set and open-set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.metrics.verification import compute_tar_from_scores
from keras_vlad.numerics.knn import find_nearest_neighbors

_RANKS = (1, 5, 10)
_FPIR_VALUES = (1e-2, 1e-1)  # The fractions of non-mated probes that may pass the threshold.


@dataclass(frozen=True)
class IdentificationRates:
    """Fractions of the mated (enrolled) probes, in [0, 1], averaged over the galleries.

    Args:
        rank_accuracy: For each N, the fraction whose person is in the top N.
        tpir_at_fpir: For each false positive identification rate among non-mated probes, the fraction whose
            person ranks first and passes the threshold. Empty if all probes are mated.
    """

    rank_accuracy: dict[int, float]
    tpir_at_fpir: dict[float, float]


def evaluate_identification(
    descriptors: np.ndarray, labels: np.ndarray, galleries: Sequence[np.ndarray], probes: np.ndarray
) -> IdentificationRates:
    """Searches each gallery separately for each probe, as in the IJB-B and IJB-C protocols.

    Args:
        descriptors: `(sets, dim)` unit vectors.
        labels: `(sets,)` person IDs.
        galleries: The descriptor indices of each gallery.
        probes: The descriptor indices of the probes.
    """
    closed_set, open_set = [], []
    for gallery in galleries:
        is_mated = np.isin(labels[probes], labels[gallery])
        if not is_mated.any():
            continue
        scores, neighbors = find_nearest_neighbors(descriptors[probes], descriptors[gallery], max(_RANKS))
        is_correct = ((labels[gallery[neighbors]] == labels[probes, None]) & np.isfinite(scores))[is_mated]
        closed_set.append({n: is_correct[:, :n].any(axis=1).mean() for n in _RANKS})
        if not is_mated.all():
            mated_scores = np.where(is_correct[:, 0], scores[is_mated, 0], -np.inf)
            open_set.append(compute_tar_from_scores(mated_scores, scores[~is_mated, 0], _FPIR_VALUES))
    if not closed_set:
        raise InputError("Identification needs a probe whose person is in a gallery. Received: none.")
    return IdentificationRates(_average_rates(closed_set), _average_rates(open_set) if open_set else {})


def _average_rates[K](gallery_rates: list[dict[K, float]]) -> dict[K, float]:
    return {key: float(np.mean([rates[key] for rates in gallery_rates])) for key in gallery_rates[0]}
