"""Image regions that are cropped on load, so that a list of them holds no pixels."""

import os
from dataclasses import dataclass

import numpy as np
from PIL import Image

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.media.video import Frame

FACE_SIZE = 112
FACE_LANDMARKS = (
    (38.2946, 51.6963),
    (73.5318, 51.5014),
    (56.0252, 71.7366),
    (41.5493, 92.3655),
    (70.7299, 92.2041),
)
"""ArcFace's template: the eyes, nose and mouth corners in an aligned face of `FACE_SIZE` pixels."""


@dataclass(frozen=True, slots=True)
class ImageRegion:
    """A region of the image or frame `path`. `os.fspath` and `str` name the source."""

    path: StrPath | Frame

    def __fspath__(self) -> str:
        return os.fspath(self.path.path if isinstance(self.path, Frame) else self.path)

    def __str__(self) -> str:
        return str(self.path)

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Returns this region of the upright `image`."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Crop(ImageRegion):
    """The `box` (left, top, right, bottom) of an image, in pixels."""

    box: tuple[float, ...]

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Returns the box, clipped to the bounds of `image`."""
        return image.crop(tuple(np.clip(self.box, 0, image.size * 2)))


@dataclass(frozen=True, slots=True)
class AlignedFace(ImageRegion):
    """A face whose `landmarks` (x1, y1, ..., x5, y5) are aligned to `FACE_LANDMARKS`."""

    landmarks: tuple[float, ...]

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Warps `image` by the least-squares similarity transform, to `FACE_SIZE` pixels square."""
        # In complex numbers, a similarity is z -> scale * z + shift. Pillow's pixel centers are at +0.5.
        source = (np.reshape(self.landmarks, (5, 2)) + 0.5) @ [1, 1j]
        target = (np.array(FACE_LANDMARKS) + 0.5) @ [1, 1j]
        centered = source - source.mean()
        scale = np.vdot(centered, centered) / np.vdot(centered, target)  # Pillow takes the inverse map.
        shift = source.mean() - scale * target.mean()
        # The warp does not antialias, so a large face is supersampled, and `reduce` averages it.
        factor = int(np.clip(abs(scale), 1, 16))
        scale /= factor
        matrix = (scale.real, -scale.imag, shift.real, scale.imag, scale.real, shift.imag)
        size = (FACE_SIZE * factor, FACE_SIZE * factor)
        resampling = Image.Resampling.BILINEAR if factor < 3 else Image.Resampling.NEAREST
        return image.transform(size, Image.Transform.AFFINE, matrix, resampling).reduce(factor)
