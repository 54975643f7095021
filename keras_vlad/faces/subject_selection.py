"""Separates the subject of a person's images and videos from non-target faces."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from keras_vlad.core.errors import NoFaceError
from keras_vlad.faces.face import Face, FaceResult
from keras_vlad.numerics.normalization import l2_normalize

_DOMINANCE_RATIO = 1.4  # A dominant face is at least this many times as prominent as any other.
_CROP_PROMINENCE = 0.55  # Above this, the image is cropped to the face.
_MAX_VOTERS = 200


def select_subject_faces(
    results: Sequence[FaceResult], threshold: float, enrolled_descriptors: np.ndarray | None = None
) -> list[FaceResult]:
    """Filters each of `results` to its subject: the most frequent person, or else the dominant face.

    Args:
        results: The faces in each of one person's images and videos.
        threshold: The cosine similarity above which two faces are one person's.
        enrolled_descriptors: The person's existing `(n, dim)` descriptors.
    """
    groups = [_Candidates(result.faces, threshold) if result.faces else None for result in results]
    voters = [(group.descriptors, group.prominence) for group in groups if group]
    if enrolled_descriptors is not None:
        voters += [(descriptor[None], np.ones(1)) for descriptor in enrolled_descriptors]
    centroid = _find_subject_centroid(voters[:: 1 + len(voters) // _MAX_VOTERS], threshold)
    return [group.select(centroid) if group else results[index] for index, group in enumerate(groups)]


class _Candidates:
    """The faces of one image or video. Prominence is summed over a person's tracks, and scaled to [0, 1]."""

    def __init__(self, faces: Sequence[Face], threshold: float) -> None:
        self.faces, self.threshold, self.is_video = faces, threshold, bool(faces[0].track)
        self.descriptors = np.stack([face.descriptor for face in faces])
        self.is_same_person = np.eye(len(faces), dtype=bool)
        if self.is_video:
            self.is_same_person |= self.descriptors @ self.descriptors.T > threshold
        prominence = self.is_same_person @ [face.prominence for face in faces]
        self.prominence = prominence / prominence.max()

    def select(self, centroid: np.ndarray | None) -> FaceResult:
        """Returns the subject's face or, in a video, all of the subject's tracks."""
        item, is_single_face = self.faces[0].item, len(self.faces) == 1 and not self.is_video
        is_cropped = is_single_face and self.faces[0].prominence > _CROP_PROMINENCE
        if is_cropped or not item.box:  # The user has cropped or annotated this face.
            return FaceResult(tuple(self.faces))
        similarities = np.zeros(len(self.faces)) if centroid is None else self.descriptors @ centroid
        is_match = similarities > self.threshold
        best = self.prominence.argmax()
        is_dominant = (self.prominence[~self.is_same_person[best]] * _DOMINANCE_RATIO <= 1).all()
        if is_match.any():
            best = (similarities + 0.1 * self.prominence * is_match).argmax()
        elif not (is_dominant and (centroid is None or similarities[best] > self.threshold / 2)):
            person = item.person or "the person"
            reason = f"has several faces, and it is ambiguous which is {person}. Crop it, or add a solo image"
            if centroid is not None:
                reason = f"has no face that matches the others of {person}. If it shows them, crop it closely"
            return FaceResult(error=NoFaceError(f"{item.path or 'An image'} {reason}."))
        is_selected = self.is_same_person[best] | (is_match & self.is_video)
        return FaceResult(tuple(compress(self.faces, is_selected)))


def _find_subject_centroid(
    voters: list[tuple[np.ndarray, np.ndarray]], threshold: float
) -> np.ndarray | None:
    """Returns the mean descriptor of the person in the most inputs, if in two or more and by a clear margin.

    Each of `voters` is one input's descriptors and their prominence, which breaks ties.
    """
    if len(voters) < 2:
        return None
    descriptors, prominence = (np.concatenate(column) for column in zip(*voters, strict=True))
    offsets = np.cumsum([0, *(len(faces) for faces, _ in voters[:-1])])
    similarities = descriptors @ descriptors.T
    votes = np.maximum.reduceat((similarities > threshold) * (1 + prominence), offsets, axis=1)
    totals = votes.sum(axis=1)
    best = totals.argmax()
    runner_up_total = totals[similarities[best] < threshold / 2].max(initial=0)
    if np.count_nonzero(votes[best]) < 2 or totals[best] < runner_up_total + 0.5:
        return None
    return l2_normalize(descriptors[similarities[best] > threshold].mean(axis=0))
