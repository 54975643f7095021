"""Plots of matches: patch correspondences for places, and contributions for face sets."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from keras_vlad.media.image_loading import ImageInput, load_pil_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.workflows.plots.figure_io import create_figure, save_figure

_MAX_FACE_ROWS, _MAX_FACE_COLUMNS = 2, 4


def draw_points(
    image: ImageInput, points: np.ndarray, query_points: np.ndarray, max_side: int = 640
) -> Image.Image:
    """Returns `image` with a dot at each point. Corresponding points have the same color in both images.

    Args:
        image: The image to draw on a copy of.
        points: `(n, 2)` positions in `image`, as fractions of its width and height.
        query_points: The corresponding positions in the query, which determine the colors.
        max_side: Maximum side of the result, in pixels.
    """
    canvas = load_pil_image(image, ResizeRule("limit", max_side, max_side)).copy()
    draw, radius = ImageDraw.Draw(canvas), max(max(canvas.size) / 70, 2)
    for point, (x, y) in zip(points * canvas.size, query_points.clip(0, 1), strict=True):
        draw.circle(tuple(point), radius, f"hsl({300 * x:.0f}, 100%, {75 - 40 * y:.0f}%)", "white")
    return canvas


def plot_matches(rows: Sequence[tuple[ImageInput, ImageInput, np.ndarray, str]], path: Path) -> None:
    """Plots rows of a query, its match, their `(n, 4)` patch correspondences and a title."""
    figure = create_figure(10, 4.1 * len(rows))
    subfigures = figure.subfigures(len(rows), squeeze=False).flat
    for subfigure, (query, match, correspondences, title) in zip(subfigures, rows, strict=True):
        subfigure.suptitle(title, fontsize=14)
        panels = zip(subfigure.subplots(1, 2), (query, match), np.hsplit(correspondences, 2), strict=True)
        for axes, image, points in panels:
            axes.imshow(draw_points(image, points, correspondences[:, :2]))
            axes.set_axis_off()
    save_figure(figure, path)


def plot_face_sets(
    sets: Sequence[tuple[Sequence[ImageInput], Sequence[float]]], title: str, path: Path
) -> None:
    """Plots face sets side by side, each in descending order of contribution."""
    max_set_size = max(len(faces) for faces, _ in sets)
    row_count = min(math.ceil(max_set_size / _MAX_FACE_COLUMNS), _MAX_FACE_ROWS)
    column_count = min(max_set_size, _MAX_FACE_COLUMNS)
    figure = create_figure(max(3.2 * column_count, 6.4), 0.8 + max(1.8 * row_count, 3.2 / column_count))
    figure.suptitle(title, fontsize=14)
    subfigures = figure.subfigures(1, len(sets), squeeze=False, wspace=0.08).flat
    for subfigure, (faces, contributions) in zip(subfigures, sets, strict=True):
        grid = subfigure.subplots(row_count, column_count, squeeze=False).ravel()
        for axes, index in zip(grid, np.argsort(contributions)[::-1], strict=False):
            axes.imshow(load_pil_image(faces[index], ResizeRule("limit", 256, 256)))
            axes.set_title(f"{contributions[index]:.0%}" if len(faces) > 1 else "")
        for axes in grid:
            axes.set_axis_off()
    save_figure(figure, path)
