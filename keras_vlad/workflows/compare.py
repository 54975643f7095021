"""Comparison of two places, faces or face sets."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.core.output_guard import FIGURE, write_optional_output
from keras_vlad.data.item import Item
from keras_vlad.faces import Detector, pool_faces
from keras_vlad.index.extraction.extractor import EntryFeatures, FeatureExtractor, get_extractor_class
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.index.search.pipeline import search_entries
from keras_vlad.index.storage.store import Store
from keras_vlad.index.verification.feature_matching import find_patch_correspondences
from keras_vlad.media.crops import AlignedFace
from keras_vlad.media.image_loading import ImageInput, make_reloadable
from keras_vlad.model_loader import open_model
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.workflows.plots.matches import plot_face_sets, plot_matches

Inputs = ImageInput | list[ImageInput]


@dataclass(frozen=True, eq=False)
class ComparedInput:
    """One side of a comparison.

    Attributes:
        item: The path and, where they apply, the frame's `time` and the face's `box`.
        images: The image of a place, or the aligned faces that were pooled.
        shares: The contribution of each image to the descriptor. They sum to 1.
    """

    item: Item
    images: tuple[ImageInput, ...]
    shares: tuple[float, ...]
    features: EntryFeatures = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Returns `path` and, where they apply, `time`, `box` and `shares`."""
        shares = self.shares if len(self.shares) > 1 else None
        fields = {"time": self.item.time, "box": self.item.box, "shares": shares}
        return {"path": self.item.path} | {key: value for key, value in fields.items() if value is not None}


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """The result of `compare`. `str` gives a summary.

    Attributes:
        a, b: The best-matching image, frame or face of each input.
        score: Cosine similarity of their descriptors.
        confidence: The confidence of a search in an index that contains only `b`.
        verdict: `"match"`, `"unknown"`, or `None` if the model has neither local features nor a threshold.
        patches: `(n, 4)` inlier correspondences: x and y in `a`, then in `b`, in [0, 1].
    """

    a: ComparedInput
    b: ComparedInput
    score: float
    confidence: float
    verdict: Literal["match", "unknown"] | None
    patches: np.ndarray

    def to_json(self) -> dict[str, Any]:
        """Returns the object that `compare --json` prints."""
        inputs = {"a": self.a.to_json(), "b": self.b.to_json()}
        decision = {"score": self.score, "confidence": self.confidence, "verdict": self.verdict}
        return inputs | decision | {"patches": self.patches.round(3).tolist()}

    def __str__(self) -> str:
        verdict = {"match": "Match", "unknown": "No match", None: "This model gives no verdict"}[self.verdict]
        inliers = f"; {len(self.patches)} patches agree" if self.a.features.local else ""
        return f"{verdict}: confidence {self.confidence:.2f}, score {self.score:.3f}{inliers}."


def compare(
    model: StrPath | Embedder,
    a: Inputs,
    b: Inputs,
    *,
    out: StrPath | None = None,
    detector: StrPath | None = None,
    cropped: bool = False,
) -> Comparison:
    """Tests whether two inputs show the same place or the same person.

    Args:
        model: A model, or its name or file.
        a: An image, a video, a directory or a list of images. A face model pools a directory or a list into
            one set. Otherwise the best-matching pair of images, frames or faces is compared.
        b: The second input, in the same forms.
        out: A `.png`, `.jpg`, `.svg` or `.pdf` file for a plot of both inputs and their matches.
        detector: A YuNet face detector file. Defaults to the one on the hub.
        cropped: Whether every image is a face crop, which skips detection.

    Raises:
        ImageError: One of the inputs has no readable image, or no face.
    """
    with write_optional_output(out, FIGURE, inputs=[a, b]) as temporary_path:
        embedder = open_model(model)
        embedder.info.require_image_input()
        extractor_class = get_extractor_class(embedder.info)
        face_detector = Detector(detector) if extractor_class.embeds_faces and not cropped else None
        extractor = extractor_class(embedder, face_detector, local=True)
        queries, entries = _extract_candidates(extractor, a), _extract_candidates(extractor, b)
        result = _find_best_pair(embedder, queries, entries)
        if temporary_path and extractor.embeds_faces:
            face_sets = [(side.images, side.shares) for side in (result.a, result.b)]
            plot_face_sets(face_sets, str(result), temporary_path)
        elif temporary_path:
            plot_row = result.a.images[0], result.b.images[0], result.patches, str(result)
            plot_matches([plot_row], temporary_path)
    return result


def _find_best_pair(
    model: Embedder, queries: list[ComparedInput], entries: list[ComparedInput]
) -> Comparison:
    """Searches `queries` in a temporary store of `entries`, and returns the most confident pair."""
    store = Store(model.info.dim)
    store.update_metadata(info=model.info.to_json())
    descriptors = np.array([entry.features.descriptor for entry in entries])
    store.add(descriptors, [{}] * len(entries), [entry.features.local for entry in entries])
    query_descriptors = np.array([query.features.descriptor for query in queries])
    ranked = search_entries(store, query_descriptors, [query.features.local for query in queries], 1)
    best = int(ranked.confidences[:, 0].argmax())
    entry_id = ranked.entry_ids[best, 0]
    query, entry, is_blank = queries[best], entries[entry_id], entry_id < 0
    is_accepted = ranked.is_accepted is not None and ranked.is_accepted[best, 0]
    return Comparison(
        a=query,
        b=entry,
        score=0.0 if is_blank else float(ranked.scores[best, 0]),
        confidence=0.0 if is_blank else float(ranked.confidences[best, 0]),
        verdict="match" if is_accepted else "unknown" if ranked.has_verdict[best] or is_blank else None,
        patches=np.hstack(find_patch_correspondences(query.features.local, entry.features.local)),
    )


def _extract_candidates(extractor: FeatureExtractor, inputs: Inputs) -> list[ComparedInput]:
    """Returns a candidate for each image, frame or face in `inputs`, or one for a face set."""
    images = [*map(make_reloadable, inputs if isinstance(inputs, list) else [inputs])]
    if not images:
        raise InputError("`a` and `b` must each contain an image. Received: an empty list.")
    is_set = isinstance(inputs, list) and extractor.embeds_faces
    tasks = [ExtractionTask(Item(), images)] if is_set else list(extractor.create_tasks(images))
    if isinstance(members := tasks[0].model_input, list):
        (face_set,) = pool_faces(extractor.model, extractor.detector, [members])
        features = EntryFeatures(face_set.descriptor, errors=face_set.errors)
        shares = () if face_set.contributions is None else tuple(face_set.contributions.tolist())
        sources = [members[index] for index in face_set.input_indices]
        faces = tuple(map(_get_model_image, face_set.members, sources, strict=True))
        candidates = [ComparedInput(tasks[0].item, faces, shares, features)]
    else:
        results = zip(tasks, extractor.extract(tasks), strict=True)
        candidates = [
            _create_candidate(entry, task.model_input) for task, entries in results for entry in entries
        ]
    errors = [error for candidate in candidates for error in candidate.features.errors]
    if not (usable := [candidate for candidate in candidates if candidate.features.descriptor is not None]):
        raise errors[0]
    for error in errors:
        log_warning(f"Skipped: {error}")
    return usable


def _create_candidate(features: EntryFeatures, source: Any) -> ComparedInput:
    if track := features.face and features.face.track:
        frames = tuple(frame.photo for frame in track.frames)
        return ComparedInput(features.item, frames, tuple(track.contributions.tolist()), features)
    return ComparedInput(features.item, (_get_model_image(features.item, source),), (1.0,), features)


def _get_model_image(item: Item, source: Any) -> ImageInput:
    """Returns the image or aligned face that the model received. `source` may exist only in memory."""
    return item.photo if item.path else AlignedFace(source, item.landmarks) if item.landmarks else source
