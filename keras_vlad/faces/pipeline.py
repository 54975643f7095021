"""The pipeline from images and videos to faces and their descriptors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched, islice
from os import PathLike

import numpy as np

from keras_vlad.core.errors import ImageError, NoFaceError
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.data.item import Item
from keras_vlad.faces.detector import Detector
from keras_vlad.faces.face import FaceCrop, FaceRecognizer, FaceResult
from keras_vlad.faces.parallel import map_with_prefetch
from keras_vlad.faces.subject_selection import select_subject_faces
from keras_vlad.faces.tracking import track_faces
from keras_vlad.media.crops import AlignedFace
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.media.video import Frame, is_video
from keras_vlad.runtime.embedder import Embedder, to_image_list

_BATCH_SIZE = 16


def find_faces(
    model: Embedder,
    detector: Detector | None,
    inputs: Sequence[ImageInput | Item],
    *,
    every: float | None = None,
    get_enrolled_descriptors: Callable[[str], np.ndarray] | None = None,
) -> Generator[FaceResult]:
    """Yields a `FaceResult` for each image or video, in order.

    Args:
        model: A face model.
        detector: With `None`, every image is a cropped face.
        inputs: An `Item` with a `person` yields only that person's face or tracks. One with `landmarks`
            yields the face at those landmarks.
        every: The interval between sampled video frames, in seconds. Defaults to 0.2.
        get_enrolled_descriptors: Returns a person's existing `(n, dim)` descriptors, to help select the face.

    Example:
        >>> (result,) = find_faces(Encoder("faces.onnx"), Detector(), ["party.jpg"])  # doctest: +SKIP
        >>> [face.item.box for face in result.faces]  # doctest: +SKIP
        [(412.3, 208.1, 96.4, 121.7), (655.0, 231.9, 88.2, 110.5)]
    """
    inputs, recognizer = to_image_list(inputs), FaceRecognizer(model, detector)
    people = [source.person if isinstance(source, Item) else None for source in inputs]
    return find_subject_faces(recognizer, inputs, people, every, get_enrolled_descriptors)


def find_subject_faces(
    recognizer: FaceRecognizer,
    inputs: Sequence[ImageInput | Item],
    subjects: Sequence[object],
    every: float | None = None,
    get_enrolled_descriptors: Callable[..., np.ndarray] | None = None,
) -> Generator[FaceResult]:
    """Like `find_faces`. Inputs with equal `subjects` show one person; those with `None` may show anyone."""
    # A subject is selected once all of its inputs are processed, so results are buffered to keep their order.
    input_counts, next_index = Counter(subjects), 0
    ready: dict[int, FaceResult] = {}
    pending: dict[object, dict[int, FaceResult]] = defaultdict(dict)
    with closing(_find_all_faces(recognizer, inputs, every)) as results:
        for index, (subject, result) in enumerate(zip(subjects, results, strict=True)):
            (ready if subject is None else pending[subject])[index] = result
            if subject is not None and len(pending[subject]) == input_counts[subject]:
                group = pending.pop(subject)
                enrolled = get_enrolled_descriptors(subject) if get_enrolled_descriptors else None
                selected = select_subject_faces(list(group.values()), recognizer.threshold, enrolled)
                ready.update(zip(group, selected, strict=True))
            while next_index in ready:
                yield ready.pop(next_index)
                next_index += 1


def _find_all_faces(
    recognizer: FaceRecognizer, inputs: Sequence[ImageInput | Item], every: float | None
) -> Generator[FaceResult]:
    outcomes = map_with_prefetch(partial(_crop_faces, recognizer), inputs, _BATCH_SIZE)
    with create_progress_bar("Detecting faces", len(inputs)) as progress, closing(outcomes):
        for batch in batched(outcomes, _BATCH_SIZE, strict=False):
            crops = [crop for outcome in batch if isinstance(outcome, list) for crop in outcome]
            faces = iter(recognizer.embed_crops(crops))
            for outcome in batch:
                if isinstance(outcome, list):
                    yield FaceResult(tuple(islice(faces, len(outcome))))
                elif isinstance(outcome, Item):
                    yield _find_tracks(recognizer, outcome, every)
                else:
                    yield FaceResult(error=outcome)
                progress.update()


def _crop_faces(recognizer: FaceRecognizer, source: ImageInput | Item) -> list[FaceCrop] | Item | ImageError:
    """Returns an image's crops or its error. For a video, returns its `Item`, to be tracked later."""
    item = _to_item(source)
    if item.time is None and is_video(item.path):
        return item
    try:
        crops = recognizer.crop_image_faces(item, source.photo if isinstance(source, Item) else source)
    except ImageError as error:
        return error
    return crops or NoFaceError(f"No face was found in {item.path or 'the image'}.")


def _to_item(source: ImageInput | Item) -> Item:
    match source:
        case Item():
            return source
        case AlignedFace(Frame(path, time), landmarks):
            return Item(str(path), time=time, landmarks=landmarks)
        case AlignedFace(path, landmarks):
            return Item(str(path), landmarks=landmarks)
        case Frame(path, time):
            return Item(str(path), time=time)
    return Item(str(source) if isinstance(source, str | PathLike) else None)


def _find_tracks(recognizer: FaceRecognizer, video: Item, every: float | None) -> FaceResult:
    try:
        faces = tuple(track_faces(recognizer, video, every))
    except ImageError as error:
        return FaceResult(error=error)
    return FaceResult(faces, error=None if faces else NoFaceError(f"No face was found in {video.path}."))
