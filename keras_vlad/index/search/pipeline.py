"""The search pipeline: retrieve by descriptor, verify with local features, and apply the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from keras_vlad.core.progress import create_progress_bar
from keras_vlad.index.search.knn import CandidateFilter, search_knn
from keras_vlad.index.storage.metadata import Measure
from keras_vlad.index.storage.store import Store
from keras_vlad.index.verification.config import DEFAULT_CONFIG, VerificationConfig
from keras_vlad.index.verification.scoring import score_candidates
from keras_vlad.numerics.knn import take_top

_FACE_THRESHOLDS: WeakKeyDictionary[Store, float] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class RankedCandidates:
    """The candidates of a batch of queries, as `(queries, top)` arrays sorted by descending confidence.

    Args:
        entry_ids: Padded with -1.
        scores: Cosine similarities of the descriptors.
        confidences: Comparable across queries. Higher is better.
        is_accepted: Whether each candidate passes the threshold, or `None` if no threshold applies.
        is_verified: `(queries,)`: whether local features were compared.
        has_verdict: `(queries,)`: whether `is_accepted` is valid for the query.
    """

    entry_ids: np.ndarray
    scores: np.ndarray
    confidences: np.ndarray
    is_accepted: np.ndarray | None
    is_verified: np.ndarray
    has_verdict: np.ndarray


def search_entries(
    store: Store,
    queries: np.ndarray,
    local: Sequence[bytes],
    top: int,
    *,
    stop: int | None = None,
    candidate_filter: CandidateFilter | None = None,
    exact: bool = False,
    config: VerificationConfig = DEFAULT_CONFIG,
) -> RankedCandidates:
    """Runs `search_knn` and then `rerank_candidates`, which document the arguments."""
    depth = max(top, config.shortlist_size) if top > 0 and get_unverified_measure(store) == "margin" else top
    scores, ids = search_knn(store, queries, depth, stop=stop, candidate_filter=candidate_filter, exact=exact)
    return rerank_candidates(store, scores, ids, local, top, config)


def rerank_candidates(
    store: Store,
    scores: np.ndarray,
    entry_ids: np.ndarray,
    local: Sequence[bytes],
    top: int,
    config: VerificationConfig = DEFAULT_CONFIG,
) -> RankedCandidates:
    """Verifies the results of `search_knn`, applies the threshold, and keeps the `top` most confident.

    `local` holds each query's packed local features. A query with empty bytes is not verified.
    """
    info, unverified = store.metadata.model_info, scores.astype(float)
    if get_unverified_measure(store) == "margin":
        start, stop = config.background_ranks
        background = np.nan_to_num(unverified[:, start:stop], neginf=0)  # Missing ranks count as 0.
        unverified -= background.sum(axis=1, keepdims=True) / (stop - start)
    confidences, is_verified = unverified.copy(), np.zeros(len(scores), bool)
    if info and any(local) and not store.metadata.verification_harms:
        with create_progress_bar("Verifying", len(scores), "query") as progress:
            for row, (features, is_valid) in enumerate(zip(local, entry_ids >= 0, strict=True)):
                candidates = store.local_features.take(entry_ids[row, is_valid][: config.shortlist_size])
                is_verified[row] = bool(features) and all(candidates)
                if is_verified[row] and candidates:
                    _, confidences[row, is_valid] = score_candidates(
                        features, candidates, scores[row, is_valid], info.descriptor_weight, config
                    )
                progress.update()

    has_verdict = np.ones(len(scores), bool)
    if calibration := store.metadata.calibration:
        is_accepted = calibration.accepts(scores, unverified, confidences, is_verified)
    elif info and info.threshold is not None:
        is_accepted = scores > _get_face_threshold(store, info.threshold)
    else:
        is_accepted, has_verdict = confidences > config.threshold, is_verified
    ids, scores, confidences, mask = take_top(confidences, top, entry_ids, scores, confidences, is_accepted)
    top_is_accepted = mask if has_verdict.any() else None
    return RankedCandidates(ids, scores, confidences, top_is_accepted, is_verified, has_verdict)


def get_unverified_measure(store: Store) -> Measure:
    """Returns the type of confidence without verification. Face cosines already compare across queries."""
    info = store.metadata.model_info
    return "margin" if info and info.takes == "image" else "cosine"


def _get_face_threshold(store: Store, minimum: float) -> float:
    """Returns the model's threshold `minimum`, raised if the store has many or similar identities."""
    from keras_vlad.faces.impostor_threshold import IMPOSTOR_SAMPLE_SIZE, estimate_impostor_threshold

    if store not in _FACE_THRESHOLDS:
        sample_ids = store.get_entry_ids()[:: len(store) // IMPOSTOR_SAMPLE_SIZE + 1]
        descriptors = store.descriptors.take(sample_ids).astype(np.float32)
        people = [record.get("person") for record in store.iter_records(sample_ids)]
        _FACE_THRESHOLDS[store] = estimate_impostor_threshold(minimum, descriptors, people, len(store))
    return _FACE_THRESHOLDS[store]
