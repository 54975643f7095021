"""Evaluating loop closures against ground truth, and plotting them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import TABLE_BYTES, check_file_size
from keras_vlad.index.temporal.loop_closure import Loop
from keras_vlad.media.image_loading import load_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.workflows.plots.figure_io import create_figure, save_figure

_MAX_EXAMPLES = 4
_THUMBNAIL_RULE = ResizeRule("limit", 320, 320)


@dataclass(frozen=True)
class LoopGroundTruth:
    """The `(later, earlier)` pairs of frame indices that show the same place."""

    pairs: frozenset[tuple[int, int]]

    @classmethod
    def from_file(cls, path: StrPath, frame_count: int) -> Self:
        """Reads a square matrix that is nonzero (white) at each pair, or rows of two frame indices.

        The file may be an image, a `.npy` file or a text table.
        """
        table = _read_table(Path(path))
        if table.shape == (frame_count, frame_count):
            table = np.argwhere(table)
        elif table.shape[1:] != (2,) or not np.isin(table, np.arange(frame_count)).all():
            raise InputError(
                f"The sequence has {frame_count} frames, so {path} must be a {frame_count}x{frame_count} "
                f"matrix, or rows of two indices in [0, {frame_count - 1}]. Received: shape {table.shape}. "
                "For a video, --every determines the frames."
            )
        return cls(frozenset((max(a, b), min(a, b)) for a, b in table.astype(int).tolist() if a != b))

    def is_correct(self, loop: Loop) -> bool:
        """Returns whether `loop` is one of the pairs."""
        return (loop.frame, loop.match) in self.pairs

    def format_score(self, loops: Sequence[Loop]) -> str:
        """Returns a sentence with the numbers of detected revisits and of false loops."""
        true_count, total = sum(map(self.is_correct, loops)), len({later for later, _ in self.pairs})
        false_count = len(loops) - true_count
        plural = "" if false_count == 1 else "s"
        return f"Found {true_count} of {total} revisits, with {false_count} false loop{plural}."


def plot_loops(
    loops: Sequence[Loop], frame_count: int, truth: LoopGroundTruth | None, title: str, path: Path
) -> None:
    """Plots each frame index against that of its match, beside a few example pairs."""
    from matplotlib.ticker import MaxNLocator

    figure = create_figure(11, 6.5)
    figure.suptitle(title)
    grid = figure.add_gridspec(_MAX_EXAMPLES, 3, width_ratios=[3, 1, 1])
    plot = figure.add_subplot(grid[:, 0], xlabel="Frame", ylabel="Matched earlier frame")
    plot.plot([0, frame_count], [0, frame_count], color="0.8", linewidth=1)
    detected_pairs = [(loop.frame, loop.match) for loop in loops]
    for label, color, marker, pairs in [
        ("Ground truth", "0.82", "s", list(truth.pairs) if truth else []),
        ("Detected", "tab:blue", ".", detected_pairs),
        ("False", "tab:red", "x", [pair for pair in detected_pairs if truth and pair not in truth.pairs]),
    ]:
        if pairs:
            plot.plot(*np.transpose(pairs), marker, color=color, markersize=7, label=label)
    if truth and truth.pairs:
        plot.legend(loc="upper left")
    for axis in (plot.xaxis, plot.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    for row, loop in enumerate(loops[:: len(loops) // _MAX_EXAMPLES + 1]):
        panels = [(f"Frame {loop.frame}", loop.item), (f"revisits {loop.match}", loop.match_item)]
        for column, (caption, item) in enumerate(panels, 1):
            axes = figure.add_subplot(grid[row, column])
            axes.imshow(load_image(item.photo, _THUMBNAIL_RULE))
            axes.set_title(caption, fontsize=10)
            axes.set_axis_off()
    save_figure(figure, path)


def _read_table(path: Path) -> np.ndarray:
    check_file_size(path, TABLE_BYTES)
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path)
        if path.suffix.lower() not in (".txt", ".csv", ".tsv"):
            return (gray := load_image(path).max(axis=-1)) > gray.max() / 2
        lines = path.read_text("utf-8-sig").replace(",", " ").replace(";", " ").strip().splitlines()
        has_header = bool(lines) and lines[0].strip('"')[:1].isalpha()
        return np.loadtxt(lines[has_header:], ndmin=2) if lines[has_header:] else np.empty((0, 2))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read the ground truth in {path}: {str(error).rstrip('.')}.") from error
