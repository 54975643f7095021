"""The figures of `explain`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

FACES_PER_ROW = 8

_PALETTE = np.concatenate([colormaps[name](range(20))[:, :3] for name in ("tab20", "tab20b", "tab20c")])


@dataclass(frozen=True)
class SaliencyRow:
    """One image. `saliency` is `(height, width)`, and `assignments` is `(rows, columns, clusters)`."""

    name: str
    pixels: np.ndarray
    saliency: np.ndarray
    assignments: np.ndarray | None


@dataclass(frozen=True)
class FacePanel:
    """One member of a set. `contribution` is a fraction of the set's largest."""

    name: str
    pixels: np.ndarray
    rank: int
    contribution: float


def plot_saliency(title: str, places: Sequence[SaliencyRow]) -> Figure:
    """Plots a row for each image: the image, its occlusion map and, if available, its clusters."""
    column_count = 2 if places[0].assignments is None else 3
    heights = [4 * np.clip(len(place.pixels) / place.pixels.shape[1], 0.3, 1.5) + 0.4 for place in places]
    figure = Figure((4 * column_count + 1, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.subplots(len(places), column_count, squeeze=False, height_ratios=heights)
    for place, row in zip(places, grid, strict=True):
        gray = place.pixels.mean(axis=-1, keepdims=True).repeat(3, axis=-1) / 255
        _show_image(row[0], place.pixels, _truncate_name(place.name, 44))
        _show_image(row[1], gray, "Descriptor change under occlusion")
        smoothed = gaussian_filter(place.saliency, math.sqrt(place.saliency.size) / 30)
        figure.colorbar(row[1].imshow(smoothed, "inferno", alpha=0.65), label="L2 distance", shrink=0.8)
        if place.assignments is not None:
            _show_image(row[2], gray, "Strongest cluster, one color each")
            # The extra colors are seeded, so that a cluster has the same color in every image.
            extra_colors = np.random.default_rng(0).random((place.assignments.shape[-1], 3))
            colors = np.concatenate([_PALETTE, extra_colors])[place.assignments.argmax(axis=-1)]
            row[2].imshow(colors, alpha=0.6, extent=row[2].images[0].get_extent(), interpolation="nearest")
    return figure


def plot_contributions(title: str, faces: Sequence[FacePanel]) -> Figure:
    """Plots the faces in a grid, each above a bar of its contribution."""
    columns, rows = min(len(faces), FACES_PER_ROW), math.ceil(len(faces) / FACES_PER_ROW)
    figure = Figure((max(6, 1.6 * columns), 2.1 * rows + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for position, face in enumerate(faces, 1):
        axes = figure.add_subplot(rows, columns, position)
        caption = f"#{face.rank}: {face.contribution:.0%}\n{_truncate_name(face.name, 18)}"
        _show_image(axes, face.pixels, caption)
        bar_axes = axes.inset_axes((0, -0.09, 1, 0.06), xlim=(0, 1))
        bar_axes.barh(0, (1, face.contribution), color=("#e3e6ea", "#1f6feb"))
        bar_axes.set_axis_off()
    return figure


def _show_image(axes: Axes, pixels: np.ndarray, title: str) -> None:
    axes.imshow(pixels)
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_axis_off()


def _truncate_name(name: str, max_length: int) -> str:
    name = name.encode(errors="backslashreplace").decode()  # Fonts cannot render undecodable bytes.
    return name if len(name) <= max_length else f"…{name[1 - max_length :]}"
