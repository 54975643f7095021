"""Selects the local features that an index keeps of an image, and detects blank images."""

import math

import numpy as np
from PIL import Image

from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.probes import Arrays

MAX_POINTS = 340
"""The largest number of local features that are kept per image."""

GEOMETRY_COLUMNS = 4
"""The number of leading columns of a point: x and y in patches, log scale, and orientation."""

TYPICAL_PATCH_COUNT = 352
"""The typical number of patches per image. A much finer grid is average-pooled down to it."""

_MIN_CONTRAST = 2.0  # The standard deviation, in gray levels, below which a patch has no texture.
_MIN_TEXTURED_FRACTION = 0.02


def prepare_for_matching(image: np.ndarray, outputs: Arrays, info: ModelInfo) -> Arrays:
    """Converts one image's model outputs to the form that an index stores.

    A blank image gets a zero descriptor, which matches nothing. `"local"` becomes a table with the image's
    width and height in its first row, then one row per point: its geometry and its feature vector.
    """
    gray = Image.fromarray(image).convert("F")
    if _is_blank(gray):
        return {name: values[:0] if name == "local" else 0 * values for name, values in outputs.items()}
    if (local := outputs.get("local")) is None:
        return outputs
    points = _select_patches(gray, local) if info.local == "patches" else local[local.any(axis=1)]
    return outputs | {"local": points}


def prepend_image_size(points: np.ndarray, width: float, height: float) -> np.ndarray:
    """Returns `points` below a first row that holds the image's `width` and `height`, in patches."""
    table = np.zeros((1 + len(points), points.shape[1]), np.float32)
    table[0, :2], table[1:] = (width, height), points
    return table


def _is_blank(gray: Image.Image) -> bool:
    """Returns whether the image has almost no texture, as with a lens cap, glare or a bare wall."""
    columns, rows = (min(max(side // 4, 1), 16) for side in gray.size)
    return bool((_compute_contrast(gray, rows, columns) >= _MIN_CONTRAST).mean() < _MIN_TEXTURED_FRACTION)


def _select_patches(gray: Image.Image, features: np.ndarray) -> np.ndarray:
    """Returns the table of the highest-contrast patches. Their log scale and orientation are 0."""
    grid = features if features.ndim == 3 else _reshape_tokens(features, gray.height / gray.width)
    pool = min(round(math.sqrt(grid[..., 0].size / TYPICAL_PATCH_COUNT)), *grid.shape[:2])
    if pool > 1:
        rows, columns = grid.shape[0] // pool, grid.shape[1] // pool
        grid = grid[: rows * pool, : columns * pool].reshape(rows, pool, columns, pool, -1).mean(axis=(1, 3))
    contrast = _compute_contrast(gray, *grid.shape[:2]).ravel()
    selected = np.argsort(-contrast, kind="stable")[:MAX_POINTS]
    y, x = np.divmod(np.sort(selected[contrast[selected] >= _MIN_CONTRAST]), grid.shape[1])
    return prepend_image_size(np.column_stack([x, y, 0 * x, 0 * x, grid[y, x]]), grid.shape[1], grid.shape[0])


def _reshape_tokens(tokens: np.ndarray, aspect_ratio: float) -> np.ndarray:
    """Returns tokens as the grid whose rows / columns is nearest `aspect_ratio`, dropping any class token."""
    candidates = [
        (abs(math.log(rows * rows / count / aspect_ratio)) + 0.3 * (len(tokens) - count), count, rows)
        for count in (len(tokens), len(tokens) - 1)
        for rows in range(1, count + 1)
        if count % rows == 0
    ]
    _, count, rows = min(candidates)
    return tokens[-count:].reshape(rows, count // rows, -1)


def _compute_contrast(gray: Image.Image, rows: int, columns: int) -> np.ndarray:
    """Returns each grid cell's standard deviation, after averaging it to 3x3 pixels to suppress noise."""
    small = gray.resize((3 * columns, 3 * rows), Image.Resampling.BOX)
    cells = np.asarray(small).reshape(rows, 3, columns, 3).swapaxes(1, 2).reshape(rows, columns, 9)
    return cells.std(axis=-1)
