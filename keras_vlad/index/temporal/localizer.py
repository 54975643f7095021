"""Online localization of a sequence of frames, using earlier frames as a prior."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, groupby
from pathlib import Path
from typing import Protocol

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.index.extraction.extractor import EntryFeatures
from keras_vlad.index.extraction.inputs import Queries
from keras_vlad.index.search.knn import search_knn
from keras_vlad.index.search.pipeline import RankedCandidates, rerank_candidates
from keras_vlad.index.search.results import SearchResult
from keras_vlad.index.storage.store import Store
from keras_vlad.index.temporal.bayes_filter import FilterState
from keras_vlad.index.temporal.config import SequenceConfig
from keras_vlad.index.temporal.map_neighbors import MapNeighbors
from keras_vlad.media.file_discovery import get_natural_sort_key, list_images
from keras_vlad.numerics.knn import take_top


class _SearchableIndex(Protocol):  # `Index` imports this module.
    @property
    def store(self) -> Store: ...

    @property
    def search(self) -> Callable[..., SearchResult]: ...


class Follower:
    """Localizes the frames of one camera in order. A result never depends on later frames.

    Args:
        index: An `Index` of images with positions, or of the frames of sequences and videos.
        config: The filter's parameters. Defaults to `SequenceConfig()`.

    Example:
        >>> follower = Follower(Index.open("map"))  # doctest: +SKIP
        >>> for frame in camera:  # doctest: +SKIP
        ...     print(follower.search(frame))
    """

    def __init__(self, index: _SearchableIndex, *, config: SequenceConfig | None = None) -> None:
        if _contains_faces(index):
            raise InputError("Sequence search needs an index of places, and this index holds faces.")
        self._index, self._config = index, config or SequenceConfig()
        self._prior = self._posterior = FilterState(self._config)
        self._neighbors: MapNeighbors | None = None
        self._keyframe: np.ndarray | None = None
        self._mean_distance: float | None = None
        self._mean_keyframe, self._keyframe_count = np.zeros(index.store.dim, np.float32), 0

    def search(
        self,
        frame: Queries,
        *,
        top: int = 5,
        exclude_last: int = 0,
        exact: bool = False,
        verify: bool = True,
        every: float | None = None,
    ) -> SearchResult:
        """Localizes the next frame. The arguments are those of `Index.search`."""
        return self._index.search(
            frame, top=top, exclude_last=exclude_last, exact=exact, verify=verify, every=every, sequence=self
        )

    def search_entries(
        self,
        store: Store,
        queries: np.ndarray,
        local: Sequence[bytes],
        top: int,
        *,
        stop: int | None = None,
        exact: bool = False,
    ) -> RankedCandidates:
        """Searches consecutive frames. The arguments are those of `pipeline.search_entries`."""
        if self._neighbors is None or self._neighbors.store is not store:
            self._neighbors = MapNeighbors(store)
        depth = self._config.retrieved_count if top > 0 else top  # `search_knn` rejects an invalid `top`.
        frames = zip(queries, local, *search_knn(store, queries, depth, stop=stop, exact=exact), strict=True)
        steps = [self._filter_frame(self._neighbors, *frame, stop) for frame in frames]
        entry_ids, scores, confidences, is_accepted, *flags = map(np.array, zip(*steps, strict=True))
        top_columns = take_top(confidences, top, entry_ids, scores, confidences, is_accepted)
        return RankedCandidates(*top_columns, *flags)

    def _filter_frame(
        self,
        neighbors: MapNeighbors,
        query: np.ndarray,
        local: bytes,
        scores: np.ndarray,
        retrieved_ids: np.ndarray,
        stop: int | None,
    ) -> tuple[np.ndarray, ...]:
        """Runs one filter step, and returns the frame's row of each field of `RankedCandidates`."""
        store, config, is_retrieved = neighbors.store, self._config, retrieved_ids >= 0
        predicted_ids = np.full(config.predicted_count, -1)
        if is_retrieved[0]:  # A blank or unreadable frame leaves the state unchanged.
            self._update_keyframe(query, 1 - np.median(scores[is_retrieved]))
            state = self._prior.predict(neighbors)
            likely_ids = state.entry_ids[np.argsort(-state.probabilities)]
            likely_ids = likely_ids[~np.isin(likely_ids, retrieved_ids) & (likely_ids < (stop or np.inf))]
            predicted_ids[: len(likely_ids)] = likely_ids[: config.predicted_count]
        cosines = np.where(predicted_ids >= 0, store.descriptors.take(predicted_ids) @ query, -np.inf)
        scores, ids = np.r_[scores, cosines], np.r_[retrieved_ids, predicted_ids]
        ranked = rerank_candidates(store, scores[None], ids[None], [local], len(ids), config.verification)
        ids, confidences, is_verified = ranked.entry_ids[0], np.zeros(len(ids)), ranked.is_verified[0]
        if is_retrieved[0]:
            log_ratios = self._compute_log_likelihood_ratios(store, ranked)
            self._posterior = state.update(ids[ids >= 0], log_ratios, retrieved_ids[is_retrieved])
            confidences[ids >= 0] = self._posterior.compute_confidences(neighbors)
        # Descriptors alone cannot detect that the camera is off the map, so the single-frame verdict applies.
        is_accepted = confidences > 0.5
        if not is_verified and ranked.is_accepted is not None:
            is_accepted = ranked.is_accepted[0]
        return ids, ranked.scores[0], confidences, is_accepted, is_verified, ranked.has_verdict[0]

    def _update_keyframe(self, descriptor: np.ndarray, background_distance: float) -> None:
        """Advances the prior if the view has changed. A repeated view only replaces the last observation."""
        config = self._config
        distance = 1.0 if self._keyframe is None else 1 - descriptor @ self._keyframe
        if distance > config.keyframe_distance * background_distance:
            mean_distance = self._mean_distance or distance
            is_cut = distance > min(0.9 * background_distance, config.cut_distance_ratio * mean_distance)
            discount = config.cut_discount if is_cut else 1
            self._prior = replace(self._posterior, probabilities=discount * self._posterior.probabilities)
            self._mean_distance = None if self._keyframe is None else 0.8 * mean_distance + 0.2 * distance
            self._keyframe, self._keyframe_count = descriptor, self._keyframe_count + 1
            self._mean_keyframe += (descriptor - self._mean_keyframe) / min(10 + self._keyframe_count, 200)

    def _compute_log_likelihood_ratios(self, store: Store, ranked: RankedCandidates) -> np.ndarray:
        """Converts the candidates of one frame to the observation that `FilterState.update` takes."""
        config, calibration, is_valid = self._config, store.metadata.calibration, ranked.entry_ids >= 0
        if ranked.is_verified[0]:
            threshold = config.verification.threshold
            if calibration and calibration.measure == "verified":  # Other measures are not probabilities.
                threshold = calibration.threshold
            logits = compute_logit(ranked.confidences[is_valid]) - compute_logit(threshold)
            shift = np.clip(np.median(logits) + config.median_margin, -config.max_threshold_shift, 0)
            return config.likelihood_scale * (logits - shift)
        # Some entries resemble every frame of this camera, as dark ones do at night. This removes that bias.
        bias = store.descriptors.take(ranked.entry_ids[is_valid]) @ self._mean_keyframe
        cosines = ranked.scores[is_valid] - bias
        return 2 * ((cosines - np.median(cosines)) / (cosines.std() + 1e-6) - 1)


def batch_by_sequence(
    index: _SearchableIndex, queries: Iterable[EntryFeatures], sequence: bool | Follower | None, size: int
) -> Iterator[tuple[Follower | None, list[EntryFeatures]]]:
    """Yields batches of `size` queries, each with its sequence's `Follower` or `None`. See `Index.search`."""
    by_video = sequence is None and not _contains_faces(index)
    # The key is the path of a frame's video, and false for other queries.
    for video, group in groupby(queries, lambda q: by_video and q.item.time is not None and q.item.path):
        follower = sequence if isinstance(sequence, Follower) else None
        if follower is None and (sequence or video):
            follower = Follower(index)
        for batch in batched(group, size, strict=False):
            yield follower, list(batch)


def expand_in_sequence_order[T](images: T) -> T | Sequence[StrPath]:
    """Replaces each directory in `images` by its files in natural order, with 9.jpg before 10.jpg."""
    if isinstance(images, str | os.PathLike):
        paths = list_images(images, videos=True) if Path(images).is_dir() else [images]
        return sorted(paths, key=get_natural_sort_key)
    if isinstance(images, list | tuple) and all(isinstance(image, str | os.PathLike) for image in images):
        return [path for image in images for path in expand_in_sequence_order(image)]
    return images


def compute_logit(confidence: np.ndarray | float) -> np.ndarray:
    """Returns the log-odds of a verified confidence, clipped to be finite."""
    confidence = np.clip(confidence, 1e-9, 1 - 1e-9)
    return np.log(confidence / (1 - confidence))


def _contains_faces(index: _SearchableIndex) -> bool:
    return (info := index.store.metadata.model_info) is not None and info.takes in ("images", "vectors")
