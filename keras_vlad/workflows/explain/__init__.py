"""Saliency plots: the image regions or set members that determine a descriptor."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.core.output_guard import FIGURE, write_output
from keras_vlad.data.item import Item
from keras_vlad.faces import Detector, pool_faces
from keras_vlad.media.image_loading import load_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.workflows.explain.figures import FacePanel, SaliencyRow, plot_contributions, plot_saliency
from keras_vlad.workflows.explain.saliency import INFERENCES_PER_MAP, cluster_mapper, occlusion_map
from keras_vlad.workflows.plots.figure_io import save_figure

__all__ = ["cluster_mapper", "explain", "occlusion_map"]

MAX_PLACES = 50
MAX_PLOTTED_FACES = 64

RankedFace = tuple[StrPath, Item, float]
"""An image or video, the face in it, and that face's contribution."""

_DEFAULT_RESIZE = ResizeRule("limit", 1024, 1024)


def explain(
    model: Embedder,
    photos: Sequence[StrPath],
    out: StrPath,
    *,
    detector: StrPath | None = None,
    cropped: bool = False,
) -> list[tuple[StrPath, float]]:
    """Plots what determines the descriptors of `photos`.

    For a place model, plots each image with its occlusion map and its cluster assignments. For a face model,
    plots the images as one set, ordered by contribution; the middle of a large set is omitted.

    Args:
        model: A zoo model, an `Encoder` or a classic model.
        photos: Image files; at most 50 for a place model.
        out: A `.png`, `.jpg`, `.pdf` or `.svg` file.
        detector: A YuNet face detector file. Defaults to the one on the hub.
        cropped: Whether every image is a face crop, which skips detection.

    Returns:
        For a set, each image and its contribution relative to the largest, descending. For places, `[]`.
    """
    info = model.info
    info.require_image_input()
    if not photos or (info.takes == "image" and len(photos) > MAX_PLACES):
        raise InputError(f"`photos` must contain 1 to {MAX_PLACES} place images. Received: {len(photos)}.")
    with write_output(out, FIGURE, inputs=photos) as temporary_path:
        if info.takes == "image":
            faces, figure = list[RankedFace](), plot_saliency(info.name, _compute_saliency(model, photos))
        else:
            faces = _rank_faces(model, None if cropped else Detector(detector), photos)
            title = f"{info.name}: contributions of {len(faces)} faces, relative to the largest"
            figure = plot_contributions(title, _load_faces(faces, info.resize or _DEFAULT_RESIZE))
        save_figure(figure, temporary_path)
    return [(name, contribution) for name, _, contribution in faces]


def _compute_saliency(model: Embedder, paths: Sequence[StrPath]) -> list[SaliencyRow]:
    info = model.info
    images = [load_image(path, info.resize or _DEFAULT_RESIZE, min_size=info.min_size) for path in paths]
    assign = cluster_mapper(model)
    if not assign:
        log_info(f"{info.name} has no grid of cluster assignments, so only the occlusion map is plotted.")
    model = model.select_fastest(INFERENCES_PER_MAP * len(paths))
    return [
        SaliencyRow(Path(path).name, image, occlusion_map(model, image), assign(image) if assign else None)
        for path, image in zip(paths, images, strict=True)
    ]


def _rank_faces(model: Embedder, detector: Detector | None, paths: Sequence[StrPath]) -> list[RankedFace]:
    (pooled,) = pool_faces(model, detector, [paths])
    if pooled.contributions is None:
        raise pooled.errors[0]
    for error in pooled.errors:
        log_warning(f"Skipped: {error}")
    contributions = pooled.contributions / (pooled.contributions.max() or 1)
    order = np.argsort(-contributions, kind="stable")
    names = [
        paths[index] if face.time is None else f"{paths[index]} at {face.time:.1f} s"
        for index, face in zip(pooled.input_indices, pooled.members, strict=True)
    ]
    return [(names[index], pooled.members[index], float(contributions[index])) for index in order]


def _load_faces(faces: Sequence[RankedFace], rule: ResizeRule) -> list[FacePanel]:
    ranked, half = list(enumerate(faces, 1)), MAX_PLOTTED_FACES // 2
    return [
        FacePanel(Path(path).name, load_image(face.photo, rule), rank, contribution)
        for rank, (path, face, contribution) in ranked[:half] + ranked[half:][-half:]
    ]
