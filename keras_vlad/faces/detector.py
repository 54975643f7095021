"""Multi-scale face detection, and the heuristic that recognizes an already cropped face."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import DownloadError, HubFile, fetch_and_read, resolve_local_path
from keras_vlad.core.log import log_warning
from keras_vlad.faces.yunet import YuNet, compute_iou, suppress_overlaps
from keras_vlad.media.crops import FACE_SIZE

YUNET = HubFile(
    "opencv/face_detection_yunet",
    "face_detection_yunet_2023mar.onnx",
    revision="3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
    sha256="8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
)
MIN_SCORE = 0.7  # The detection threshold, in [0, 1].
MAX_IMAGE_SIDE, MAX_FRAME_SIDE = 1344, 768  # The long side, in pixels, at which detection runs.

_TILE_HEIGHT, _TILE_OVERLAP = 256, 32
_SMALL_FACE_SIZE, _MAX_FACE_SIZE = 16, 300  # YuNet was trained on faces of 10 to 300 pixels.
_PROPOSAL_SCORE = 0.3  # In a downscaled image, a detection with this score is refined.
_WINDOW_SIZE = 160  # The side of the refinement window, half of which the face fills.
_MAX_UNDETECTED_CROP_SIDE, _MAX_OFFLINE_CROP_SIDE = 160, 224


@dataclass(frozen=True, slots=True)
class Detection:
    """A detected face. Coordinates are in pixels of the upright image.

    Args:
        box: Left, top, width and height.
        landmarks: Eyes, nose and mouth corners, as x1, y1, ..., x5, y5. `None` for a cropped face.
        score: The detector's confidence, in [0, 1].
    """

    box: tuple[float, ...]
    landmarks: tuple[float, ...] | None = None
    score: float = 1.0

    @classmethod
    def from_whole_image(cls, image: Image.Image) -> Self:
        """Returns the detection for an `image` that is a cropped face."""
        return cls((0, 0, *image.size))

    def rescale(self, scale: float) -> Self:
        """Returns this detection in an image that is `scale` times as large."""
        box = tuple(round(value * scale, 2) for value in self.box)
        landmarks = self.landmarks and tuple(round((x + 0.5) * scale - 0.5, 2) for x in self.landmarks)
        return replace(self, box=box, landmarks=landmarks)


class Detector:
    """Detects faces with the YuNet `.onnx` at `path`, or OpenCV's, downloaded on first use. Thread-safe."""

    def __init__(self, path: StrPath | None = None) -> None:
        self._yunet = None if path is None else YuNet(Path(resolve_local_path(path, YUNET.name)))
        self._download_error: DownloadError | None = None
        self._lock = threading.Lock()

    def load(self) -> YuNet:
        """Returns the network, downloading the default one if needed. A failed download is not retried."""
        with self._lock:
            if self._yunet is None and self._download_error is None:
                try:
                    self._yunet = fetch_and_read(YUNET, YuNet)
                except DownloadError as error:
                    self._download_error = error
                    log_warning("The face detector cannot be downloaded, so only cropped faces can be used.")
        if self._yunet is None:
            raise DownloadError(
                "Uncropped images need a face detector. Pass a YuNet file with --detector, or "
                f"--cropped if every image is a cropped face. {self._download_error}"
            )
        return self._yunet

    def to_bytes(self) -> bytes | None:
        """Returns the ONNX file for a later `Detector(path)`, or `None` if it has not been loaded."""
        return self._yunet.content if self._yunet else None

    def detect_or_assume_crop(self, image: Image.Image) -> list[Detection]:
        """Like `detect`, but returns one detection without landmarks if `image` is a cropped face.

        An image no larger than an aligned face is a crop. So is a small, nearly square image with no
        detection (its face may be too degraded to detect), or one for which no detector is available.
        """
        whole_image, long_side = [Detection.from_whole_image(image)], max(image.size)
        if long_side <= FACE_SIZE:
            return whole_image
        is_square = long_side <= 1.35 * min(image.size)
        try:
            detections = self.detect(image)
        except DownloadError:
            if is_square and long_side <= _MAX_OFFLINE_CROP_SIDE:
                return whole_image
            raise
        if not detections and long_side > MAX_IMAGE_SIDE:  # The faces may be too small at this resolution.
            return self.detect(image, 2 * MAX_IMAGE_SIDE)
        return detections or (whole_image if is_square and long_side <= _MAX_UNDETECTED_CROP_SIDE else [])

    def detect(
        self, image: Image.Image, max_side: int = MAX_IMAGE_SIDE, *, add_finer_level: bool = True
    ) -> list[Detection]:
        """Returns the faces in an upright RGB `image`, from left to right.

        Searches an image pyramid, from a long side of at most `max_side` down to where a face that fills the
        image is in YuNet's range. Proposals from downscaled levels are verified, and their landmarks refined,
        in a window around each. With `add_finer_level`, a small face adds a level at twice `max_side`,
        because a crowd may include even smaller ones.
        """
        yunet, ratio = self.load(), max(image.size) / max_side
        factor, finer_factor = max(ratio, 1), max(ratio / 2, 1)
        pyramid = [(factor, _downscale_image(image, factor))]
        while max(pyramid[-1][1].size) > _MAX_FACE_SIZE:
            pyramid.append((pyramid[-1][0] * 4, pyramid[-1][1].reduce(4)))
        faces = np.empty((0, 15))
        for level_factor, level in pyramid:
            faces = _search_level(yunet, image, level_factor, level, faces)
        if add_finer_level and finer_factor < factor and (faces[:, 3] < _SMALL_FACE_SIZE * factor).any():
            faces = _search_level(yunet, image, finer_factor, _downscale_image(image, finer_factor), faces)
        sorted_faces = sorted(suppress_overlaps(faces).round(2).tolist())
        return [Detection(tuple(face[:4]), tuple(face[4:14]), face[14]) for face in sorted_faces]


def _downscale_image(image: Image.Image, factor: float) -> Image.Image:
    """Divides the size by `factor`. Antialiasing only its integer part is fast, and enough for detection."""
    size = (max(round(image.width / factor), 1), max(round(image.height / factor), 1))
    return (image.reduce(int(factor)) if factor >= 2 else image).resize(size, Image.Resampling.NEAREST)


def _search_level(
    yunet: YuNet, image: Image.Image, factor: float, level: Image.Image, faces: np.ndarray
) -> np.ndarray:
    """Returns `faces`, followed by the new detections in `level`, which is `image` downscaled by `factor`."""
    pixels, is_single_pass = np.asarray(level), factor == 1 and max(image.size) <= MAX_IMAGE_SIDE
    for face in yunet(pixels, MIN_SCORE) if is_single_pass else _propose_faces(yunet, pixels):
        face[:14] *= factor
        if face[3] <= _MAX_FACE_SIZE * factor and compute_iou(face, faces).max(initial=0) < 0.5:
            faces = np.vstack([faces, face if is_single_pass else _refine_proposal(yunet, image, face)])
    return faces


def _propose_faces(yunet: YuNet, pixels: np.ndarray) -> np.ndarray:
    """Returns proposals by descending score. Tiles that fit in the CPU cache run twice as fast."""
    tile_proposals = []
    for top in range(0, max(len(pixels) - _TILE_OVERLAP, 1), _TILE_HEIGHT - _TILE_OVERLAP):
        tile_proposals.append(yunet(pixels[top : top + _TILE_HEIGHT], _PROPOSAL_SCORE))
        tile_proposals[-1][:, [1, 5, 7, 9, 11, 13]] += top
    proposals = np.concatenate(tile_proposals)
    return proposals[np.argsort(-proposals[:, -1])]


def _refine_proposal(yunet: YuNet, image: Image.Image, proposal: np.ndarray) -> np.ndarray:
    """Runs YuNet on a window around `proposal`. Returns shape `(1, 15)`, or `(0, 15)` if it is no face."""
    scale = max(2 * proposal[2:4].max() / _WINDOW_SIZE, 1)
    origin = (proposal[:2] + proposal[2:4] / 2 - scale * _WINDOW_SIZE / 2).round()
    # 2x supersampling is enough antialiasing, and its cost is independent of the face's size.
    matrix, size = (scale / 2, 0, origin[0], 0, scale / 2, origin[1]), (2 * _WINDOW_SIZE, 2 * _WINDOW_SIZE)
    window = image.transform(size, Image.Transform.AFFINE, matrix).reduce(2)
    faces = yunet(np.asarray(window), MIN_SCORE)
    faces[:, :14] *= scale
    faces[:, :14] += [*origin, 0, 0, *np.tile(origin, 5)]
    return faces[compute_iou(proposal, faces) > 0.3][:1]
