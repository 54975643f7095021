"""Seeded augmentations of uint8 `(height, width, 3)` images."""

import io

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image


def augment_place_image(image: np.ndarray, seed: int) -> np.ndarray:
    """Applies a random zoom, a small rotation and color jitter."""
    rng = np.random.default_rng(seed)
    return _jitter_color(_warp_affine(image, rng, zoom=(1.0, 1.4), degrees=3, shift=0.0), rng, 0.4)


def augment_face(face: np.ndarray, seed: int) -> np.ndarray:
    """Applies a random horizontal flip, alignment noise and color jitter."""
    rng = np.random.default_rng(seed)
    face = np.ascontiguousarray(face[:, :: rng.choice([-1, 1])])
    return _jitter_color(_warp_affine(face, rng, zoom=(0.93, 1.07), degrees=6, shift=0.03), rng, 0.35)


def degrade_face(face: np.ndarray, seed: int) -> np.ndarray:
    """Applies one of `DEGRADATIONS`, strongly enough to make the face nearly unrecognizable."""
    rng = np.random.default_rng(seed)
    return DEGRADATIONS[rng.integers(len(DEGRADATIONS))](face, rng)


def _apply_gaussian_blur(face: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.GaussianBlur(face, (0, 0), rng.uniform(0.025, 0.07) * len(face))


def _apply_motion_blur(face: np.ndarray, rng: Generator) -> np.ndarray:
    length = int(rng.uniform(0.12, 0.35) * len(face)) | 1
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    rotation = cv2.getRotationMatrix2D((length // 2, length // 2), rng.uniform(0, 180), 1)
    kernel = cv2.warpAffine(line, rotation, line.shape)
    return cv2.filter2D(face, -1, kernel / kernel.sum())


def _reduce_resolution(face: np.ndarray, rng: Generator) -> np.ndarray:
    return _reencode_jpeg(face, int(rng.integers(6, 16)), quality=95, rng=rng)


def _add_compression_artifacts(face: np.ndarray, rng: Generator) -> np.ndarray:
    side, quality = rng.integers((20, 1), (64, 8)).tolist()
    return _reencode_jpeg(face, side, quality, rng)


def _reencode_jpeg(face: np.ndarray, side: int, quality: int, rng: Generator) -> np.ndarray:
    """Encodes `face` as a JPEG of `side` x `side` pixels, and resizes it back."""
    file = io.BytesIO()
    Image.fromarray(face).resize((side, side), Image.Resampling.BOX).save(file, "JPEG", quality=quality)
    filters = (Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
    return np.asarray(Image.open(file).resize(face.shape[1::-1], filters[rng.integers(3)]))


DEGRADATIONS = (_apply_gaussian_blur, _apply_motion_blur, _reduce_resolution, _add_compression_artifacts)


def _warp_affine(
    image: np.ndarray, rng: Generator, *, zoom: tuple[float, float], degrees: float, shift: float
) -> np.ndarray:
    height, width = image.shape[:2]
    center = rng.uniform(0, 1, 2) * (width, height)
    matrix = cv2.getRotationMatrix2D(tuple(center), rng.uniform(-degrees, degrees), rng.uniform(*zoom))
    matrix[:, 2] = matrix[:, 2] + rng.uniform(-shift, shift, 2) * (width, height)
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


def _jitter_color(image: np.ndarray, rng: Generator, strength: float) -> np.ndarray:
    """Changes brightness, contrast, saturation and tint with one color matrix."""
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    tint = rng.uniform(1 - strength / 4, 1 + strength / 4, (3, 1))
    matrix = brightness * contrast * tint * (saturation * np.eye(3) + (1 - saturation) / 3)
    return cv2.transform(image, np.c_[matrix, np.full(3, brightness * (1 - contrast) * image.mean())])
