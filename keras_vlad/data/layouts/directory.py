"""Detects and reads the layout of directories without a table, from names, GPS tags and subdirectories."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.data.geo.geotags import check_geotags, has_at_name, parse_at_name, read_geotags
from keras_vlad.data.geo.projection import get_metric_positions
from keras_vlad.data.item import Item
from keras_vlad.data.layouts.aligned_sequences import find_video_pair, parse_frame_numbers, read_sequences
from keras_vlad.data.layouts.street_view import has_gsv_name, parse_gsv_name
from keras_vlad.data.sources import ImageDirectory
from keras_vlad.data.video_sampling import find_sidecar_track
from keras_vlad.media.file_discovery import make_no_images_error
from keras_vlad.media.video import is_video, read_timeline

LAYOUTS = {
    "names": "images with positions in their @ names",
    "gsv": "GSV-Cities",
    "gps": "images with GPS tags",
    "frames": "frame-aligned sequences of one route",
    "places": "a directory for each place",
}

_GEOTAG_SAMPLE_SIZE = 200
_MAX_IMAGES_PER_PLACE = 20  # Up to this size, identically numbered directories are places, not sequences.
_MIN_DURATION_RATIO = 0.95
_SAME_PLACE_METERS = 25.0
_MAX_PLACE_DIAMETER_METERS = 100.0


def read_directories(directories: list[ImageDirectory], layout: str | None) -> list[list[Item]]:
    """Reads one directory, or a database and its queries. `layout=None` detects the layout."""
    for directory in directories:
        if not directory.files:
            raise make_no_images_error(directory.path)
    layout = layout or _require_single_layout(directories)
    if layout == "frames":
        return read_sequences(directories)
    return [_read_directory(directory, layout) for directory in directories]


def read_all_metadata(directory: ImageDirectory) -> list[Item]:
    """Reads all metadata that `directory` provides, without selecting a layout.

    An image's `place` is its subdirectory, unless it has a position and the layout is clearly positional.
    """
    if _majority_matches([directory], has_gsv_name):
        return list(map(parse_gsv_name, directory.files))
    items = dict(zip(directory.files, read_geotags(directory.files, use_names=True), strict=True))
    groups = {name: [items[file] for file in files] for name, files in directory.group_files().items()}
    subdirectories = [group for name, group in groups.items() if name]
    gps_fraction = _compute_gps_fraction([items[image] for image in directory.images])
    has_at_names = _majority_matches([directory], has_at_name)
    is_positional = has_at_names or _classify_geotagged(subdirectories, gps_fraction) == ["gps"]
    return [
        replace(item, place=name) if name and not (is_positional and item.has_position) else item
        for name, group in groups.items()
        for item in group
    ]


def detect_layouts(directories: list[ImageDirectory]) -> list[str]:
    """Returns the keys of `LAYOUTS` that match one directory, or a database and its queries."""
    if _majority_matches(directories, has_at_name):
        return ["names"]
    if _majority_matches(directories, has_gsv_name):
        return ["gsv"]
    track_fractions = list(map(_compute_track_fraction, directories))
    if min(track_fractions) > 0.5:
        return ["gps"]
    gps_fraction = min(
        _compute_gps_fraction(_sample_geotags(directory, _GEOTAG_SAMPLE_SIZE)) or track_fraction
        for directory, track_fraction in zip(directories, track_fractions, strict=True)
    )
    if videos := find_video_pair(directories):
        shorter, longer = sorted(read_timeline(video).duration for video in videos)
        return ["frames"] if shorter > _MIN_DURATION_RATIO * longer else []
    children = [directory.get_subdirectories() for directory in directories]
    if min(map(len, children)) > 1:
        if gps_fraction:
            layouts = _classify_geotagged([_sample_geotags(child, 9) for child in children[0]], gps_fraction)
            if "gps" in layouts:
                return layouts
            log_info(f"Few images in {directories[0].path} have GPS tags. To use them, pass --layout gps.")
        return ["places"] if len(directories) == 2 else _classify_untagged(children[0])
    is_aligned = len(directories) == 2 and gps_fraction <= 0.5 and parse_frame_numbers(directories)
    return (["gps"] if gps_fraction else []) + (["frames"] if is_aligned else [])


def _read_directory(directory: ImageDirectory, layout: str) -> list[Item]:
    if layout == "gps":
        return read_geotags(directory.files)
    if layout == "places":
        groups = directory.group_files().items()
        return [Item(str(file), place=name or None) for name, files in groups for file in files]
    return list(map(parse_at_name if layout == "names" else parse_gsv_name, directory.files))


def _require_single_layout(directories: list[ImageDirectory]) -> str:
    layouts, paths = detect_layouts(directories), " and ".join(str(each.path) for each in directories)
    if len(layouts) > 1:
        choices = " or ".join(f"{LAYOUTS[layout]} (layout={layout!r})" for layout in layouts)
        raise InputError(f"{paths} could be {choices}. Select one with `layout` (--layout).")
    if not layouts:
        for image in _sample_images(directories[0], 5):
            check_geotags(image)
        raise InputError(
            f"Cannot tell where the images in {paths} were taken. They need `@` file names, GPS tags (0, 0 "
            "counts as no fix), a CSV of path, latitude and longitude, a directory for each place, or two "
            "sequences with the same frame numbers. Videos need a GPX track, or to be two of equal duration."
        )
    return layouts[0]


def _classify_geotagged(subdirectories: list[list[Item]], gps_fraction: float) -> list[str]:
    """Returns `"gps"`, `"places"` or both. Distances use medians, to be robust to outlier fixes."""
    fixes = [[item for item in group if item.latitude is not None] for group in subdirectories]
    clusters = [get_metric_positions(group) for group in fixes if group]
    centers = [np.median(points, axis=0) for points in clusters]
    radii = [np.median(np.linalg.norm(points - centers[i], axis=1)) for i, points in enumerate(clusters)]
    if gps_fraction <= 0.5:
        return ["gps", "places"] if 2 * max(radii, default=0) > _MAX_PLACE_DIAMETER_METERS else ["places"]
    if len(clusters) > 1 and np.quantile(radii, 0.5, method="lower") <= _SAME_PLACE_METERS:
        from scipy.spatial import KDTree

        if KDTree(centers).query(centers, k=2)[0][:, 1].min() <= _SAME_PLACE_METERS:
            return ["gps", "places"]  # For example rooms, which are too close for GPS to separate.
    return ["gps"]


def _classify_untagged(subdirectories: list[ImageDirectory]) -> list[str]:
    """Returns `"frames"`, `"places"` or both."""
    frames = parse_frame_numbers(subdirectories)
    if len(subdirectories) == 2:
        return ["frames"] if frames else ["frames", "places"]
    is_long = frames and min(map(len, frames)) > max(_MAX_IMAGES_PER_PLACE, 4 * len(subdirectories))
    return ["frames", "places"] if is_long else ["places"]


def _majority_matches(directories: list[ImageDirectory], predicate: Callable[[Path], bool]) -> bool:
    return all(2 * sum(map(predicate, each.images)) >= len(each.images) > 0 for each in directories)


def _compute_gps_fraction(items: list[Item]) -> float:
    return sum(item.has_position for item in items) / max(1, len(items))


def _compute_track_fraction(directory: ImageDirectory) -> float:
    """Returns the fraction of the files that are videos with a GPX track."""
    videos = filter(is_video, directory.files)
    count = sum(bool(directory.has_explicit_track or find_sidecar_track(video)) for video in videos)
    return count / len(directory.files)


def _sample_geotags(directory: ImageDirectory, count: int) -> list[Item]:
    return read_geotags(_sample_images(directory, count), quiet=True)


def _sample_images(directory: ImageDirectory, count: int) -> list[Path]:
    return directory.images[:: len(directory.images) // count + 1]
