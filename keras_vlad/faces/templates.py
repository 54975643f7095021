"""Face templates: one person's images and videos, pooled into a descriptor or aligned for training."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.log import log_warning
from keras_vlad.data.benchmarks.faces import Templates
from keras_vlad.data.identity_dataset import Identities, identities
from keras_vlad.data.item import Item
from keras_vlad.faces.detector import Detector
from keras_vlad.faces.face import FaceRecognizer
from keras_vlad.faces.pipeline import find_subject_faces
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.numerics.member_weights import encode_track_ids
from keras_vlad.runtime.embedder import Embedder, TrackIds, to_image_list

NO_FACES_MESSAGE = "No face was found in any image. If the images are cropped faces, pass --cropped."


@dataclass(frozen=True, kw_only=True, eq=False)
class FaceSet:
    """One person's faces, pooled into a descriptor.

    Args:
        members: The pooled faces. `member.photo` is the aligned face.
        input_indices: For each member, the index of its image or video in the set.
        descriptor: `None` if there are no members.
        contributions: Each member's contribution to `descriptor`. They sum to 1.
        errors: The error of each image or video that yielded no member.
    """

    members: tuple[Item, ...] = ()
    input_indices: tuple[int, ...] = ()
    descriptor: np.ndarray | None = None
    contributions: np.ndarray | None = None
    errors: tuple[ImageError, ...] = ()


def pool_faces(
    model: Embedder,
    detector: Detector | None,
    sets: Sequence[Sequence[ImageInput | Item]],
    *,
    tracks: Sequence[TrackIds] | None = None,
    every: float | None = None,
) -> Generator[FaceSet]:
    """Yields a `FaceSet` for each list of one person's images and videos, without non-target faces.

    See `embed_sets` for `tracks`, and `find_faces` for the other arguments. A video weighs as one image.
    """
    recognizer = FaceRecognizer(model, detector)
    for face_set, vectors, track_ids in _collect_members(recognizer, sets, tracks, every):
        if face_set.members:
            descriptor, contributions = recognizer.pool_vectors(np.concatenate(vectors), track_ids)
            face_set = replace(face_set, descriptor=descriptor, contributions=contributions)
        yield face_set


def aligned_people(
    people: Identities, detector: Detector | None, model: Embedder | None = None
) -> Identities:
    """Returns `people` with each input replaced by its subject's aligned faces, or skipped with a warning.

    Args:
        people: A dataset from `data.identities`.
        detector: With `None`, every image is a cropped face.
        model: A trained face model, to tell the subject from non-target faces. Without one, the face that is
            clearly the largest and most central is selected.
    """
    if isinstance(people.members, np.ndarray):
        return people
    indices, members = [], []
    results = find_subject_faces(FaceRecognizer(model, detector), people.members, people.labels.tolist())
    for index, result in enumerate(results):
        if result.error:
            log_warning(f"Skipped: {result.error}")
        for face in result.faces:
            members += [member.image_source for member in face.members]
            indices += [index] * len(face.members)
    if not members:
        raise InputError(NO_FACES_MESSAGE)
    tracks = indices if people.tracks is None else people.tracks[indices]
    quality = None if people.quality is None else people.quality[indices]
    return identities(members, np.array(people.names)[people.labels[indices]], tracks=tracks, quality=quality)


def align_templates(
    templates: Templates, detector: Detector | None, model: Embedder | None = None
) -> Templates:
    """Like `aligned_people`, for validation `templates`. Drops each set with no face, and its pairs."""
    if isinstance(templates.sets[0], np.ndarray):
        return templates
    sets: list = []
    tracks: list = []
    recognizer, input_sets = FaceRecognizer(model, detector), list(map(list, templates.sets))
    for face_set, _, track_ids in _collect_members(recognizer, input_sets, templates.tracks):
        for error in face_set.errors:
            log_warning(f"Skipped: {error}")
        sets.append([member.image_source for member in face_set.members])
        tracks.append(track_ids)
    has_face = np.array([bool(members) for members in sets])
    if not has_face.any():
        raise InputError(NO_FACES_MESSAGE)
    is_valid_pair = has_face[templates.pairs].all(axis=1)
    return Templates(
        sets=list(filter(None, sets)),
        tracks=list(filter(None, tracks)),
        pairs=(has_face.cumsum() - 1)[templates.pairs[is_valid_pair]],
        is_genuine=templates.is_genuine[is_valid_pair],
    )


def _collect_members(
    recognizer: FaceRecognizer,
    sets: Sequence[Sequence[ImageInput | Item]],
    tracks: Sequence[TrackIds] | None,
    every: float | None = None,
) -> Generator[tuple[FaceSet, list[np.ndarray], list[int]]]:
    """Yields each set's unpooled `FaceSet`, with its members' vectors and track IDs."""
    inputs = [source for sources in sets for source in to_image_list(sources)]
    subjects = [set_index for set_index, sources in enumerate(sets) for _ in sources]
    with closing(find_subject_faces(recognizer, inputs, subjects, every)) as all_results:
        for set_index, sources in enumerate(sets):
            results = list(islice(all_results, len(sources)))
            faces = [(index, face) for index, result in enumerate(results) for face in result.faces]
            indices = [index for index, face in faces for _ in face.members]
            members = tuple(member for _, face in faces for member in face.members)
            errors = tuple(result.error for result in results if result.error)
            face_set = FaceSet(members=members, input_indices=tuple(indices), errors=errors)
            track_ids = encode_track_ids(tracks[set_index])[indices].tolist() if tracks else indices
            yield face_set, [face.vectors for _, face in faces], track_ids
