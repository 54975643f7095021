"""The HTML report of a search: each query beside its matches."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError
from keras_vlad.core.output_guard import REPORT, write_output
from keras_vlad.data.item import Item
from keras_vlad.faces import Track
from keras_vlad.index.index import Index
from keras_vlad.index.search.results import SearchResult
from keras_vlad.index.verification.feature_matching import find_patch_correspondences
from keras_vlad.media.file_discovery import list_images
from keras_vlad.media.image_loading import ImageInput, load_pil_image
from keras_vlad.workflows.plots.matches import draw_points
from keras_vlad.workflows.reports import Report, Section, Tile

MAX_RESULTS = 200
"""A report subsamples longer result lists evenly."""

_MAX_TILE_FACES = 5
_THUMBNAIL_SIDE = 256
_HEADING_BY_VERDICT = {
    None: "Queries and their nearest neighbors",
    "match": "Matched",
    "unknown": "Unknown: no match",
    "no_face": "No face was found",
}


def write_search_report(index: Index, results: Sequence[SearchResult], out: StrPath) -> None:
    """Writes a self-contained HTML report of `results` to `out`."""
    sample = results[:: math.ceil(len(results) / MAX_RESULTS) or 1]
    notes = [f"Model: {index.info}", f"The index has {len(index):,} entries."]
    if index.info and index.info.local:
        notes.append("Dots mark the inlier patches, colored by their position in the query.")
    if index.calibration:
        notes.append(f"Calibrated: {index.calibration}.")
    if len(sample) < len(results):
        notes.append(f"This report shows {len(sample):,} of the {len(results):,} results, evenly sampled.")
    sections = [
        Section(heading, [_create_row(index, result) for result in sample if result.verdict == verdict])
        for verdict, heading in _HEADING_BY_VERDICT.items()
    ]
    with write_output(out, REPORT) as temporary_path:
        Report(title="Search results", notes=notes, sections=sections).write(temporary_path)


def _create_row(index: Index, result: SearchResult) -> list[Tile]:
    query_features = _extract_local_features(index, result.item)
    query_images, tiles = _draw_face_box(result.item), list[Tile]()
    for match in (*result.matches, *result.rejected):
        images, prefix = _get_images(match), "No match. " if match in result.rejected else ""
        (match_features,) = index.store.local_features.take(np.array([match.row]))
        query_points, match_points = find_patch_correspondences(query_features, match_features)
        if len(query_points):
            with suppress(ImageError):
                images = [draw_points(match.photo, match_points, query_points, _THUMBNAIL_SIDE)]
                if not tiles:  # The query shows the inliers of its best match.
                    query_image = draw_points(result.item.photo, query_points, query_points, _THUMBNAIL_SIDE)
                    query_images = [query_image]
        scores = f"{prefix}Confidence {match.confidence:.2f}, score {match.score:.3f}"
        tiles.append(Tile(images, "\n".join(filter(None, [scores, match.summary, _format_name(match)]))))
    if result.face and result.face.track:
        tiles.insert(0, _create_track_tile(result.face.track))
    return [Tile(query_images, f"Query\n{_format_name(result.item)}"), *tiles]


def _extract_local_features(index: Index, query: Item) -> bytes:
    """Recomputes the features of a reported query, so that results need not retain them."""
    with suppress(ImageError):
        if query.path and index.model.info.local:
            return index.describe(query)[0].local
    return b""


def _create_track_tile(track: Track) -> Tile:
    """Returns a tile of the frames with the largest contributions, and the one with the smallest."""
    order = (-track.contributions).argsort().tolist()
    selected = order[: _MAX_TILE_FACES - 1] + order[_MAX_TILE_FACES - 1 :][-1:]
    labels = (f"{track.contributions[i]:.0%} at {track.frames[i].time:.1f} s" for i in selected)
    caption = f"Seen from {track.start:.1f} to {track.end:.1f} s in {len(order)} frames."
    return Tile([track.frames[i].photo for i in selected], f"{caption} Contributions: {', '.join(labels)}")


def _get_images(item: Item) -> list[ImageInput]:
    if item.path is None:
        return []
    if Path(item.path).is_dir():
        return [*list_images(item.path, allow_empty=True)[:_MAX_TILE_FACES]]
    return [item.photo]


def _draw_face_box(item: Item) -> list[ImageInput]:
    """Returns the full query image with its face outlined, or the item's images if it has no box."""
    if not (item.box and item.path):
        return _get_images(item)
    try:
        image = load_pil_image(Item(item.path, time=item.time).photo)
    except ImageError:
        return _get_images(item)
    left, top, width, height = item.box
    thickness = max(image.size) // 100 + 1
    ImageDraw.Draw(image).rectangle((left, top, left + width, top + height), None, "#2da44e", thickness)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return [image]


def _format_name(item: Item) -> str:
    return Path(item.path or "").name + ("" if item.time is None else f" at {item.time:.1f} s")
