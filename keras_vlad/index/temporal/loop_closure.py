"""Offline loop closure detection within one sequence.

Frames of a stationary camera are merged into one keyframe, which is verified against earlier keyframes. A
match is a loop if the place was not visible in between, and if it is temporally consistent.
"""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.core.quoting import quote_name
from keras_vlad.data.item import Item
from keras_vlad.index.extraction.extractor import EntryFeatures, PlaceExtractor, log_skipped_images
from keras_vlad.index.search.knn import search_knn
from keras_vlad.index.search.results import omit_none
from keras_vlad.index.storage.store import Store
from keras_vlad.index.temporal.config import LoopConfig
from keras_vlad.index.temporal.consistency import KeyframeMatch, select_consistent_matches
from keras_vlad.index.temporal.localizer import expand_in_sequence_order
from keras_vlad.index.verification.feature_matching import LocalFeatures, match_features
from keras_vlad.index.verification.scoring import score_candidates
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.media.video import frames_of, is_video
from keras_vlad.model_loader import open_for_inference
from keras_vlad.runtime.embedder import Embedder

ImageSequence = StrPath | Iterable[ImageInput]
_Shortlist = tuple[int, np.ndarray, np.ndarray]
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Loop:
    """A frame that revisits the place of an earlier frame.

    Args:
        frame, match: The zero-based indices of the later and the earlier frame.
        confidence: In [0, 1]. Higher is better.
        item, match_item: The files of those frames, with their times for a video.
    """

    frame: int
    match: int
    confidence: float
    item: Item
    match_item: Item

    def to_json(self) -> dict[str, Any]:
        """Returns one line of `loops --json`."""
        line = {"frame": self.frame, "match": self.match, "confidence": self.confidence}
        line |= omit_none(path=self.item.path, time=self.item.time)
        return line | omit_none(match_path=self.match_item.path, match_time=self.match_item.time)

    def __str__(self) -> str:
        items = (self.item, self.match_item) if self.item.path else ()
        names = "".join(f"  {quote_name(str(item.photo))}" for item in items)
        return f"frame {self.frame} revisits frame {self.match}  confidence {self.confidence:.2f}{names}"


def find_loops(
    model: StrPath | Embedder,
    run: ImageSequence,
    *,
    every: float | None = None,
    config: LoopConfig | None = None,
) -> list[Loop]:
    """Returns each frame that revisits an earlier one, with its best match. No calibration is needed.

    Args:
        model: A place model, as for `Index`.
        run: A video, a directory whose files are read in natural order, or a list of images.
        every: The interval between sampled video frames, in seconds. Defaults to 0.5.
        config: The detector's parameters. Defaults to `LoopConfig()`.
    """
    model, config = open_for_inference(model), config or LoopConfig()
    if model.info.takes != "image" or not model.info.local:
        raise InputError(
            f"Loop closure needs a place model with local features. Received: model={model.info.name}. "
            "Use a zoo name such as netvlad_mobilenetv3, or export your .keras file again."
        )
    extractor, store = PlaceExtractor(model, local=True), Store(model.info.dim)
    tasks = list(extractor.create_tasks(list_frames(run, every)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        frames = log_skipped_images(features for (features,) in extractor.extract(tasks))
        groups = _store_keyframes(frames, store, Path(directory), config)
        matches = list(_match_keyframes(store, model.info.descriptor_weight, config))
    loops = []
    for query, earlier, confidence in select_consistent_matches(matches, config):
        match = groups[earlier][0]
        loops += [Loop(i, match, confidence, tasks[i].item, tasks[match].item) for i in groups[query]]
    return loops


def list_frames(run: ImageSequence, every: float | None = None) -> list[ImageInput]:
    """Returns the frames of `run` in the order that defines their indices."""
    sources: Any = expand_in_sequence_order(run)  # A single path has become a list.
    return [frame for path in sources for frame in (frames_of(path, every) if is_video(path) else [path])]


def _store_keyframes(
    frames: Iterable[EntryFeatures], store: Store, directory: Path, config: LoopConfig
) -> list[list[int]]:
    """Adds each keyframe to `store`, spilling to `directory`, and returns the frame indices of each."""
    groups: list[list[int]] = []
    keyframe, any_readable = LocalFeatures.unpack(b""), False
    for frame_index, frame in enumerate(frames):
        any_readable |= frame.descriptor is not None
        if frame.descriptor is None or not len(features := LocalFeatures.unpack(frame.local)):
            continue
        if groups:
            (nearest,), _, _ = match_features(features, [keyframe], config.verification)
            displacements = np.abs(keyframe.positions[nearest] - features.positions)
            if np.mean(displacements < 0.5) > config.static_fraction:
                groups[-1].append(frame_index)
                continue
        keyframe = features
        groups.append([frame_index])
        store.add(frame.descriptor[None], [{}], [frame.local])
        if len(groups) % _BATCH_SIZE == 0:
            store.commit(directory)
    if not any_readable:
        raise InputError("`run` contains no readable frame.")
    return groups


def _match_keyframes(store: Store, weight: float, config: LoopConfig) -> Iterator[KeyframeMatch]:
    """Yields up to three earlier matches per keyframe, whose place was not visible in between."""
    query_ids = np.arange(config.recent_count + 1, len(store))
    with create_progress_bar("Finding loops", len(query_ids), "keyframe") as progress:
        for query, cosines, entry_ids in _search_earlier(store, query_ids, config):
            local, *candidates = store.local_features.take(np.r_[query, entry_ids])
            supports, confidences = score_candidates(local, candidates, cosines, weight, config.verification)
            for rank in np.argsort(-confidences)[:3]:
                match = KeyframeMatch(query, int(entry_ids[rank]), float(confidences[rank]))
                is_accepted = match.confidence > config.verification.threshold
                max_support = min(supports[rank] / 2, config.covisible_support)
                if is_accepted and _compute_intermediate_support(store, match, config) < max_support:
                    yield match
            progress.update()


def _search_earlier(store: Store, query_ids: np.ndarray, config: LoopConfig) -> Iterator[_Shortlist]:
    """Yields each keyframe with the cosines and IDs of its nearest keyframes before the recent window."""
    top = config.candidate_count

    def is_earlier(query_indices: np.ndarray, entry_ids: np.ndarray) -> np.ndarray:
        return entry_ids < stops[query_indices]

    for start in range(0, len(query_ids), _BATCH_SIZE):
        batch = query_ids[start : start + _BATCH_SIZE]
        stops, queries = batch - config.recent_count, store.descriptors.take(batch)
        results = search_knn(store, queries, top, stop=stops[-1], candidate_filter=is_earlier)
        for query, cosines, entry_ids in zip(batch.tolist(), *results, strict=True):
            yield query, cosines[entry_ids >= 0], entry_ids[entry_ids >= 0]


def _compute_intermediate_support(store: Store, match: KeyframeMatch, config: LoopConfig) -> float:
    """Returns the second-lowest support with 5 keyframes in between. It is high if still in view."""
    entry_ids = np.linspace(match.query, match.earlier, 7).round().astype(int)[:-1]
    local, *between = store.local_features.take(entry_ids)
    supports, _ = score_candidates(local, between, np.zeros(len(between)), 0, config.verification)
    return np.sort(supports)[1]
