"""Result types for faces and tracks, and `FaceRecognizer`, which crops and embeds faces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.data.item import Item
from keras_vlad.faces.detector import MAX_FRAME_SIDE, MAX_IMAGE_SIDE, Detection, Detector
from keras_vlad.media import image_loading
from keras_vlad.media.crops import FACE_SIZE, AlignedFace
from keras_vlad.media.resize import ResizeRule
from keras_vlad.numerics.member_weights import compute_member_weights
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime.embedder import Embedder, swap_red_and_blue

_DEFAULT_THRESHOLD = 0.44  # For a model that has no threshold of its own.
# A large JPEG is decoded at reduced resolution. If a face there is shorter than the first height, faces are
# cropped from the full image. If it is shorter than the second, detection is also repeated on the full image.
_MIN_CROP_HEIGHT, _MIN_DETECTION_HEIGHT = 56, 28


@dataclass(frozen=True)
class Track:
    """One face, tracked through one shot of a video.

    Args:
        start: The time of its first detection, in seconds.
        end: The time of its last detection.
        frames: The pooled frames, each with its `time`, `box` and `landmarks`.
        contributions: Each frame's contribution to the descriptor. They sum to 1.
    """

    start: float
    end: float
    frames: tuple[Item, ...]
    contributions: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class Face:
    """A face in an image, or a face track in a video.

    Args:
        item: The input with the face's `box` and `landmarks`, which a cropped face does not have.
            For a track, the frame with the largest contribution.
        descriptor: The descriptor of the face, or of the track's frames as one set.
        vectors: The `(1 or frames, dim)` embeddings that were pooled into `descriptor`.
        prominence: A score for size and centrality, summed over a track's detections.
        track: `None` in an image.
    """

    item: Item
    descriptor: np.ndarray
    vectors: np.ndarray
    prominence: float
    track: Track | None = None

    @property
    def members(self) -> tuple[Item, ...]:
        """The item of each of `vectors`."""
        return self.track.frames if self.track else (self.item,)


@dataclass(frozen=True)
class FaceResult:
    """The faces of an image from left to right, or the tracks of a video by start time, or an error."""

    faces: tuple[Face, ...] = ()
    error: ImageError | None = None


@dataclass(frozen=True)
class FaceCrop:
    """A face, cropped and resized to the model's input size."""

    item: Item
    detection: Detection
    pixels: np.ndarray
    prominence: float


class FaceRecognizer:
    """Crops faces with `detector`, and embeds them with the set model `model`.

    With `detector=None`, each image is a cropped face. With `model=None`, all vectors are zero, so faces are
    distinguished only by position.

    Attributes:
        threshold: The cosine similarity above which two faces are one person's. Half of it is a weak match.
    """

    def __init__(self, model: Embedder | None, detector: Detector | None) -> None:
        self.model, self.detector = model, detector
        self.threshold, self._resize_rule, self._dim = 0.0, ResizeRule("fixed", FACE_SIZE, FACE_SIZE), 1
        if model:
            info = model.info
            if info.takes != "images":
                raise InputError(f"`model` must be a face model, like ghostvlad_sface. Received: {info.name}")
            self.threshold = info.threshold or _DEFAULT_THRESHOLD
            self._resize_rule, self._dim = info.resize or self._resize_rule, info.dim

    def crop_image_faces(self, item: Item, source: image_loading.ImageInput) -> list[FaceCrop]:
        """Returns the faces in `source`, the image of `item`. If `item` has landmarks, it is that face."""
        source = swap_red_and_blue(source) if self.model and self.model.bgr else source
        source = image_loading.make_reloadable(source)
        if item.landmarks or not self.detector:
            return [self._crop(item, image_loading.load_pil_image(source, self._resize_rule))]
        image, scale = image_loading.load_downscaled_image(source, MAX_IMAGE_SIDE)
        if scale == 1:
            return [self._crop(item, image, face) for face in self.detector.detect_or_assume_crop(image)]
        faces = self.detector.detect(image, add_finer_level=False)
        min_height = min((face.box[3] for face in faces), default=0)
        if min_height >= _MIN_CROP_HEIGHT:
            return [self._crop(item, image, face, scale) for face in faces]
        image, faces = image_loading.load_pil_image(source), [face.rescale(scale) for face in faces]
        if min_height < _MIN_DETECTION_HEIGHT:
            faces = self.detector.detect(image, 2 * MAX_IMAGE_SIDE, add_finer_level=False)
        return [self._crop(item, image, face) for face in faces]

    def crop_frame_faces(self, item: Item, frame: Image.Image) -> list[FaceCrop]:
        """Returns the faces in a video `frame`."""
        if not self.detector:
            return [self._crop(item, frame)]
        return [self._crop(item, frame, face) for face in self.detector.detect(frame, MAX_FRAME_SIDE)]

    def _crop(
        self, item: Item, image: Image.Image, face: Detection | None = None, scale: float = 1
    ) -> FaceCrop:
        """Crops `face`, or the whole `image`, which is the image of `item` downscaled by `scale`."""
        face = face or Detection.from_whole_image(image)
        prominence = _compute_prominence(face.box, image.size)
        if face.landmarks:
            image, face = AlignedFace("", face.landmarks).crop_image(image), face.rescale(scale)
            item = replace(item, box=face.box, landmarks=face.landmarks)
        return FaceCrop(item, face, image_loading.load_image(image, self._resize_rule), prominence)

    def compute_vectors(self, crops: Sequence[FaceCrop]) -> np.ndarray:
        """Returns the `(faces, dim)` embeddings, before pooling."""
        vectors = np.zeros((len(crops), self._dim), np.float32)
        if self.model:
            for start in range(0, len(crops), self.model.batch_size):
                pixels = np.stack([crop.pixels for crop in crops[start : start + self.model.batch_size]])
                vectors[start : start + len(pixels)] = self.model.run_photos(pixels, ["vector"])["vector"]
        return vectors

    def embed_crops(self, crops: Sequence[FaceCrop]) -> list[Face]:
        """Embeds each crop as a set of one."""
        descriptors = vectors = self.compute_vectors(crops)
        if self.model and crops:
            weights = np.ones((len(crops), 1), np.float32)
            descriptors = self.model.run_set(vectors[:, None], weights)["descriptor"]
        return [
            Face(item=crop.item, descriptor=descriptor, vectors=vector[None], prominence=crop.prominence)
            for crop, descriptor, vector in zip(crops, descriptors, vectors, strict=True)
        ]

    def pool_vectors(
        self, vectors: np.ndarray, tracks: Sequence[object] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the descriptor of a set of `vectors`, and each vector's normalized contribution."""
        weights = compute_member_weights(len(vectors), tracks)
        if not self.model:
            return l2_normalize(weights @ vectors), weights / weights.sum()
        outputs = self.model.run_set(vectors[None], weights[None])
        contributions = outputs["contribution"][0]
        return outputs["descriptor"][0], contributions / (contributions.sum() or 1)


def _compute_prominence(box: Sequence[float], image_size: tuple[int, int]) -> float:
    """Returns the face's size relative to the image's, halved at a quarter of the image from the center."""
    offset = (np.add(box[:2], np.divide(box[2:], 2)) / image_size - 0.5) * 4
    return float(np.sqrt(box[2] * box[3] / np.prod(image_size)) / (1 + offset @ offset))
