"""Confidence scores of retrieved candidates, from their local feature matches with the query."""

from collections.abc import Sequence

import numpy as np

from keras_vlad.core.threads import limit_blas_threads
from keras_vlad.index.verification.config import VerificationConfig
from keras_vlad.index.verification.feature_matching import LocalFeatures, match_features


@limit_blas_threads()
def score_candidates(
    query: bytes, candidates: Sequence[bytes], cosines: np.ndarray, weight: float, config: VerificationConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each candidate's total support, and its confidence in [0, 1].

    `query` and `candidates` are packed local features. `cosines` are the descriptor similarities; those
    beyond `len(candidates)` get zero support. `weight` is the model's `ModelInfo.descriptor_weight`.
    """
    features, count = LocalFeatures.unpack(query), len(candidates)
    unpacked = [LocalFeatures.unpack(candidate) for candidate in candidates]
    similarity, support = np.zeros((2, len(cosines), len(features)), np.float32)
    _, similarity[:count], support[:count] = match_features(features, unpacked, config)
    support *= _compute_support_scale(features, config)
    totals = support.sum(axis=1)
    background = _estimate_background_support(totals[:count], config) + config.support_smoothing

    # Each match is removed and the rest are rescored below it, so it suppresses no other image of its place.
    logits, remaining, upper_bound = np.zeros(len(cosines)), np.arange(len(cosines)), np.inf
    while len(remaining) and upper_bound > 0:
        gaps = similarity[remaining] - similarity[remaining].max(axis=0)
        weighted_support = (support[remaining] * np.exp(gaps / config.competition_temperature)).sum(axis=1)
        bonus = config.margin_weight * _compute_top1_margin(cosines[remaining], config)
        penalties = weight * (cosines[remaining].max() - cosines[remaining])
        scores = np.log((weighted_support + config.support_smoothing) / background) + bonus - penalties
        logits[remaining] = scores - max(float(scores.max()) - upper_bound + 1e-4, 0)
        remaining, upper_bound = np.delete(remaining, scores.argmax()), logits[remaining].max()
    return totals, 1 / (1 + np.exp(-config.logit_scale * logits))


def _compute_support_scale(features: LocalFeatures, config: VerificationConfig) -> float:
    """Returns the factor that gives every type of model about the same background support."""
    if features.poses.any():
        return config.keypoint_support_scale
    patch_count = np.clip(features.grid_size.real * features.grid_size.imag, 1, config.reference_patch_count)
    return float(np.sqrt(config.reference_patch_count / patch_count))


def _estimate_background_support(totals: np.ndarray, config: VerificationConfig) -> float:
    """Estimates the query's support with incorrect candidates, which often share a road or a ceiling."""
    padding = [config.default_background_support] * (config.min_background_count - len(totals))
    padded = np.sort(np.r_[totals, padding])
    return min(padded[int(0.8 * len(padded))], config.max_background_support)


def _compute_top1_margin(cosines: np.ndarray, config: VerificationConfig) -> float:
    """Returns the top-1 similarity minus the mean of the background ranks, clipped and centered."""
    start, stop = config.background_ranks
    if len(cosines) < stop:
        return 0.0
    ranked = np.sort(cosines)[::-1]
    return min(ranked[0] - ranked[start:stop].mean(), config.max_margin) - config.typical_margin
