"""Feature extraction for place and face models."""

from __future__ import annotations  # `inspect.signature` would evaluate the `TYPE_CHECKING` names.

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, override

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError
from keras_vlad.core.log import log_warning
from keras_vlad.data.item import Item
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.index.verification.feature_matching import pack_local_features
from keras_vlad.media.file_discovery import list_images
from keras_vlad.media.video import Frame, frames_of, is_video
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo

if TYPE_CHECKING:  # A search for places never imports the code for faces.
    from keras_vlad.faces import Detector, Face


@dataclass(frozen=True, eq=False, slots=True)
class EntryFeatures:
    """The features of one image, frame, face or set. `Index.add` and `Index.search` both accept them.

    Args:
        descriptor: A unit vector, or `None` if the input is unreadable or has no face.
        local: The packed local features, if any.
        item: The image's metadata.
        errors: The errors of the image, or of members of the set.
        face: The detected face or face track, if any.
    """

    descriptor: np.ndarray | None
    local: bytes = b""
    item: Item = field(default=Item())
    errors: tuple[ImageError, ...] = ()
    face: Face | None = None


@dataclass(frozen=True)
class FeatureExtractor(ABC):
    """Defines what an entry or a query is for a kind of model, and computes its features.

    Args:
        model: The embedding model.
        detector: The face detector. With `None`, a face model treats every image as a cropped face.
        local: Whether to extract local features, if the model has any.
        matching: As for `Embedder.stream_outputs`.
        every: The seconds between sampled video frames.
        get_enrolled_descriptors: Returns the stored descriptors of a person, as for `find_faces`.

    Attributes:
        embeds_faces: Whether sources list people, images can be pooled into sets, and videos are sampled
            during extraction. Otherwise each image or frame is one entry.
    """

    embeds_faces: ClassVar[bool]

    model: Embedder
    detector: Detector | None = None
    _: KW_ONLY
    local: bool = False
    matching: bool = True
    every: float | None = None
    get_enrolled_descriptors: Callable[[str], np.ndarray] | None = None

    @abstractmethod
    def extract(self, tasks: Sequence[ExtractionTask]) -> Generator[list[EntryFeatures]]:
        """Yields the features of each task in order: one result, or one for each detected face."""

    def create_tasks(self, images: Iterable[Any]) -> Iterator[ExtractionTask]:
        """Yields the tasks for items, frames, paths and in-memory images."""
        for image in images:
            if isinstance(image, Item):
                yield ExtractionTask(image, image.photo)
            elif isinstance(image, Frame):
                path = os.fspath(image.path)
                yield ExtractionTask(Item(path, time=image.time, sequence=path), image)
            elif isinstance(image, str | os.PathLike):
                yield from self._expand_path(image)
            else:
                yield ExtractionTask(Item(), image)

    @abstractmethod
    def _expand_path(self, path: StrPath) -> Iterator[ExtractionTask]:
        """Yields the tasks for an image file, a video or a directory."""


class PlaceExtractor(FeatureExtractor):
    """Extracts one descriptor for each image. A directory expands to its files, a video to its frames."""

    embeds_faces = False

    def _expand_path(self, path: StrPath) -> Iterator[ExtractionTask]:
        if Path(path).is_dir():
            yield from self.create_tasks(list_images(path, videos=True))
        elif is_video(path):
            try:
                frames = frames_of(path, self.every)
            except ImageError:  # Extracting the first frame reports the error in the query's result.
                frames = [Frame(path, 0.0)]
            yield from self.create_tasks(frames)
        else:
            yield ExtractionTask(Item(os.fspath(path)), path)

    @override
    def extract(self, tasks: Sequence[ExtractionTask]) -> Generator[list[EntryFeatures]]:
        model = self.model.to_search_precision() if self.matching else self.model
        names = ["descriptor", "local"] if self.local and self.model.info.local else ["descriptor"]
        images = [task.model_input for task in tasks]
        with closing(model.stream_outputs(images, names, matching=self.matching)) as results:
            for task, result in zip(tasks, results, strict=True):
                local = pack_local_features(result.outputs["local"]) if "local" in result.outputs else b""
                yield [EntryFeatures(result.outputs.get("descriptor"), local, task.item, result.errors)]


class FaceExtractor(FeatureExtractor):
    """Extracts one descriptor for each face or face track. A directory or a list is pooled into one."""

    embeds_faces = True

    def _expand_path(self, path: StrPath) -> Iterator[ExtractionTask]:
        if Path(path).is_dir():
            from keras_vlad.data.reader import read_items  # Slow to import, and most queries are files.

            yield ExtractionTask.from_set(Item(os.fspath(path)), read_items(path, people=True))
        else:
            yield ExtractionTask(Item(os.fspath(path)), path)

    @override
    def extract(self, tasks: Sequence[ExtractionTask]) -> Generator[list[EntryFeatures]]:
        from keras_vlad.faces import pool_faces
        from keras_vlad.faces.face import FaceRecognizer
        from keras_vlad.faces.pipeline import find_subject_faces

        sets = [task.model_input for task in tasks if isinstance(task.model_input, list)]
        images = [task.model_input for task in tasks if not isinstance(task.model_input, list)]
        people = [task.item.person for task in tasks if not isinstance(task.model_input, list)]
        recognizer, lookup = FaceRecognizer(self.model, self.detector), self.get_enrolled_descriptors
        set_results = pool_faces(self.model, self.detector, sets, every=self.every)
        image_results = find_subject_faces(recognizer, images, people, self.every, lookup)
        with closing(set_results), closing(image_results):
            for task in tasks:
                if isinstance(task.model_input, list):
                    face_set = next(set_results)
                    yield [EntryFeatures(face_set.descriptor, item=task.item, errors=face_set.errors)]
                elif (result := next(image_results)).error:
                    yield [EntryFeatures(None, item=task.item, errors=(result.error,))]
                else:
                    yield [
                        EntryFeatures(
                            face.descriptor, b"", merge_face_fields(task.item, face.item), face=face
                        )
                        for face in result.faces
                    ]


def get_extractor_class(info: ModelInfo | None) -> type[PlaceExtractor | FaceExtractor]:
    """Returns the extractor for the model that `info` describes."""
    return FaceExtractor if info is not None and info.takes == "images" else PlaceExtractor


def merge_face_fields(item: Item, face_item: Item) -> Item:
    """Returns `item` with the timestamp, landmarks and box of `face_item`."""
    fields = {name: getattr(face_item, name) for name in ("time", "landmarks", "box")}
    return replace(item, **{name: value for name, value in fields.items() if value is not None})


def log_skipped_images(results: Iterable[EntryFeatures]) -> Iterator[EntryFeatures]:
    """Yields `results` unchanged, and logs a warning for each unusable image."""
    for features in results:
        for error in features.errors:
            log_warning(f"Skipped: {error}")
        yield features
